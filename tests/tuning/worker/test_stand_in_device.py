"""The worker's GPU path on torch's `meta` device, which has shapes and no values."""

from collections import Counter
from dataclasses import replace

import numpy as np
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from cbmtune.cbm.encoders.pretrained import Pretrained
from cbmtune.cbm.heads import ConceptHead
from cbmtune.cbm.registry import MODELS
from cbmtune.cbm.training.stack import Stack
from cbmtune.tuning.search.tasks import TrialResources
from cbmtune.tuning.worker import run_task as worker
from cbmtune.tuning.worker.background_writer import BackgroundWriter

aten = torch.ops.aten
SMALL = {"epochs": 1, "concept_epochs": 1, "batch": 200, "concept_layers": "4"}
TRAINED = [
    {"finetune": "all", "augment": "paper", "average": True, "fusion": "lstm"},
    {"finetune": "last", "augment": "flips", "encoders": "per-view", "optimiser": "sgd"},
    {"finetune": "all", "model": "ssmvcbm", "fusion": "attention", "plateau": 1},
]


class StandIn(TorchDispatchMode):
    """Notes what a GPU would refuse or wait for, and answers each read-back with a constant."""

    def __init__(self):
        super().__init__()
        self.faults, self.steps, self.operations, self.stepping = Counter(), [], 0, False

    def __torch_dispatch__(self, function, types, arguments=(), options=None):
        options, first = options or {}, arguments[0] if arguments else None
        tensors = [each for each in tree_leaves((arguments, options)) if torch.is_tensor(each)]
        if not any(each.is_meta for each in tensors):
            return function(*arguments, **options)
        self.operations += 1
        to_host = function is aten._to_copy.default and str(options.get("device")) == "cpu"
        if to_host or function in (aten._local_scalar_dense.default, aten.equal.default):
            self.faults[f"read-back in a step: {function}"] += self.stepping
            dtype = options.get("dtype") or first.dtype
            return torch.ones(first.shape, dtype=dtype) if to_host else True
        if function is not aten.copy_.default and any(t.ndim and t.is_cpu for t in tensors):
            self.faults[f"mixed devices: {function}"] += 1
        # Fused SGD has no meta kernel. It works in place and returns nothing.
        return None if "fused_sgd" in str(function) else function(*arguments, **options)


@pytest.fixture
def on_stand_in(local, monkeypatch, tmp_path):
    """Runs a grid with every fit and its validation on the stand-in, and gives what that noted."""
    device, steps, train_step, watch = StandIn(), Stack.steps, Stack._train_step, Stack._watch

    def watched_steps(stack):
        device.stepping = True
        for _ in steps(stack):
            device.stepping = False
            yield
            device.stepping = True
        device.stepping = False

    def counted_step(stack, batch):
        before = device.operations
        train_step(stack, batch)
        device.steps.append((len(stack.members), device.operations - before))

    def execute(task):
        with device:
            outcome = worker.run_task(replace(task, resources=TrialResources(0, 1)))
        assert not (outcome.error or outcome.fatal or outcome.out_of_memory), outcome
        return outcome

    def run(space, **spec):
        device.steps.clear()
        found = local(SMALL | space, sampler="grid", folds=2, **spec)
        assert found.summary.counts["complete"]
        return device

    def write_on_stand_in(writer, write):
        """A dispatch mode holds for one thread only."""

        def in_mode():
            with StandIn():
                write()

        submit(writer, in_mode)

    submit = BackgroundWriter.submit
    monkeypatch.setattr(BackgroundWriter, "submit", write_on_stand_in)
    monkeypatch.setattr(Stack, "steps", watched_steps)
    monkeypatch.setattr(Stack, "_train_step", counted_step)
    monkeypatch.setattr(Stack, "_watch", lambda s: setattr(device, "stepping", False) or watch(s))
    monkeypatch.setattr(worker, "cuda_device", lambda: torch.device("meta"))
    monkeypatch.setattr("cbmtune.tuning.search.scheduler.Search._interventions", lambda _: None)
    local.execute = execute
    return run


@pytest.mark.parametrize("space", [*({"model": name} for name in MODELS), *TRAINED], ids=str)
def test_no_model_mixes_devices_or_reads_back_in_a_step(on_stand_in, monkeypatch, clinic, space):
    data = {"data": clinic()} if space.get("model") in ("inputs-only", "cbm") else {}
    if space.get("model") == "label-free":
        matches = np.random.default_rng(0).random((600, 8), np.float32)
        monkeypatch.setattr("cbmtune.cbm.training.clip_similarity.similarities", lambda *_: matches)
        tiny = Pretrained(architecture="tiny")
        monkeypatch.setattr("cbmtune.tuning.api.preflight.find_clip", lambda: tiny)
    device = on_stand_in(space, **data)
    assert device.operations
    assert not +device.faults


@pytest.mark.parametrize("optimiser", ["adam", "sgd"])
def test_a_steps_operations_do_not_grow_with_its_members(on_stand_in, tmp_path, optimiser):
    counts = {}
    for rates in ([1e-3], [1e-4, 3e-4, 1e-3, 3e-3, 1e-2]):
        space = {"model": "coop", "lr": rates, "optimiser": optimiser}
        out, resources = str(tmp_path / str(len(rates))), {"stack": 5, "slots": 1}
        counts |= dict(on_stand_in(space, out=out, resources=resources).steps)
    assert counts[2] == counts[10]


@pytest.mark.parametrize(
    ("spoil", "fault"),
    [(lambda x: x.sum().item(), "read-back"), (lambda x: x[torch.zeros(1, dtype=int)], "mixed")],
)
def test_the_stand_in_finds_such_faults(on_stand_in, monkeypatch, spoil, fault):
    read = ConceptHead.read
    monkeypatch.setattr(ConceptHead, "read", lambda head, x: (spoil(x), read(head, x))[1])
    assert any(fault in found for found in +on_stand_in({"model": "coop"}).faults)
