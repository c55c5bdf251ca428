"""Two saved models on the same subjects."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np

from cbmtune.cbm.evaluation.metrics import Array, Measured
from cbmtune.cbm.evaluation.scoring import Prediction, Scorer
from cbmtune.cbm.saved.model import Model
from cbmtune.cluster.errors import UserError
from cbmtune.datasets.shifts.shift import Shift
from cbmtune.tuning.api.evaluate import measure
from cbmtune.tuning.api.site_data import (
    NameMaps,
    ScoredData,
    predictions,
    scored_data,
    scored_splits,
)
from cbmtune.tuning.outputs.differences import Compared, Difference
from cbmtune.tuning.outputs.text import counted
from cbmtune.tuning.stats.intervals import Estimate, paired_interval
from cbmtune.tuning.stats.sample_scores import estimates


def compare_models(
    a: Model | str | Path,
    b: Model | str | Path,
    data: str | Path | None,
    split: str | None,
    names: NameMaps | None,
    trust: bool,
) -> Compared:
    titles = [n if isinstance(own, Model) else str(own) for n, own in (("A", a), ("B", b))]
    models = [Model.open(own, trust) for own in (a, b)]
    if data is None:
        raise UserError("Two models are compared on the same subjects. Give those with --data.")
    first, second = (model.card.meaning for model in models)
    if first.classes != second.classes:
        raise UserError(
            f"{titles[0]} has the classes {', '.join(first.classes)}, and {titles[1]} has "
            f"{', '.join(second.classes)}. Import their data with the same --class, in one order."
        )
    dataset = scored_splits(data, split)[0]
    scored = [scored_data(model, dataset, names, bool(split), Shift()) for model in models]
    ids = np.intersect1d(scored[0].dataset.ids, scored[1].dataset.ids)
    if not len(ids):
        raise UserError(f"One model or the other was trained on every subject of {dataset.uri}.")
    groups = np.unique(dataset.groups[np.isin(dataset.ids, ids)], return_inverse=True)[1]
    one, two = (dict(_scores(*pair, ids, groups)) for pair in zip(models, scored, strict=True))
    scores = {}
    for name in (name for name in one if name in two):
        if first.concepts == second.concepts or not name.startswith("concept_"):
            (before, x), (after, y) = one[name], two[name]
            ends = paired_interval(
                before, after, *(np.bincount(groups, m.influence) for m in (x, y))
            )
            scores[name] = Difference(before.value, after.value, ends)
    notes = [f"The subjects are those of the split '{dataset.split}'."]
    notes += [
        note for title, own in zip(titles, scored, strict=True) for note in _notes(title, own)
    ]
    return Compared(titles[0], titles[1], len(ids), scores, notes)


def _scores(
    model: Model, data: ScoredData, ids: Array, groups: Array
) -> Iterator[tuple[str, tuple[Estimate, Measured]]]:
    chosen, whole = np.isin(data.dataset.ids, ids), predictions(model, data.dataset)
    scorer = Scorer(data.dataset, [np.flatnonzero(chosen)])
    measured = measure(
        model.card, scorer, Prediction(whole.classes[chosen], whole.concepts[chosen])
    )
    for name, estimate in estimates(measured, scorer, groups).items():
        yield name, (estimate, measured[name])


def _notes(title: str, data: ScoredData) -> Iterator[str]:
    if data.seen:
        effect = "They are left out for both" if data.seen_left_out else "That flatters its scores"
        yield f"{title} was trained on {counted(data.seen, 'subject')} of these. {effect}."
    if data.same_group:
        yield f"{title} was trained on the groups of {counted(data.same_group, 'other subject')}."
    if data.unlike:
        yield f"{title} would refuse the masks or views of {counted(data.unlike, 'subject')}."
    yield from (f"{title}: {sentence}" for sentence in data.unmatched)
