import json
from pathlib import Path

import pytest

from cbmtune.cluster.errors import UserError
from cbmtune.datasets.api import inspect
from cbmtune.datasets.dataset import open_dataset


@pytest.mark.parametrize(
    "name",
    [
        "external",
        "holdout",
        "Held-out",
        "External validation",
        "ext_val",
        "test2",
        "testB",
        "site B test",
        "prospective",
        "independent cohort",
        "OOD",
    ],
)
def test_sealed_splits(study, name):
    study.columns(part=["train", "train", "test", name])
    data = open_dataset(study.run(split="part").uri)
    assert (data.ids.tolist(), data.sealed_splits) == (["1", "2"], ("test", name.lower()))


@pytest.mark.parametrize("name", ["Training set", "dev", "tuning", "trainval", "train_2", "valid"])
def test_development_splits(study, name):
    study.columns(part=["train", name, "test"])
    assert len(open_dataset(study.run(split="part").uri)) == 2


@pytest.mark.parametrize("name", ["site B", "latest", "eval", "not test", "external train", "2"])
def test_a_name_that_says_neither_is_refused_and_both_ways_out_work(study, name):
    study.columns(part=["train", "test", name])
    with pytest.raises(UserError, match=f"row 4: part is '{name}', which does not say") as caught:
        study.run(split="part")
    advised = [text.split("'")[0] for text in str(caught.value).split(f"'part:{name}=")[1:]]
    imports = (study.run(split="part", columns={"part": {"map": {name: new}}}) for new in advised)
    assert [len(open_dataset(each.uri)) for each in imports] == [2, 1]


def test_a_data_set_of_the_first_release_keeps_its_members_and_says_so(study):
    study.columns(part=["train", "test", "external"])
    path = Path(uri := study.run(split="part").uri, "manifest.json")
    manifest = json.loads(path.read_text())
    for split in manifest["splits"]:
        del split["sealed"]
    path.write_text(json.dumps(manifest))
    assert open_dataset(uri).ids.tolist() == ["1", "3"]
    assert inspect(uri).audit.findings[-1].cases == ("external",)
