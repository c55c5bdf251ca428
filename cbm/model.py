"""A trained model: saved as safetensors and JSON, loaded with neither Ray nor a network."""

import hashlib
import json
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
import torch
from pydantic import BaseModel, ConfigDict
from safetensors.torch import load, save
from torch import Tensor, nn

from cbmtune.cbm.config import Config
from cbmtune.cbm.encoders import Encoder
from cbmtune.cbm.feed import Feed
from cbmtune.cbm.heads import Heads
from cbmtune.cbm.metrics import Array
from cbmtune.cbm.pretrained import Pretrained
from cbmtune.cbm.scoring import Prediction, continuous_columns
from cbmtune.cbm.stack import Logits, default_device
from cbmtune.cluster.documents import validate
from cbmtune.cluster.errors import UserError, nearest
from cbmtune.cluster.storage import Store, open_store
from cbmtune.datasets.images import Preparation
from cbmtune.datasets.schema import Schema

FORMAT = 1
CARD, WEIGHTS = "model.json", "model.safetensors"
_SUBJECTS_AT_ONCE = 16


class Card(BaseModel):
    """Everything about a model but its weights. Lists have one number per concept column."""

    model_config = ConfigDict(frozen=True, extra="forbid")

    format: int = FORMAT
    version: str
    config: Config
    architecture: str
    meaning: Schema
    preparation: Preparation
    centre: list[float]
    spread: list[float]
    absent: list[float]
    """What the target head reads for a concept that is known to be absent."""
    present: list[float]
    data: str
    """The fingerprint of the training data."""
    weights_sha256: str = ""


def as_prediction(logits: Logits, schema: Schema, centre: Array, spread: Array) -> Prediction:
    """Probabilities from logits, and continuous concepts in their own units."""
    concepts = torch.from_numpy(logits.concepts).sigmoid().numpy()
    numbers = (logits.concepts * spread + centre).astype(np.float32)
    return Prediction(
        torch.from_numpy(logits.classes).softmax(-1).numpy(),
        np.where(continuous_columns(schema), numbers, concepts),
    )


def serialise(weights: Mapping[str, Tensor]) -> bytes:
    return save({name: value.detach().cpu().contiguous() for name, value in weights.items()})


@dataclass(frozen=True)
class Model:
    card: Card
    encoder: Encoder
    heads: Heads
    seen: Array
    """The first 64 bits of each training view's hash, by which `evaluate` knows them again."""

    @classmethod
    def load(cls, uri: str) -> "Model":
        store = open_store(uri)
        card = _read_card(store)
        content = store.read(WEIGHTS) if store.exists(WEIGHTS) else b""
        if hashlib.sha256(content).hexdigest() != card.weights_sha256:
            raise UserError(f"{store.uri}/{WEIGHTS} is missing or damaged. Copy or train it again.")
        weights = load(content)
        seen = weights.pop("seen").numpy()
        encoder = Encoder(card.config, Pretrained(architecture=card.architecture), "float32")
        heads = Heads(card.config, "joint", card.meaning, [(0,)], encoder.width)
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

    @torch.no_grad()
    def predict(self, pixels: Array, offsets: Array, known: Array | None = None) -> Prediction:
        """Predict for packed views. `known` [K] or [N, K] replaces concepts where it is not NaN."""
        assert self.heads.lower is not None and self.heads.upper is not None
        card, device = self.card, self.encoder.mean.device
        feed, subjects = Feed(pixels, offsets, device), np.arange(len(offsets) - 1)
        self.encoder.eval()
        parts = []
        for start in subjects[::_SUBJECTS_AT_ONCE]:
            views = feed.gather(subjects[None, start : start + _SUBJECTS_AT_ONCE], np.zeros(1, int))
            vectors = views.arrange(self.encoder(self.encoder.frozen(views.rows)))
            parts.append(self.heads.lower(vectors, views.present, None).concepts)
        logits = torch.cat(parts, 1)

        centre, spread = np.array(card.centre), np.array(card.spread)
        known = np.full(1, np.nan) if known is None else known
        stands_for = np.where(known == 1, card.present, card.absent)
        stands_for = np.where(
            continuous_columns(card.meaning), (known - centre) / spread, stands_for
        )
        bottleneck = torch.where(
            torch.tensor(np.isnan(known), device=device),
            self.heads.upper.bottleneck(logits),
            torch.tensor(stands_for, dtype=torch.float32, device=device),
        )
        raw = Logits(logits[0].cpu().numpy(), self.heads.upper(bottleneck)[0].cpu().numpy())
        own = as_prediction(raw, card.meaning, centre, spread)
        return Prediction(own.classes, np.where(np.isnan(known), own.concepts, known))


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
