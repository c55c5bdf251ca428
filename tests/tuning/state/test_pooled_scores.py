import json
from dataclasses import replace
from pathlib import Path
from unittest.mock import patch

import numpy as np
import pytest
from sklearn.metrics import roc_auc_score

import cbmtune
from cbmtune.cbm.evaluation.scoring import Prediction, Scorer
from cbmtune.datasets.dataset import BUILTIN, open_dataset
from cbmtune.tuning.outputs.status_text import describe_run
from cbmtune.tuning.spec.sweep_spec import Spec
from cbmtune.tuning.state.ledger import Fit
from cbmtune.tuning.state.pooled_scores import with_pooled_concepts

SPACE = {"model": "mvcbm", "training": "joint", "alpha": [0.001, 1.0]}


def sparse(data, known):
    """Each fold has one value of the concept at most, among the subjects who are `known`."""
    dataset = open_dataset(data)
    concepts = np.where(np.isin(np.arange(48), known)[:, None], dataset.concepts, np.nan)
    return replace(dataset, concepts=concepts, given_folds=np.arange(48) // 2 % 6)


def test_a_reversed_sparse_concept_loses_its_share_of_the_objective():
    digits = open_dataset(BUILTIN)
    concepts = digits.concepts.copy()
    concepts[:, 0] = np.nan
    concepts[:8, 0] = np.arange(8) % 2
    folds = [np.arange(fold, 600, 4) for fold in range(4)]
    scorer = Scorer(replace(digits, concepts=concepts), folds)

    def objective(sign):
        said = np.nan_to_num(concepts) * [sign, *[1] * (concepts.shape[1] - 1)]
        fits = []
        for fold, own in enumerate(folds):
            sketches = [scorer.sketch(fold, Prediction(None, said[own]))]
            scores = {"objective": [1.0], "scores": {"concept_auroc": [1.0]}, "sketches": sketches}
            fits.append(Fit(key="", stage="joint", fold=fold, epochs=[1], **scores))
        return [fit.objective[0] for fit in with_pooled_concepts(fits, 0.25)]

    assert objective(1) == pytest.approx([1.0] * 4)
    assert objective(-1) == pytest.approx([1 - 0.25 / len(digits.schema.concepts)] * 4)


@pytest.mark.parametrize("resources", [{}, {"slots": 12, "stack": 1}])
def test_a_sweep_scores_a_sparse_concept_over_the_pooled_folds(local, make_data, resources):
    known = [0, 1, 2, 3, 28, 29, 30, 31]
    dataset = sparse(make_data(), known)
    with patch.object(Spec, "dataset", lambda _: dataset):
        results = local(SPACE, data=dataset.uri, sampler="grid", folds=6, resources=resources)
    said = cbmtune.frames(local.out).predictions.set_index("id").loc[dataset.ids[known]]
    pooled = roc_auc_score(dataset.concepts[known, 0], said["c_bright"])
    winner = results.leaderboard[0]
    assert float(winner["concept_auroc"]) == pytest.approx(pooled)
    assert float(winner["objective"]) == pytest.approx(float(winner["auroc"]) + 0.25 * pooled)
    assert "pooled folds: bright" in describe_run(results)
    assert "folds pooled" in (local.out / "report.html").read_text()
    assert (local.out / "interventions.json").exists()  # The winner's weights were kept.


def test_a_concept_that_cannot_be_scored_is_named(local, make_data):
    dataset = sparse(make_data(), [0, 1, 2, 3, 28])
    with patch.object(Spec, "dataset", lambda _: dataset):
        results = local(SPACE, data=dataset.uri, sampler="grid", folds=6)
    page = (local.out / "report.html").read_text()
    assert "chosen without them: bright" in describe_run(results)
    assert "chosen without them: bright" in page and "× mean concept AUROC" not in page


def test_a_run_that_began_without_pooling_goes_on_without(local, make_data):
    dataset = sparse(make_data(), [0, 1, 2, 3, 28, 29, 30, 31])
    with patch.object(Spec, "dataset", lambda _: dataset):
        with pytest.raises(cbmtune.UserError, match="No configuration was complete"):
            local(SPACE, data=dataset.uri, sampler="grid", folds=6, hours=1e-9)
        stored = json.loads((file := Path(local.out, "run.json")).read_text())
        del stored["pools_concepts"]
        file.write_text(json.dumps(stored))
        results = local(SPACE, data=dataset.uri, sampler="grid", folds=6)
    assert [row["objective"] for row in results.leaderboard] == [
        r["auroc"] for r in results.leaderboard
    ]
