"""A trained model: saved as safetensors and JSON, loaded with neither Ray nor a network."""

import copy
import hashlib
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from itertools import islice, pairwise
from pathlib import Path

import numpy as np
import torch
from safetensors.torch import load, save
from torch import Tensor

from cbmtune.cbm.devices import default_device, send
from cbmtune.cbm.encoders.encoder import Encoders, create_encoder
from cbmtune.cbm.encoders.pretrained import Pretrained
from cbmtune.cbm.evaluation.metrics import Array
from cbmtune.cbm.heads import HeadSpec
from cbmtune.cbm.interventions.bottleneck import Ensemble
from cbmtune.cbm.parts import Heads
from cbmtune.cbm.plugins import require_consent
from cbmtune.cbm.saved.card import FORMAT, Card
from cbmtune.cbm.saved.card_text import markdown
from cbmtune.cbm.saved.network import Network, TrainedMember
from cbmtune.cbm.saved.subject_views import SubjectViews, unpacked
from cbmtune.cbm.training.inference import Logits
from cbmtune.cbm.training.loader import FeatureLoader
from cbmtune.cluster.documents import validate
from cbmtune.cluster.errors import UserError, nearest
from cbmtune.cluster.storage.uris import Store, open_store
from cbmtune.datasets.copies import blank_views
from cbmtune.datasets.dataset import Dataset

WEIGHTS, CARD_TEXT = "model.safetensors", "model-card.md"
_SUBJECTS_AT_ONCE, _VIEWS_AT_ONCE = 16, 64

Weights = Mapping[str, Tensor]


def serialise(weights: Weights) -> bytes:
    return save({name: value.detach().cpu().contiguous() for name, value in weights.items()})


def frozen_state(encoder: Encoders) -> dict[str, Tensor]:
    """The encoder's frozen weights, which are the same in every copy and every fold."""
    first = encoder.each[0]
    trained = first.trained_state()
    return {name: value for name, value in first.state_dict().items() if name not in trained}


@dataclass(frozen=True)
class Model:
    """A refitted model has one member, and an ensemble one a fold. All share the frozen weights."""

    card: Card
    members: tuple[TrainedMember, ...]
    seen: Array
    """The first 64 bits of each training view's hash, by which `evaluate` recognises it."""
    signatures: Array | None = None
    """Those of the training views, to recognise near copies. Models of version 0.1 have none."""

    @classmethod
    def of(cls, card: Card, frozen: Weights, trained: list[Weights], seen: Array) -> "Model":
        """Build a model from `frozen_state` and each member's `Stack.weights`."""
        config, device = card.config, default_device()
        network = Pretrained(architecture=card.architecture, timm_config=card.timm_config)
        start = create_encoder(config, network, "float32", card.preparation)
        start.load_state_dict({**start.trained_state(), **frozen})
        members: list[TrainedMember] = []
        for weights in trained:
            if members and config.finetune == "none":
                encoder = members[0].encoder
            else:
                encoder = Encoders(start, card.positions, config.branches).eval()
            own = encoder.trained_state()
            for name, tensor in own.items():
                tensor.copy_(weights[name])
            plan = HeadSpec(config, card.meaning, [(0,)], encoder.width, encoder.layout)
            heads = Heads(plan, "joint").eval()
            heads.load_state_dict({name: w for name, w in weights.items() if name not in own})
            members.append(TrainedMember(encoder.to(device), heads.to(device)))
        return cls(card, tuple(members), seen)

    @classmethod
    def load(cls, uri: str, trust: bool = False) -> "Model":
        """Load a saved model. `trust` lets it import the user's own encoder or heads."""
        store = open_store(uri)
        card = validate(Card, FORMAT.read(store), f"{store.uri}/{FORMAT.file}")
        require_consent([card.config.model, card.architecture], trust, store.uri)
        content = store.read(WEIGHTS) if store.exists(WEIGHTS) else b""
        if hashlib.sha256(content).hexdigest() != card.weights_sha256:
            raise UserError(f"{store.uri}/{WEIGHTS} is missing or damaged. Copy or train it again.")
        weights = load(content)

        def part(prefix: str) -> Weights:
            return {n.removeprefix(prefix): w for n, w in weights.items() if n.startswith(prefix)}

        trained = [part(f"member.{number}.") for number in range(len(card.scales))]
        model = cls.of(card, part("frozen."), trained, weights["seen"].numpy())
        signatures = weights.get("signatures")
        return model if signatures is None else replace(model, signatures=signatures.numpy())

    @classmethod
    def open(cls, model: "Model | str | Path", trust: bool) -> "Model":
        """A model that may be loaded already."""
        return model if isinstance(model, Model) else cls.load(str(model), trust)

    def save(self, store: Store) -> None:
        """`model.json` is written last, so that a half-saved model never looks whole."""
        parts = {"frozen": frozen_state(self.members[0].encoder)}
        for number, member in enumerate(self.members):
            parts[f"member.{number}"] = member.heads.state_dict() | member.encoder.trained_state()
        weights = {f"{part}.{n}": w for part, own in parts.items() for n, w in own.items()}
        views = {"seen": self.seen, "signatures": self.signatures}
        weights |= {name: torch.from_numpy(own) for name, own in views.items() if own is not None}
        content = serialise(weights)
        card = self.card.model_copy(update={"weights_sha256": hashlib.sha256(content).hexdigest()})
        store.write(WEIGHTS, content)
        store.write(CARD_TEXT, markdown(card).encode())
        store.write(FORMAT.file, card.model_dump_json(indent=2, by_alias=True).encode())

    @property
    def network(self) -> Network:
        """The torch module that gives the model's answers, and that `export` traces."""
        return Network(self.card, self.members)

    def in_training_precision(self) -> "Model":
        """The model as its run or refit computed it. Otherwise it always computes in float32."""
        if self.card.precision == "float32":
            return self
        members = copy.deepcopy(self.members)
        for encoder in (each for member in members for each in member.encoder.each):
            encoder.precision = self.card.precision
        return replace(self, members=members)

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

    @property
    def missing_variables(self) -> Array:
        """[1, T] for a subject whose clinical variables are unknown. No concept depends on them."""
        return np.full((1, len(self.card.meaning.of_variables.columns)), np.nan, np.float32)

    def identical_views(self, dataset: Dataset) -> Array:
        """[V] whether the model was trained on this very view. A blank one does not count."""
        return np.isin(short_hashes(dataset.view_hashes), self.seen) & ~blank_views(dataset)

    def encode(
        self,
        pixels: Array,
        offsets: Array,
        mc_dropout: bool = False,
        variables: Array | None = None,
    ) -> Ensemble:
        """`encode_subjects` for packed views."""
        subjects = (pixels[a:b] for a, b in pairwise(offsets))
        return self.encode_subjects(subjects, mc_dropout, variables)

    @torch.no_grad()
    def encode_subjects(
        self,
        subjects: Iterable[SubjectViews],
        mc_dropout: bool = False,
        variables: Iterable[Array] | None = None,
    ) -> Ensemble:
        """Run everything below the target heads on each subject's views.

        A model with clinical variables needs each subject's `variables` [T] too.
        """
        network, card = self.network, self.card
        feeds = self._frozen(network, iter(subjects))
        if variables is not None and card.meaning.variables:
            rows = iter(variables)
            feeds = (
                feed.with_variables(np.array([next(rows) for _ in feed.counts], np.float32))
                for feed in feeds
            )
        batches = (
            feed.gather(np.arange(len(feed.counts))[None], np.zeros(1, int)) for feed in feeds
        )
        answers = [
            [
                Logits(*(x[0].cpu().numpy() for x in own))
                for own in network.encode(views, mc_dropout)
            ]
            for views in batches
        ]
        return network.ensemble([Logits.joined(own) for own in zip(*answers, strict=True)])

    def _frozen(
        self, network: Network, subjects: Iterator[SubjectViews]
    ) -> Iterator[FeatureLoader]:
        """The output of the encoder's frozen part, for a few subjects at a time."""
        device, card = self.members[0].encoder.each[0].mean.device, self.card
        while pairs := [unpacked(card, views) for views in islice(subjects, _SUBJECTS_AT_ONCE)]:
            batch, names = zip(*pairs, strict=True)
            pixels = np.concatenate(batch)
            parts = (
                pixels[at : at + _VIEWS_AT_ONCE] for at in range(0, len(pixels), _VIEWS_AT_ONCE)
            )
            rows = torch.cat([network.frozen(send(part, device)).cpu() for part in parts])
            feed = FeatureLoader(rows.numpy(), np.cumsum([0, *map(len, batch)]), device)
            yield feed.for_fusion(card.config, None if names[0] is None else np.concatenate(names))


def short_hashes(view_hashes: Array) -> Array:
    """Views' hexadecimal hashes, cut to one integer each."""
    return np.frombuffer(bytearray.fromhex("".join(view_hashes.astype("U16"))), "<i8")
