"""`export`: a saved model as an ONNX graph, for programs that have neither cbm-tune nor torch."""

from contextlib import suppress
from pathlib import Path

import numpy as np
from scipy.ndimage import zoom

from cbmtune.cbm.export.description import Agreement, Export, describe
from cbmtune.cbm.export.graph import Case, graph_answers, model_answers, to_onnx
from cbmtune.cbm.saved.card import Card
from cbmtune.cbm.saved.model import Model
from cbmtune.cbm.saved.network import view_slots
from cbmtune.cbm.saved.subject_views import NamedViews, SubjectViews, stored_views
from cbmtune.cluster.errors import UserError
from cbmtune.cluster.storage.paths import resolve_output
from cbmtune.cluster.storage.uris import open_store
from cbmtune.datasets.dataset import open_dataset

GRAPH, DESCRIPTION = "model.onnx", "export.json"
TOLERANCE = 1e-3
_SUBJECTS = 16


def export(
    model: Model | str | Path, out: str | Path, *, overwrite: bool = False, trust: bool = False
) -> Export:
    """Write `model.onnx` and its description, once ONNX Runtime has given `predict`'s answers."""
    model, folder = Model.open(model, trust), open_store(resolve_output(str(out)))
    for name in (GRAPH, DESCRIPTION):
        if folder.exists(name) and not overwrite:
            raise UserError(f"{folder.uri} already has {name}. Add --overwrite to replace it.")
    (inputs, cases), graph = _cases(model.card), to_onnx(model)
    difference = float(np.abs(graph_answers(graph, cases) - model_answers(model, cases)).max())
    if not difference <= TOLERANCE:
        raise UserError(
            f"This model cannot be exported: on {inputs}, its graph's probabilities differ from "
            f"its own by {difference:.2g}. Only {TOLERANCE:g} is allowed."
        )
    description = describe(model.card, Agreement(inputs=inputs, difference=difference))
    folder.write(DESCRIPTION, description.model_dump_json(indent=2).encode())
    folder.write(GRAPH, graph)
    return description


def _cases(card: Card) -> tuple[str, list[Case]]:
    """Subjects to compare answers on, and what they are. Every second has corrections."""
    random, (what, subjects) = np.random.default_rng(0), _subjects(card)
    cases = []
    for number, views in enumerate(subjects):
        known = random.integers(2, size=len(card.meaning.columns)) + card.scales[0].centre
        known[random.random(len(known)) >= number % 2 / 2] = np.nan
        low, high = np.array(card.data.variable_ranges, np.float32).reshape(-1, 2).T
        variables = low + (high - low) * random.choice([0, 0.3, 1, np.nan], len(low))
        views = views if isinstance(views, NamedViews) else views[: view_slots(card)]
        cases.append((views, known.astype("f4"), variables.astype("f4")))
    return f"{len(cases)} {what}", cases


def _subjects(card: Card) -> tuple[str, list[SubjectViews]]:
    with suppress(UserError):
        if not card.data.uri.startswith("s3://"):  # Local work opens no connection.
            training = open_dataset(card.data.uri)
            if training.fingerprint == card.data.fingerprint:
                some = training.where(
                    np.arange(len(training)) % -(-len(training) // _SUBJECTS) == 0
                )
                return "training subjects", list(stored_views(card, some))
    random, config, subjects = np.random.default_rng(0), card.config, list[SubjectViews]()
    for number in range(_SUBJECTS):
        coarse = random.uniform(0, 255, (1 + number % min(3, card.data.most_views), 4, 4, 4))
        views = zoom(coarse, (1, config.size / 4, config.size / 4, 1), order=1).astype(np.uint8)
        views[..., 3] //= 128
        views = views[..., : 3 + config.silhouette]
        if known := card.embeddings:
            noise = random.normal(size=(len(views), len(known.mean))) / len(known.mean) ** 0.5
            views = (known.mean + known.farthest / 2 * noise).astype(np.float32)
        if config.fuses_by_name:
            views = NamedViews(views, random.integers(len(card.meaning.views), size=len(views)))
        subjects.append(views)
    return "made-up subjects", subjects
