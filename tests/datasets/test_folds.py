from types import SimpleNamespace

import numpy as np
import pytest

from cbmtune.cluster.errors import UserError
from cbmtune.datasets.dataset import open_dataset
from cbmtune.datasets.folds import draw_folds


class Subjects(SimpleNamespace):
    uri, given_folds = "data", None

    def __len__(self):
        return len(self.labels)


def subjects(labels, groups):
    schema = SimpleNamespace(classes=tuple("abc"[: max(labels) + 1]))
    return Subjects(labels=np.asarray(labels), groups=np.asarray(groups).astype(str), schema=schema)


@pytest.mark.parametrize(("count", "groups"), [(200, None), (400, 120), (200_000, 60_000)])
def test_folds_are_stratified_and_keep_groups_whole(count, groups):
    random = np.random.default_rng(count)
    members = random.integers(0, groups, count) if groups else np.arange(count)
    data = subjects(random.choice(3, count, p=[0.6, 0.3, 0.1]), members)
    drawn = draw_folds(data, 5, seed=0)
    assert len(set(zip(members.tolist(), drawn.tolist(), strict=True))) == len(set(members))
    for label in range(3):
        shares = (
            np.bincount(drawn[data.labels == label], minlength=5) / (data.labels == label).sum()
        )
        np.testing.assert_allclose(shares, 0.2, atol=0.05)


def test_the_seed_decides_the_folds():
    data = subjects([0, 1] * 20, np.arange(40) // 2)
    assert (draw_folds(data, 4, 1) == draw_folds(data, 4, 1)).all()
    assert (draw_folds(data, 4, 1) != draw_folds(data, 4, 2)).any()


@pytest.mark.parametrize("seed", range(10))
def test_a_class_in_just_enough_groups_reaches_every_fold(seed):
    groups = np.random.default_rng(seed).zipf(1.3, 150) % 25
    labels = np.zeros(150, int)
    labels[np.unique(groups, return_index=True)[1][:5]] = 1
    drawn = draw_folds(subjects(labels, groups), 5, seed)
    assert sorted(drawn[labels == 1]) == [0, 1, 2, 3, 4]


def test_a_class_in_too_few_groups_is_named():
    with pytest.raises(UserError, match=r"Class 'b' of data occurs in 2 group\(s\), too few for 3"):
        draw_folds(subjects([0, 0, 0, 1, 1, 1], [0, 1, 2, 3, 3, 4]), 3, 0)


def test_given_folds_are_used_and_test_subjects_need_none(study):
    study.columns(f=["10", "2", "2", "1", ""], part=["train"] * 4 + ["test"])
    data = open_dataset(study.run(fold="f", split="part").uri)
    assert draw_folds(data, 5, 0).tolist() == [2, 1, 1, 0]
    with pytest.raises(UserError, match="row 6 has no f"):
        study.run(fold="f")


def test_given_folds_may_not_separate_copies_of_an_image(study):
    study.columns(f=[1, 1, 2, 2])
    study.image("1.png", seed=1)
    study.image("4.png", seed=1)
    assert study.findings(fold="f")["folds-split-groups"] == ("1 and 4",)
    with pytest.raises(UserError, match="separate '1' and '4'"):
        draw_folds(study.load(fold="f"), 2, 0)
