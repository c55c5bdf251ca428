"""What a step of stacked heads costs on one core, and what could make its first layer cheaper.

    python benchmarks/head_step.py

The first table is the 512 × 256 layer of 25 members alone, in batches of 16: its product, its
weights' gradient and Adam. The second is an epoch of LSTM fusion, with and without a long subject.
"""

import time
from collections.abc import Callable
from types import SimpleNamespace

import numpy as np
import torch
from torch.optim.adam import adam

from cbmtune.cbm.config import complete
from cbmtune.cbm.devices import CPU
from cbmtune.cbm.training.batches import Member
from cbmtune.cbm.training.loader import FeatureLoader
from cbmtune.cbm.training.stack import Stack
from cbmtune.datasets.schema import Concept, Schema

MEMBERS, BATCH, INPUTS, OUTPUTS = 25, 16, 512, 256
ADAM = {"beta1": 0.9, "beta2": 0.999, "eps": 1e-8, "lr": 1e-3, "weight_decay": 0.0}


def quickest(action: Callable[[], object], repeats: int) -> float:
    """CPU seconds."""
    seconds = []
    for _ in range(repeats):
        started = time.process_time()
        action()
        seconds.append(time.process_time() - started)
    return min(seconds)


def first_layer(products: torch.dtype, state: torch.dtype, together: int) -> float:
    """Seconds a member. `together` members' gradients are made and applied at a time."""
    weights, means, squares = torch.rand(3, MEMBERS, INPUTS, OUTPUTS, dtype=state)
    inputs, upstream = (torch.randn(MEMBERS, BATCH, n, dtype=products) for n in (INPUTS, OUTPUTS))
    count = torch.ones(())

    def step() -> None:
        torch.bmm(inputs, weights.to(products))
        for start in range(0, MEMBERS, together):
            own = slice(start, start + together)
            gradient = torch.bmm(inputs[own].mT, upstream[own]).to(state)
            tensors = ([each] for each in (weights[own], gradient, means[own], squares[own]))
            adam(*tensors, [], [count], fused=True, amsgrad=False, maximize=False, **ADAM)

    return quickest(step, 60) / MEMBERS


def lstm_epoch(longest: int) -> float:
    random, subjects = np.random.default_rng(0), 250
    offsets = np.cumsum([0, longest, *random.integers(1, 5, subjects - 1)])
    concept = Concept(name="finding", kind="binary", values=("no", "yes"))
    dataset = SimpleNamespace(
        labels=np.arange(subjects) % 2,
        concepts=random.integers(2, size=(subjects, 1)).astype(np.float32),
        schema=Schema(classes=("a", "b"), concepts=[concept]),
    )
    config, everyone = complete({"fusion": "lstm"}, 2), np.arange(subjects)
    members = [Member(config, everyone[everyone % 5 != fold], (fold,)) for fold in range(5)]
    rows = random.standard_normal((offsets[-1], 128), np.float32)
    stack = Stack(members, "joint", dataset, FeatureLoader(rows, offsets, CPU))
    return quickest(lambda: stack.train(stack.epoch + 1), 5)


def main() -> None:
    torch.set_num_threads(1)
    single, half = torch.float32, torch.bfloat16
    print("| First layer | A member's step |\n|---|---|")
    for name, *how in (
        ("float32, as the product has it", single, single, MEMBERS),
        ("Products in bfloat16", half, single, MEMBERS),
        ("Weights and Adam's moments in bfloat16 too", half, half, MEMBERS),
        ("Each member's gradient applied while it is in the cache", single, single, 1),
    ):
        print(f"| {name} | {first_layer(*how) * 1e3:.3f} ms |")
    print("\n| Longest subject | An epoch of five folds |\n|---|---|")
    for longest in (4, 300):
        print(f"| {longest} views | {lstm_epoch(longest):.2f} s |")


if __name__ == "__main__":
    main()
