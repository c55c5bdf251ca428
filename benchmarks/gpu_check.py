"""Checks a GPU's results against the CPU's, and times it against the baseline.

    python benchmarks/gpu_check.py [results] [step] [heads] [sequential] [joint]

It needs no data and no network: the images are drawn, and ResNet-18 has random weights. Without a
GPU it runs the same code on the CPU, at a size that shows only that it works.
"""

import argparse
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

sys.path.append(str(Path(__file__).resolve().parents[1]))

import engine
import numpy as np
import speed
import timm
import torch
from PIL import Image
from safetensors.torch import save_file
from workloads import WORKLOADS

import cbmtune
from cbmtune.cbm.config import complete
from cbmtune.cbm.devices import CPU, default_device
from cbmtune.cbm.encoders.encoder import Encoder, Encoders
from cbmtune.cbm.encoders.pretrained import find_pretrained
from cbmtune.cbm.gpu_probe import has_nvidia_driver, probe_gpus
from cbmtune.cbm.precision import native_precision
from cbmtune.cbm.training.batches import Member
from cbmtune.cbm.training.loader import FeatureLoader
from cbmtune.cbm.training.stack import Stack
from cbmtune.datasets.dataset import open_dataset

ON_GPU = default_device().type == "cuda"
SIZE = 224 if ON_GPU else 32
CONCEPTS = 6
TOLERANCES = {"float32": (1e-4, 0.02), "bfloat16": (0.03, 0.05)}
"""The relative error allowed in the features, and in the training loss after three epochs."""

# The searches of speed.py, with subjects, most views and changes. Their fine-tuning runs longer.
SEARCHES: dict[str, tuple[int, int, dict[str, Any]]] = {
    "heads": (252, 1, {}),
    "sequential": (298, 2, {"concept_epochs": [10, 20]}),
    "joint": (1030, 1, {"epochs": 20}),
}


def draw(folder: Path, subjects: int, most_views: int) -> dict[str, Any]:
    """Noisy images with a bright band for each present concept. Gives the recipe of the import."""
    random, names = np.random.default_rng(0), [f"band{k}" for k in range(CONCEPTS)]
    lines = [",".join(["case", "label", *names])]
    folder.mkdir()
    for subject, present in enumerate(random.integers(2, size=(subjects, CONCEPTS))):
        bands = present[np.arange(SIZE) * CONCEPTS // SIZE] * (20 + 10 * (np.arange(SIZE) % 2))
        for view in range(1 + subject % most_views):
            coarse = Image.fromarray(random.integers(160, size=(16, 16, 3), dtype=np.uint8))
            pixels = np.asarray(coarse.resize((SIZE, SIZE))) + bands[:, None, None]
            Image.fromarray(pixels.astype(np.uint8)).save(folder / f"{subject}_{view}.jpg")
        label = "yes" if present[:3].sum() + random.normal(0, 0.5) > 1.5 else "no"
        lines.append(",".join(map(str, [subject, label, *present])))
    (folder / "cases.csv").write_text("\n".join(lines))
    columns = {"id": "case", "label": "label", "concepts": names}
    return {"table": str(folder / "cases.csv"), "images": "{case}_*.jpg", **columns}


def results(folder: Path, weights: Path) -> Iterator[str]:
    """Features and a short fine-tuning in each precision, against float32 on the CPU."""
    recipe = draw(folder / "check", 24, 3)
    cbmtune.import_data(recipe.pop("table"), out=folder / "check-data", **recipe)
    dataset, pretrained = open_dataset(str(folder / "check-data")), find_pretrained(str(weights))
    settings = {"model": "coop", "finetune": "all", "size": SIZE, "batch": 8, "lr": 1e-4}
    config, pixels = complete(settings, 2), dataset.sample(np.arange(dataset.offsets[-1]), SIZE)

    def run(device: torch.device, precision: Any) -> tuple[np.ndarray, float]:
        encoder = Encoders(Encoder(config, pretrained, precision).place(device)).eval()
        with torch.no_grad():
            features = encoder(torch.tensor(pixels, device=device), np.zeros(len(pixels), int))
        member = Member(config, np.arange(len(dataset)), (0,))
        loader = FeatureLoader(pixels, dataset.offsets, device)
        stack = Stack([member], "joint", dataset, loader, encoder)
        stack.train(3)
        return features.cpu().numpy(), stack.losses()[0]

    expected = run(CPU, "float32")
    yield "| Precision | Error of the features | Error of the loss | Verdict |\n|---|---|---|---|"
    for precision in dict.fromkeys(["float32", native_precision(ON_GPU)]):
        found = zip(run(default_device(), precision), expected, strict=True)
        errors = [np.linalg.norm(ours - right) / np.linalg.norm(right) for ours, right in found]
        sound = np.less(errors, TOLERANCES[precision]).all()
        yield f"| {precision} | {errors[0]:.1e} | {errors[1]:.1e} | {'ok' if sound else 'WRONG'} |"


def search(name: str, folder: Path, weights: Path) -> Iterator[str]:
    subjects, views, changes = SEARCHES[name]
    spec = dict(WORKLOADS[name])
    if not ON_GPU:
        subjects, changes = 24, {"epochs": 1, "lr": 1e-3}
        spec |= {"folds": 2, "trials": spec["trials"] and 2}
    spec["space"] = spec["space"] | changes | {"encoder": str(weights), "size": SIZE}
    return speed.compare(name, spec, draw(folder / name, subjects, views))


def tables(parts: list[str], folder: Path) -> Iterator[str]:
    device = torch.cuda.get_device_name() if ON_GPU else "No GPU"
    yield f"{device}, torch {torch.__version__}, {SIZE} px"
    torch.manual_seed(0)
    weights = folder / "resnet18.random.safetensors"
    save_file(timm.create_model("resnet18", zero_init_last=False).state_dict(), weights)
    if "results" in parts:
        yield ""
        yield from results(folder, weights)
    if "step" in parts:
        yield ""
        yield from engine.table(SIZE, *(([4, 64], 40) if ON_GPU else ([4], 2)))
    if names := [name for name in parts if name in SEARCHES]:
        torch.cuda.empty_cache()
        yield f"\n{speed.HEADER}"
        for name in names:
            yield from search(name, folder, weights)


def main() -> None:
    known = ["results", "step", *SEARCHES]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", help=", ".join(known))
    parts = parser.parse_args().parts or (known if ON_GPU else ["results", "step", "joint"])
    if unknown := set(parts) - set(known):
        parser.error(f"there is no part '{min(unknown)}'")
    if has_nvidia_driver() and not ON_GPU:
        sys.exit("\n".join(f"The {gpu.name} cannot train: {gpu.problem}." for gpu in probe_gpus()))
    wrong = False
    with tempfile.TemporaryDirectory() as scratch:
        for line in tables(parts, Path(scratch)):
            print(line, flush=True)
            wrong |= "WRONG" in line
    sys.exit("The GPU's results differ from the CPU's." if wrong else None)


if __name__ == "__main__":
    main()
