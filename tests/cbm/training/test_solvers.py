import numpy as np
import pytest
import torch
from sklearn.ensemble import RandomForestClassifier

from cbmtune.cbm.encoders.pretrained import Pretrained
from cbmtune.cbm.encoders.radiomics import radiomic_features
from cbmtune.cbm.training.clip_similarity import phrases
from cbmtune.cbm.variants.references import LEAVES, TREES


def test_the_stored_forest_answers_as_scikit_learns(stack_of, configure, digits):
    stack = stack_of(
        (configure(model="radiomics"), 100), pretrained=Pretrained(architecture="radiomics")
    )
    stack.train(1)
    rows, offsets = stack.feed.rows, digits.offsets
    forest = RandomForestClassifier(
        TREES, max_leaf_nodes=LEAVES, class_weight="balanced", random_state=0
    )
    forest.fit(rows[: offsets[100]], np.repeat(digits.labels, np.diff(offsets))[: offsets[100]])
    expected = [
        forest.predict_proba(rows[offsets[i] : offsets[i + 1]]).mean(0) for i in (100, 101, 102)
    ]
    ours = torch.tensor(stack.predict([np.arange(100, 103)])[0].classes).exp()
    np.testing.assert_allclose(ours, expected, atol=1e-6)


@pytest.mark.parametrize("grey", [np.zeros((9, 9)), 255 * np.eye(9)], ids=["flat", "lined"])
def test_there_are_a_hundred_finite_radiomic_features(grey):
    assert np.isfinite(radiomic_features(grey.astype(np.uint8))).sum() == 100


def test_sparsity_empties_the_target_head(stack_of, configure):
    stack = stack_of(*((configure(model="pcbm", sparsity=s), 300) for s in (1e-4, 0.1)))
    stack.train(1)
    dense, sparse = (stack.heads.upper.classes.weight[..., 1] != 0).sum(1)
    assert 0 < sparse < dense == 8


def test_concepts_are_put_to_clip_in_words(digits):
    assert phrases(digits.schema)[4:6] == ["has 5 or 8", "even majority"]
