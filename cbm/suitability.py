"""Refusing settings that a data set's kind of views rules out, each with the reason."""

from collections.abc import Iterable, Mapping

from cbmtune.cbm.registry import EMBEDDINGS, NO_PIXELS, Value, model_kind
from cbmtune.cluster.errors import UserError
from cbmtune.datasets.dataset import Dataset

_NEED_MASKS = {("pooling", "focus"), ("pooling", "mask"), ("silhouette", True)}
_READS_PIXELS = {"label-free": "CLIP scores its concepts", "forest": "its features are textures"}
_REASONS = {
    "finetune": "the encoder that made them is not at hand to train",
    "augment": "augmentation changes pixels",
}


def require_suited(chosen: Mapping[str, Iterable[Value]], dataset: Dataset) -> None:
    """`chosen` holds the values that the user gave for each setting."""
    for name, values in chosen.items():
        for value in values:
            if fault := _fault(name, value, dataset):
                raise UserError(f"{name} is {value}, but {dataset.uri} {fault}")


def _fault(name: str, value: Value, dataset: Dataset) -> str:
    if name == "by_name" and value and not dataset.schema.views:
        return "has no named views. Import it with --images NAME=PATTERN for each."
    if (name, value) in _NEED_MASKS and not (dataset.has_masks or dataset.preparation.embedding):
        return "was imported without --mask, and this needs masks."
    if not dataset.preparation.embedding:
        is_wrong = (name, value) == ("encoder", EMBEDDINGS)
        return "holds images. Name an encoder, or import with --embeddings." * is_wrong
    if name == "model" and (reason := _READS_PIXELS.get(model_kind(str(value)).solver)):
        return f"holds embeddings, and this model needs images, since {reason}. Choose another."
    if value != {**NO_PIXELS, "encoder": EMBEDDINGS}.get(name, value):
        reason = _REASONS.get(name, "this says how images are encoded")
        return f"holds embeddings, and {reason}. Leave it out, or import the images."
    return ""
