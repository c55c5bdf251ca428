"""The training engine alone against the baseline's loop, on one device. Needs no Ray.

    python benchmarks/engine.py [--size 224] [--batches 4 64] [--steps 40]

coop-CBM trains a whole ResNet-18 with random weights and pixels, one to four views a subject.
After two epochs of warming up, each side's time is its quickest of three epochs.
"""

import argparse
import os
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import patch

sys.path.append(str(Path(__file__).resolve().parents[1]))

import numpy as np
import timm
import torch
from plain import Cbm, Fold

from cbmtune.cbm.config import complete
from cbmtune.cbm.devices import default_device
from cbmtune.cbm.encoders.encoder import Encoder, Encoders
from cbmtune.cbm.encoders.pretrained import Pretrained
from cbmtune.cbm.precision import native_precision
from cbmtune.cbm.training.batches import Member
from cbmtune.cbm.training.loader import FeatureLoader
from cbmtune.cbm.training.stack import Stack
from cbmtune.datasets.schema import Concept, Schema

CONCEPTS = 11


def quickest(epoch: Callable[[], None]) -> float:
    seconds = []
    for _ in range(5):
        started = time.perf_counter()
        epoch()
        if default_device().type == "cuda":
            torch.cuda.synchronize()
        seconds.append(time.perf_counter() - started)
    return min(seconds[2:])


def compare(size: int, batch: int, steps: int) -> list[float]:
    """Seconds a step: the baseline's, the engine's, and on a GPU the engine's with CUDA graphs."""
    random, count, device = np.random.default_rng(0), batch * steps, default_device()
    offsets = np.concatenate([[0], random.integers(1, 5, count).cumsum()])
    arrays = {
        "rows": random.integers(256, size=(offsets[-1], size, size, 3), dtype=np.uint8),
        "labels": np.arange(count) % 2,
        "concepts": random.integers(2, size=(count, CONCEPTS)).astype(np.float32),
        "offsets": offsets,
    }
    given = {
        "model": "coop",
        "finetune": "all",
        "size": size,
        "batch": batch,
        "target_layers": "16",
    }
    config = complete(given, 2)

    settings = config.settings()
    model = Cbm(settings, timm.create_model("resnet18", num_classes=0), 512, CONCEPTS, 2).to(device)
    data = {name: torch.tensor(array, device=device) for name, array in arrays.items()}
    fold = Fold(settings, model, data, torch.arange(count))
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=True):  # As torch has it by default.
        theirs = quickest(lambda: fold.fit(model, fold.coop_loss, config.lr, 1))

    names = [Concept(name=str(k), kind="binary", values=("no", "yes")) for k in range(CONCEPTS)]
    dataset = SimpleNamespace(**arrays, schema=Schema(classes=("a", "b"), concepts=names))
    precision = native_precision(device.type == "cuda")
    encoder = Encoder(config, Pretrained(architecture="resnet18"), precision).place(device)
    feed = FeatureLoader(arrays["rows"], offsets, device)
    seconds = [theirs]
    for graphs in ("0", "1")[: 1 + (device.type == "cuda")]:
        with patch.dict(os.environ, CBM_TUNE_CUDA_GRAPHS=graphs):
            member = Member(config, np.arange(count), (0,))
            stack = Stack([member], "joint", dataset, feed, Encoders(encoder))
            seconds.append(quickest(lambda own=stack: own.train(own.epoch + 1)))
    return [each / steps for each in seconds]


def table(size: int, batches: Sequence[int], steps: int) -> Iterator[str]:
    yield "| Subjects in a batch | Baseline's step | cbm-tune's | With CUDA graphs |"
    yield "|---|---|---|---|"
    for batch in batches:
        theirs, *ours = compare(size, batch, steps)
        cells = [f"{own * 1e3:.1f} ms, {theirs / own:.1f}×" for own in ours]
        yield f"| {batch} | {theirs * 1e3:.1f} ms | {cells[0]} | {''.join(cells[1:])} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--size", type=int, default=224)
    parser.add_argument("--batches", type=int, nargs="+", default=[4, 64])
    parser.add_argument("--steps", type=int, default=40)
    options = parser.parse_args()
    print(*table(options.size, options.batches, options.steps), sep="\n")


if __name__ == "__main__":
    main()
