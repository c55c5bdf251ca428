"""How well each subject's images match each concept's name, in the eyes of CLIP."""

from functools import cache
from typing import Any

import numpy as np
import torch

from cbmtune.cbm.config import digest
from cbmtune.cbm.encoders.backbones import weights_file
from cbmtune.cbm.encoders.pretrained import Pretrained
from cbmtune.cbm.evaluation.metrics import Array
from cbmtune.cbm.training.loader import mean_of_views
from cbmtune.datasets.cache import cached_rows
from cbmtune.datasets.dataset import Dataset
from cbmtune.datasets.schema import Schema
from cbmtune.datasets.words import YES

_SIZE, _AT_ONCE = 224, 32


def phrases(schema: Schema) -> list[str]:
    """A concept column in words: `cell_shape` with the value `round` is "round cell shape"."""
    words = []
    for concept in schema.concepts:
        values = concept.values[1:] if concept.kind == "binary" else concept.values
        words += [f"{'' if v.casefold() in YES else v} {concept.name}" for v in values or [""]]
    return [" ".join(text.replace("_", " ").replace(":", " ").split()) for text in words]


def similarities(dataset: Dataset, clip: Pretrained, device: torch.device) -> Array:
    """[N, K] cosines, averaged over a subject's views. They are computed once on a node."""

    @cache
    def load() -> tuple[Any, torch.Tensor]:
        import open_clip

        with weights_file(clip) as path:
            model = open_clip.create_model(clip.architecture, pretrained=path).to(device).eval()
        tokens = open_clip.tokenize(phrases(dataset.schema)).to(device)
        return model, model.encode_text(tokens, normalize=True)

    @torch.no_grad()
    def fill(start: int, stop: int) -> Array:
        model, texts = load()
        mean, std = (torch.tensor(model.visual.preprocess_cfg[name]) for name in ("mean", "std"))
        views = (torch.tensor(dataset.pixels(_SIZE)[start:stop]) / 255 - mean) / std
        images = model.encode_image(views.permute(0, 3, 1, 2).to(device), normalize=True)
        return np.asarray((images @ texts.T).cpu())

    key = digest(["clip", dataset.fingerprint, clip.digest, phrases(dataset.schema)])
    rows = cached_rows(key, int(dataset.offsets[-1]), fill, _AT_ONCE)
    return mean_of_views(rows, dataset.offsets)
