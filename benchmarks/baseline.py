"""The baseline: the stock Ray Tune script that a competent user would write.

    python benchmarks/baseline.py JOB.json      # speed.py writes the job

One trial per configuration loops over the folds, on reused actors, with every core busy. Images are
decoded once and frozen features are cached. With a GPU, it extracts the features there and trains
heads on the cores, and four fine-tuning trials share each GPU. Ray is started as the product starts
it, which contacts no other host and is quicker than a bare start.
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
    name, file = config["encoder"], None
    if name.endswith(".safetensors"):
        name, file = Path(name).name.partition(".")[0], {"file": name}
    return timm.create_model(name, True, pretrained_cfg_overlay=file, num_classes=0, **size)


def device() -> str:
    return "cuda" if torch.cuda.is_available() else "cpu"


def trial(config: dict[str, Any], arrays: dict[str, np.ndarray]) -> dict[str, float]:
    place = device() if config["finetune"] == "all" else "cpu"
    data = {name: torch.tensor(array, device=place) for name, array in arrays.items()}
    data["folds"] = data["folds"].cpu()
    classes, scores = int(data["labels"].max()) + 1, []
    for fold in data["folds"].unique():
        torch.manual_seed(int(fold))
        encoder = create_encoder(config) if config["finetune"] == "all" else None
        width = data["rows"].shape[1] if encoder is None else encoder.num_features
        model = Cbm(config, encoder, width, data["concepts"].shape[1], classes).to(place)
        train, validation = (
            torch.where(part)[0] for part in (data["folds"] != fold, data["folds"] == fold)
        )
        p = Fold(config, model, data, train).run(validation).cpu().numpy()
        scores.append(
            roc_auc_score(
                arrays["labels"][validation], p[:, 1] if classes == 2 else p, multi_class="ovr"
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
    encoder, parts = create_encoder(space).eval().to(device()), torch.tensor(pixels).split(16)
    with torch.no_grad():
        return torch.cat([encoder(normalise(p.to(device()))) for p in parts]).cpu().numpy()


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
        share = 0.25 if cluster.gpus and spec["space"]["finetune"] == "all" else 0
        trainable = tune.with_parameters(trial, arrays=arrays)
        results = tune.Tuner(
            tune.with_resources(trainable, {"cpu": 1, "gpu": share}),
            param_space={name: domain(written) for name, written in spec["space"].items()},
            tune_config=tune.TuneConfig(
                metric="auroc",
                mode="max",
                search_alg=OptunaSearch(seed=0) if spec["sampler"] == "tpe" else None,
                num_samples=spec["trials"] or 1,
                max_concurrent_trials=min(cluster.cpus, 4 * cluster.gpus if share else 10**6),
                reuse_actors=True,
            ),
            run_config=tune.RunConfig(storage_path=storage, verbose=0),
        ).fit()
        assert not results.errors, results.errors
        best = results.get_best_result()
        found = {"auroc": best.metrics["auroc"], "config": best.config}
        path.with_name("baseline.json").write_text(json.dumps(found))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
