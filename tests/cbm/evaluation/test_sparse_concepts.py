import numpy as np
import pytest
from sklearn.metrics import average_precision_score, roc_auc_score

from cbmtune.cbm.evaluation.sparse_concepts import Sketch, pool


@pytest.mark.parametrize(("subjects", "tolerance"), [(100, 1e-9), (20_000, 0.005)])
def test_pooled_sketches_score_as_the_pooled_predictions_do(subjects, tolerance):
    random, truth = np.random.default_rng(0), np.full((3, subjects), np.nan)
    truth[0, :8], truth[1], truth[2] = np.arange(8) < 4, 0, np.arange(subjects) < subjects / 2
    truth[1, [0, 1, -1]] = 1
    scores = random.normal(np.nan_to_num(truth)).round(1).astype(np.float32)
    folds = np.split(np.arange(subjects), [2, 4, subjects // 2])
    stored = [Sketch.of(truth[:, f], scores[:, f], np.ones(3)).model_dump_json() for f in folds]
    ranking = pool([Sketch.model_validate_json(each) for each in stored])
    known = [(t[t == t], s[t == t]) for t, s in zip(truth, scores, strict=True)]
    assert ranking.auroc == pytest.approx([roc_auc_score(*k) for k in known], abs=tolerance)
    precision = [average_precision_score(*k) for k in known]
    assert ranking.average_precision == pytest.approx(precision, abs=tolerance)
    assert max(map(len, stored)) < 2000
