"""The probe: a page of ordinary code with no search, which the default search must not lose to.

    python benchmarks/probe.py FOLDER      # quality.py writes the folder

One float32 pass of a frozen DINOv2-S gives the patch tokens of four blocks. They are pooled evenly
and around the centre. Ridge regression predicts the concepts, and logistic regression learns the
label from its leave-one-out predictions. It imports nothing of the product.
"""

import sys
from pathlib import Path

import numpy as np
import timm
import torch
from plain import normalise
from sklearn.linear_model import LogisticRegression, RidgeCV
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

ENCODER, SIZE = "vit_small_patch14_dinov2.lvd142m", 224


@torch.no_grad()
def features(pixels: np.ndarray, offsets: np.ndarray) -> np.ndarray:
    encoder = timm.create_model(ENCODER, True, num_classes=0, img_size=SIZE).eval()
    bell = (-0.5 * (torch.linspace(-15 / 16, 15 / 16, 16) / 0.3) ** 2).exp()
    weights = torch.stack([torch.ones(256), (bell[:, None] * bell).flatten()])
    weights, rows = weights / weights.sum(1, keepdim=True), []
    for start in range(0, len(pixels), 16):
        views = normalise(torch.tensor(pixels[start : start + 16]))
        blocks = encoder.forward_intermediates(views, [3, 6, 9, 11], norm=True, output_fmt="NLC")[1]
        rows.append((weights @ torch.cat(blocks, -1)).flatten(1).numpy())
    return np.add.reduceat(np.concatenate(rows), offsets[:-1]) / np.diff(offsets)[:, None]


def predict(
    x: np.ndarray, concepts: np.ndarray, labels: np.ndarray, new: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Class probabilities and concept scores for `new`."""
    scaler, penalties = StandardScaler().fit(x), x.shape[1] * np.logspace(-2, 2, 9)
    truth = np.where(np.isnan(concepts), np.nanmean(concepts, 0), concepts)
    ridge = RidgeCV(penalties, scoring="neg_mean_squared_error", store_cv_results=True)
    ridge.fit(scaler.transform(x), truth)
    held_out = ridge.cv_results_[..., np.argmin(np.abs(penalties - ridge.alpha_))]
    head = make_pipeline(StandardScaler(), LogisticRegression(C=0.1, max_iter=1000))
    scores = ridge.predict(scaler.transform(new))
    return head.fit(held_out, labels).predict_proba(scores), scores


def main(folder: Path) -> None:
    job, found = np.load(folder / "probe-job.npz"), {}
    x = features(np.load(folder / "pixels.npy", mmap_mode="r"), job["offsets"])
    for fold in range(job["count"]):
        train, new = job[f"training.{fold}"], job[f"validation.{fold}"]
        answers = predict(x[train], job["concepts"][train], job["labels"][train], x[new])
        found[f"classes.{fold}"], found[f"concepts.{fold}"] = answers
    np.savez(folder / "probe.npz", **found)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
