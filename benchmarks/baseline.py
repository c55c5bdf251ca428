"""The baseline: the stock Ray Tune script that a competent user would write.

    python benchmarks/baseline.py JOB.json      # speed.py writes the job

One trial per configuration loops over the folds, on reused actors, with every core busy. Images are
decoded once and frozen features are cached. Ray is started as the product starts it, which contacts
no other host and is quicker than a bare start.
"""

import json
import os
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np
import timm
import torch
from PIL import Image, ImageOps
from plain import Cbm, Fold, normalise
from ray import cloudpickle, tune
from ray.tune.search.optuna import OptunaSearch
from sklearn.metrics import roc_auc_score

from cbmtune.cluster.runtime.connect import connect


def create_encoder(config: dict[str, Any]) -> Any:
    size = {"img_size": config["size"]} if config["encoder"].startswith("vit") else {}
    return timm.create_model(config["encoder"], pretrained=True, num_classes=0, **size)


def trial(config: dict[str, Any], arrays: dict[str, np.ndarray]) -> dict[str, float]:
    data = {name: torch.tensor(array) for name, array in arrays.items()}
    classes, scores = int(data["labels"].max()) + 1, []
    for fold in data["folds"].unique():
        torch.manual_seed(int(fold))
        encoder = create_encoder(config) if config["finetune"] == "all" else None
        width = data["rows"].shape[1] if encoder is None else encoder.num_features
        model = Cbm(config, encoder, width, data["concepts"].shape[1], classes)
        train, validation = (
            torch.where(part)[0] for part in (data["folds"] != fold, data["folds"] == fold)
        )
        p = Fold(config, model, data, train).run(validation).numpy()
        scores.append(
            roc_auc_score(
                data["labels"][validation], p[:, 1] if classes == 2 else p, multi_class="ovr"
            )
        )
    return {"auroc": float(np.mean(scores))}


def load_rows(job: dict[str, Any]) -> np.ndarray:
    space = job["spec"]["space"]

    def decode(path: str) -> np.ndarray:
        image = Image.open(path).convert("RGB")
        image = image.crop(job["crop"]) if job["crop"] else image
        return np.asarray(ImageOps.pad(image, (space["size"],) * 2, Image.Resampling.BILINEAR))

    with ThreadPoolExecutor(os.cpu_count()) as pool:
        pixels = np.stack(list(pool.map(decode, job["files"])))
    if space["finetune"] == "all":
        return pixels
    encoder = create_encoder(space).eval()
    with torch.no_grad():
        return torch.cat([encoder(normalise(p)) for p in torch.tensor(pixels).split(16)]).numpy()


def domain(written: Any) -> Any:
    if isinstance(written, list):
        return tune.grid_search(written)
    return tune.loguniform(*written["log"]) if isinstance(written, dict) else written


def main(path: Path) -> None:
    job = json.loads(path.read_text())
    arrays = {name: np.array(job[name]) for name in ("labels", "concepts", "offsets", "folds")}
    arrays["rows"], spec = load_rows(job), job["spec"]
    cloudpickle.register_pickle_by_value(sys.modules["plain"])
    with connect() as cluster, tempfile.TemporaryDirectory() as storage:
        results = tune.Tuner(
            tune.with_parameters(trial, arrays=arrays),
            param_space={name: domain(written) for name, written in spec["space"].items()},
            tune_config=tune.TuneConfig(
                metric="auroc",
                mode="max",
                search_alg=OptunaSearch(seed=0) if spec["sampler"] == "tpe" else None,
                num_samples=spec["trials"] or 1,
                max_concurrent_trials=cluster.cpus,
                reuse_actors=True,
            ),
            run_config=tune.RunConfig(storage_path=storage, verbose=0),
        ).fit()
        assert not results.errors, results.errors
        path.with_name("baseline.txt").write_text(str(results.get_best_result().metrics["auroc"]))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
