"""The training loop on a real GPU, against the CPU. `make gpu-check` runs these."""

import numpy as np
import pytest
import torch

from cbmtune.cbm.devices import CPU, cuda_device
from cbmtune.cbm.encoders.pretrained import Pretrained
from cbmtune.cbm.registry import MODELS
from cbmtune.cbm.training import loader
from cbmtune.cbm.training.features import FeatureCache

pytestmark = pytest.mark.gpu
SOLVED = {name for name, kind in MODELS.items() if kind.solver}
FROZEN = [{"model": name} for name in MODELS if name not in SOLVED]
FROZEN += [{"fusion": "lstm", "augment": "paper"}, {"fusion": "attention", "optimiser": "sgd"}]
FROZEN += [{"fusion": "max", "depths": 1, "pooling": "centre", "projection": 16}]
FROZEN += [{"model": "coop", "standardise": True, "weight_decay": 0.01, "halve_every": 1}]
TRAINED = [{"finetune": "last", "augment": "flips"}, {"finetune": "all", "average": True}]
TRAINED += [{"finetune": "all", "encoders": "per-view"}, {"finetune": "all", "optimiser": "sgd"}]
RANDOM = [{"finetune": "all", "augment": augment} for augment in ("paper", "flips")]


@pytest.fixture
def build(stack_of, configure, monkeypatch):
    monkeypatch.setenv("CBM_TUNE_CUDA_GRAPHS", "1")

    def stack(kind, **options):
        pairs = [(configure(**kind), 64), (configure(**kind | {"lr": 1e-2}), 41)]
        return stack_of(*pairs[: 1 if "finetune" in kind else 2], **options)

    cuda_device()
    return stack


def answers(stack):
    every = stack.predict([np.arange(500, 590)] * len(stack.members))
    return np.hstack([part for logits in every for part in (logits.concepts, logits.classes)])


@pytest.mark.parametrize("capture", [False, True], ids=["eager", "graphs"])
@pytest.mark.parametrize("kind", FROZEN + TRAINED, ids=str)
def test_a_gpu_gives_what_a_cpu_gives(build, kind, capture):
    on_cpu, on_gpu = build(kind), build(kind, device="cuda")
    on_gpu.graphs.capture = capture
    on_cpu.train(3)
    on_gpu.train(3)
    assert bool(on_gpu.graphs.graphs) == capture
    assert on_gpu.losses() == pytest.approx(on_cpu.losses(), rel=2e-3)
    # CBM-AR samples its concepts, so a rounding error can flip one of its 200 draws.
    np.testing.assert_allclose(answers(on_gpu), answers(on_cpu), atol=0.03)


@pytest.mark.parametrize("kind", [{"fusion": "lstm"}, {"finetune": "all"}], ids=str)
def test_streamed_rows_and_long_subjects_give_the_same(build, lopsided_digits, monkeypatch, kind):
    monkeypatch.setattr(loader, "_RESIDENT_SHARE", 0)
    stacks = [build(kind, device=device, dataset=lopsided_digits) for device in ("cpu", "cuda")]
    for stack in stacks:
        stack.train(3)
    assert stacks[1].feed.resident is None
    np.testing.assert_allclose(*map(answers, stacks), atol=0.03)


@pytest.mark.parametrize("kind", RANDOM, ids=str)
def test_a_graph_draws_the_augmentation_of_the_eager_step(build, kind):
    graphed, eager = build(kind, device="cuda"), build(kind, device="cuda")
    eager.graphs.capture = False
    graphed.train(3)
    eager.train(3)
    assert graphed.graphs.graphs
    assert graphed.losses() == pytest.approx(eager.losses(), rel=1e-3)


@pytest.mark.parametrize("kind", FROZEN[:2] + FROZEN[-3:] + TRAINED + RANDOM, ids=str)
def test_an_epoch_reads_nothing_back(build, kind):
    stack = build(kind, device="cuda", precision="bfloat16")
    stack.train(2)
    torch.cuda.set_sync_debug_mode("error")
    try:
        stack.train(3)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert np.isfinite(stack.losses()).all()


@pytest.mark.parametrize("augment", ["paper", "flips"])
def test_cached_augmented_features_are_the_cpus(digits, configure, monkeypatch, tmp_path, augment):
    rows = []
    for device in (CPU, cuda_device()):
        monkeypatch.setenv("CBM_TUNE_CACHE", str(tmp_path / device.type))
        cache = FeatureCache(digits, "float32", device)
        digits.pixels(8)
        rows.append(cache.feed(configure(augment=augment), Pretrained(architecture="tiny")).rows)
    np.testing.assert_allclose(*rows, atol=1e-3)
