import pytest

from cbmtune.cluster.errors import UserError
from cbmtune.datasets.dataset import open_dataset


def test_only_named_columns_are_kept_and_they_leave_the_fingerprint_alone(study):
    study.columns(site=["Oslo", "oslo ", "", "Oslo"], name=["Ann", "Bo", "Cy", "Di"])
    plain, keeping = study.load(), study.load(keep=["site"])
    assert plain.kept == {}
    assert {name: list(values) for name, values in keeping.kept.items()} == {
        "site": ["Oslo", "Oslo", "", "Oslo"]
    }
    assert keeping.fingerprint == plain.fingerprint
    assert "kept      site (1 values)" in str(study.run(keep="site"))


def test_values_follow_their_subjects_through_splits_and_lost_images(study):
    study.columns(site=list("abcde"), part=["test", "train", "train", "test", "train"])
    (study.folder / "2.png").write_bytes(b"not an image")
    uri = study.run(keep=["site"], split="part", skip_unreadable=True).uri
    everyone = open_dataset(uri, "all")
    assert dict(zip(everyone.ids, everyone.kept["site"], strict=True)) == {
        "1": "a", "3": "c", "4": "d", "5": "e"
    }  # fmt: skip
    assert list(open_dataset(uri, "test").kept["site"]) == ["a", "d"]
    assert list(everyone.where(everyone.ids == "4").kept["site"]) == ["d"]


def test_a_subject_whose_rows_differ_has_all_their_values(study):
    study.columns(id=[1, 1, 2], y=["no", "no", "yes"], c=["no", "no", "yes"], probe=["L", "C", "L"])
    assert list(study.load(keep=["probe"]).kept["probe"]) == ["C + L", "L"]


@pytest.mark.parametrize(
    ("edges", "ranges"),
    [([40], ["<40", ">=40", "", ">=40"]), ([40, 60], ["<40", "40 to <60", "", ">=60"])],
)
def test_a_number_is_kept_as_its_range(study, edges, ranges):
    study.columns(age=[31, 40, "", 77])
    assert list(study.load(keep=["age"], columns={"age": {"bins": edges}}).kept["age"]) == ranges


@pytest.mark.parametrize(("keep", "cause"), [(["sit"], "'site'"), (["site", "Site"], "twice")])
def test_a_mistaken_name_is_refused(study, keep, cause):
    study.columns(site=["a", "b"])
    with pytest.raises(UserError, match=cause):
        study.run(keep=keep)
