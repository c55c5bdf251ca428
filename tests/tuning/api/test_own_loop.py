"""The loop of docs/pytorch.md, run as it is written."""

import re
from pathlib import Path

import pytest
import torch

import cbmtune

PAGE = Path(__file__).parents[3] / "docs/pytorch.md"


@pytest.mark.parametrize(
    "space",
    [{"model": "coop", "alpha": 1.0, "dropout": 0.2}, {"model": "ridge", "depths": 2}],
    ids=str,
)
def test_the_documented_loop_reaches_the_score_of_train(local, tmp_path, monkeypatch, space):
    local(space | {"epochs": 30, "batch": 64}, sampler="grid")
    monkeypatch.chdir(tmp_path)
    torch.manual_seed(0)
    exec(re.search(r"```python\n(.*?)```", PAGE.read_text(), re.S)[1], {})
    cbmtune.train(cbmtune.best("run"), "model")
    own, theirs = (
        cbmtune.evaluate(name, "builtin:digits").scores for name in ("own-model", "model")
    )
    for name in ("auroc", "concept_auroc"):
        assert 0.7 < theirs[name].value == pytest.approx(own[name].value, abs=0.02)
    assert "a loop of your own" in Path("own-model/model-card.md").read_text()
