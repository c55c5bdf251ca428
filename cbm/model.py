"""A trained model: saved as safetensors and JSON, loaded with neither Ray nor a network."""

import copy
import hashlib
import json
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
import torch
from pydantic import BaseModel, ConfigDict, Field
from safetensors.torch import load, save
from torch import Tensor, nn

from cbmtune.cbm.bottleneck import Bottleneck, Scale
from cbmtune.cbm.config import Config
from cbmtune.cbm.encoders import Encoder, Encoders
from cbmtune.cbm.feed import Feed, Views
from cbmtune.cbm.heads import Blueprint
from cbmtune.cbm.inference import infer
from cbmtune.cbm.metrics import Array
from cbmtune.cbm.parts import Heads
from cbmtune.cbm.plugins import require_consent
from cbmtune.cbm.pretrained import Pretrained
from cbmtune.cbm.stack import default_device
from cbmtune.cluster.documents import validate
from cbmtune.cluster.errors import UserError, nearest
from cbmtune.cluster.storage import Store, open_store
from cbmtune.datasets.images import Preparation
from cbmtune.datasets.schema import Schema

FORMAT = 1
CARD, WEIGHTS = "model.json", "model.safetensors"
_SUBJECTS_AT_ONCE = 16


class Card(BaseModel):
    """Everything about a model but its weights."""

    model_config = ConfigDict(frozen=True, extra="forbid")

    format: int = FORMAT
    version: str
    config: Config
    architecture: str
    positions: int = Field(ge=1, le=8)
    """How many views have an encoder of their own."""
    meaning: Schema
    preparation: Preparation
    scale: Scale
    data: str
    """The fingerprint of the training data."""
    weights_sha256: str = ""


def serialise(weights: Mapping[str, Tensor]) -> bytes:
    return save({name: value.detach().cpu().contiguous() for name, value in weights.items()})


@dataclass(frozen=True)
class Model:
    card: Card
    encoder: Encoders
    heads: Heads
    seen: Array
    """The first 64 bits of each training view's hash, by which `evaluate` knows them again."""

    @classmethod
    def load(cls, uri: str, trust: bool = False) -> "Model":
        """`trust` lets it import a user's own encoder or model."""
        store = open_store(uri)
        card = _read_card(store)
        require_consent([card.config.model, card.architecture], trust, store.uri)
        content = store.read(WEIGHTS) if store.exists(WEIGHTS) else b""
        if hashlib.sha256(content).hexdigest() != card.weights_sha256:
            raise UserError(f"{store.uri}/{WEIGHTS} is missing or damaged. Copy or train it again.")
        weights = load(content)
        seen = weights.pop("seen").numpy()
        start = Encoder(card.config, Pretrained(architecture=card.architecture), "float32")
        encoder = Encoders(start, card.positions, card.config.branches)
        heads = Heads(Blueprint(card.config, card.meaning, [(0,)], encoder.width), "joint")
        whole = nn.ModuleDict({"encoder": encoder, "heads": heads})
        whole.load_state_dict(weights)
        whole.to(default_device())
        return cls(card, encoder, heads, seen)

    def save(self, store: Store) -> None:
        """The card is written last, so that a half-saved model never looks whole."""
        whole = nn.ModuleDict({"encoder": self.encoder, "heads": self.heads})
        content = serialise(whole.state_dict() | {"seen": torch.from_numpy(self.seen)})
        card = self.card.model_copy(update={"weights_sha256": hashlib.sha256(content).hexdigest()})
        store.write(WEIGHTS, content)
        store.write(CARD, card.model_dump_json(indent=2, by_alias=True).encode())

    def corrections(self, typed: Mapping[str, str]) -> Array:
        """[K] concept values as a user types them, NaN for the concepts that are not named."""
        schema = self.card.meaning
        pairs = zip(schema.concepts, schema.slices, strict=True)
        known = {concept.name.casefold(): (concept, columns) for concept, columns in pairs}
        values = np.full(len(schema.columns), np.nan, np.float32)
        for name, text in typed.items():
            if name.strip().casefold() not in known:
                names = [concept.name for concept in schema.concepts]
                raise UserError(f"The model has no concept '{name}'. {nearest(name, names)}")
            concept, columns = known[name.strip().casefold()]
            values[columns] = concept.encode(text)
        return values

    def look(self, pixels: Array, offsets: Array, doubt: bool = False) -> Bottleneck:
        """Run everything below the target head on packed views."""
        assert self.heads.upper is not None
        first = self.encoder.eval().each[0]
        feed = Feed(pixels, offsets, first.mean.device).for_fusion(self.card.config.fusion)

        def encode(views: Views) -> Tensor:
            vectors: Tensor = self.encoder(first.frozen(views.rows), views.positions)
            return vectors

        subjects, copies = [np.arange(len(offsets) - 1)], np.zeros(1, int)
        [logits] = infer(self.heads, encode, feed, subjects, copies, _SUBJECTS_AT_ONCE, doubt)
        head = copy.deepcopy(self.heads.upper).cpu()
        return Bottleneck(head, logits, self.card.meaning, self.card.scale)


def short_hashes(view_hashes: Array) -> Array:
    """Views' hexadecimal hashes, cut to one integer each."""
    return np.frombuffer(bytearray.fromhex("".join(view_hashes.astype("U16"))), "<i8")


def _read_card(store: Store) -> Card:
    try:
        document = json.loads(store.read(CARD))
    except FileNotFoundError:
        raise UserError(f"{store.uri} holds no model. Make one with `cbm-tune train`.") from None
    except ValueError:
        raise UserError(f"{store.uri}/{CARD} is damaged. Copy or train it again.") from None
    if isinstance(document, dict) and document.get("format", FORMAT) != FORMAT:
        raise UserError(
            f"{store.uri} is a model of format {document['format']}, and this cbm-tune reads "
            f"format {FORMAT}. Upgrade cbm-tune."
        )
    return validate(Card, document, f"{store.uri}/{CARD}")
