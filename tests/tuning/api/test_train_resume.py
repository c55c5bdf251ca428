"""What `train` does before it starts, while it runs, and after it was stopped."""

import shutil

import pytest
from safetensors.numpy import load_file

import cbmtune
from cbmtune.cbm.training.stack import Stack
from cbmtune.cluster.errors import UserError

STAGED = {"model": "mvcbm", "training": "sequential", "concept_epochs": 2, "epochs": 2, "batch": 16}
FINETUNED = {"finetune": "all", "average": True, "augment": "flips", "dropout": 0.2}
STEPS = 12
"""Three batches in each of two epochs of two stages."""


@pytest.fixture
def steps(monkeypatch):
    """Counts the steps of training, and stops it as Ctrl-C does once there are `most`."""

    class Steps:
        taken, most = 0, None

    def step(stack, batch, real=Stack._train_step):
        if Steps.taken == Steps.most:
            Steps.taken, Steps.most = 0, None
            raise KeyboardInterrupt
        Steps.taken += 1
        real(stack, batch)

    monkeypatch.setattr(Stack, "_train_step", step)
    return Steps


def test_a_stopped_training_repeats_no_step_and_gives_the_same_model(
    local, make_data, tmp_path, steps, capsys, monkeypatch
):
    local(STAGED | FINETUNED, data=make_data(), sampler="grid", checkpoint_seconds=1e-9)
    cbmtune.train(local.out, tmp_path / "whole")
    expected = load_file(tmp_path / "whole/model.safetensors")

    def stop(out, after):
        steps.taken, steps.most = 0, after
        with pytest.raises(KeyboardInterrupt):
            cbmtune.train(local.out, out)

    for after in (4, 6, 8):
        stop(out := tmp_path / str(after), after)
        cbmtune.train(local.out, out)
        assert steps.taken == STEPS - after and "Resuming" in capsys.readouterr().err
        assert all(
            (w == expected[n]).all() for n, w in load_file(out / "model.safetensors").items()
        )
        assert len(list(out.iterdir())) == 3

    stop(other := tmp_path / "other", 4)
    damaged = shutil.copytree(other, tmp_path / "damaged")
    cbmtune.train(local.out, other, seed=1)
    assert steps.taken == STEPS
    [checkpoint] = damaged.iterdir()
    checkpoint.write_bytes(checkpoint.read_bytes()[:-100])
    monkeypatch.setattr("cbmtune.tuning.outputs.progress._LINE_EVERY", -1)
    cbmtune.train(local.out, damaged)
    said = capsys.readouterr().err
    assert steps.taken == 2 * STEPS and "is damaged" in said
    assert "0/2 concept epochs" in said and "1/3 fold models" in said


def test_a_place_that_cannot_take_the_model_is_refused_first(tmp_path, steps):
    (file := tmp_path / "c.yaml").write_text("data: builtin:digits\nsettings: {encoder: tiny}")
    for out in (file, file / "model"):
        with pytest.raises(UserError, match="Cannot write"):
            cbmtune.train(file, out, size=8)
    assert steps.taken == 0


def test_what_sweep_and_best_return_can_be_trained(local, make_data, tmp_path):
    results = local({"model": "cbm", "training": "joint"}, data=make_data(), sampler="grid")
    best = cbmtune.best(local.out)
    first, *rest = (
        cbmtune.train(source, tmp_path / "model", overwrite=True).card
        for source in (local.out, results, best)
    )
    assert first.evidence and rest == [first, first]
    with pytest.raises(UserError, match="one configuration"):
        cbmtune.train(best, tmp_path / "other", point=1)
    with pytest.raises(UserError, match="is a dict"):
        cbmtune.train(best.settings, tmp_path / "other")
    foreign = best.model_copy(update={"settings": best.settings | {"encoder": "their:code"}})
    with pytest.raises(UserError, match="--trust"):
        cbmtune.train(foreign, tmp_path / "other")
    shutil.rmtree(local.out)
    assert "not found" in cbmtune.train(best, tmp_path / "other").card.untested
