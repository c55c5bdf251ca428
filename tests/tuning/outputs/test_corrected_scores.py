from dataclasses import replace
from unittest.mock import patch

import numpy as np
import pytest

import cbmtune
from cbmtune.datasets.dataset import open_dataset
from cbmtune.tuning.outputs.status_text import describe_run
from cbmtune.tuning.spec.sweep_spec import Spec

ONE = {"model": "mvcbm", "training": "joint", "alpha": 1.0}


@pytest.mark.parametrize("scarce", ["positives", "groups"])
def test_too_few_give_no_score_and_say_so(local, make_data, scarce, tmp_path):
    dataset, every = open_dataset(make_data()), np.arange(48)
    few = {"labels": (every % 12 == 0).astype(int)}
    dataset = replace(dataset, **few if scarce == "positives" else {"groups": every % 4})
    with patch.object(Spec, "dataset", lambda _: dataset):
        results = local(ONE, data=dataset.uri, sampler="grid", folds=2, nested=True)
        card = cbmtune.train(local.out, out=tmp_path / "model").card
    summary, page = results.summary, (local.out / "report.html").read_text()
    assert (summary.corrected, summary.interval, summary.nested) == (None, None, None)
    assert "cannot support a score" in describe_run(results)
    assert "too few to give an AUROC" in page and "Expect an" not in page
    assert card.evidence.no_score == summary.no_score
    assert any("cannot support" in file.read_text() for file in tmp_path.glob("model/*.md"))


def test_a_perfect_score_on_few_subjects_has_a_wide_interval(local, make_data):
    summary = local(ONE | {"epochs": 20}, data=make_data(each=10), sampler="grid").summary
    assert summary.raw == 1
    assert summary.interval[0] < 0.8
