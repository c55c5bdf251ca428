"""Trying an encoder on a node, with its weights staged as a sweep would stage them."""

import uuid
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path

from cbmtune.cbm.encoders.pretrained import Pretrained, find_pretrained
from cbmtune.cluster.errors import UserError
from cbmtune.cluster.runtime.check import Probe
from cbmtune.cluster.storage.store import SCRATCH
from cbmtune.cluster.storage.uris import open_store

_SIZE = 224


@contextmanager
def encoder_probes(encoder: str | None, out: str | None) -> Iterator[list[Probe]]:
    if encoder is None:
        yield []
        return
    pretrained = find_pretrained(encoder)
    with ExitStack() as stack:
        if pretrained.has_file:
            if out is None:
                raise UserError(f"The weights of {encoder} reach the nodes through --out. Give it.")
            store, name = open_store(out), f"{SCRATCH}{uuid.uuid4().hex}.safetensors"
            store.upload(name, Path(pretrained.location))
            stack.callback(store.delete, name)
            pretrained = pretrained.model_copy(update={"location": f"{store.uri}/{name}"})
        yield [partial(_load, encoder, pretrained)]


def _load(encoder: str, pretrained: Pretrained) -> None:
    try:
        import torch

        from cbmtune.cbm.encoders.backbones import create_backbone

        with torch.no_grad():
            create_backbone(pretrained, _SIZE).eval().forward_features(
                torch.zeros(1, 3, _SIZE, _SIZE)
            )
    except Exception as error:
        cause = str(error) if isinstance(error, UserError) else f"{type(error).__name__}: {error}"
        raise UserError(f"The encoder {encoder} does not run: {cause}") from error
