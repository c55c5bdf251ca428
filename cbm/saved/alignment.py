"""Another site's classes, concepts and values, in a model's terms. What is unknown is missing."""

import re
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import replace

import numpy as np
from pydantic import ConfigDict, Field

from cbmtune.cbm.evaluation.metrics import Array
from cbmtune.cluster.errors import UserError, nearest
from cbmtune.datasets.dataset import Dataset
from cbmtune.datasets.schema import Concept, Frozen, Schema
from cbmtune.datasets.words import YES, is_yes_or_no, normalise

_OTHER_UNIT = 5.0
"""A number whose standard deviation differs from the model's by this factor has another unit."""
_ENOUGH_NUMBERS = 10


class Names(Frozen):
    """From the data's names to the model's. An empty name says that the model has none for it."""

    model_config = ConfigDict(coerce_numbers_to_str=True)

    classes: dict[str, str] = Field(default_factory=dict)
    concepts: dict[str, str] = Field(default_factory=dict)
    values: dict[str, dict[str, str]] = Field(default_factory=dict)
    """By the concept's name in the data or in the model."""


def match_classes(theirs: Sequence[str], ours: Sequence[str], names: Names) -> Array:
    """The model's class for each of the data's, or -1."""
    return _match_values(theirs, ours, names.classes, "--map-class")


def align_concepts(
    dataset: Dataset, schema: Schema, spreads: Sequence[float], names: Names
) -> tuple[Dataset, list[str]]:
    """The data with the model's concept columns, and a sentence on each thing that did not match.

    `spreads` [K] holds each continuous concept's standard deviation in the training data.
    """
    sources = _match_concepts(dataset.schema, schema, names)
    slices = dict(zip(dataset.schema.concepts, dataset.schema.slices, strict=True))
    concepts, certainties = np.full((2, len(dataset), len(schema.columns)), np.nan, np.float32)
    confirmed, notes = set(map(name_key, names.concepts)), []
    for concept, columns in zip(schema.concepts, schema.slices, strict=True):
        if (other := sources.get(concept)) is None:
            continue
        given = dataset.concepts[:, slices[other]]
        if dataset.certainties is not None:
            certainties[:, columns] = dataset.certainties[:, slices[other]].max(1, keepdims=True)
        if "continuous" not in (concept.kind, other.kind):
            renamed = renamed_values(names, other.name, concept.name)
            concepts[:, columns], unknown = _in_values_of(concept, other, given, renamed)
            notes += unknown
        elif concept.kind != other.kind:
            notes.append(
                f"{other.name} is {other.kind} in the data and {concept.kind} in the model, so it "
                "counts as missing. Import it with --continuous or --bins."
            )
        elif name_key(other.name) not in confirmed and _has_other_unit(
            given, spreads[columns.start]
        ):
            notes.append(
                f"{other.name} has a standard deviation of {np.nanstd(given):.3g}, and had one of "
                f"{spreads[columns.start]:.3g} in training, so it counts as missing. Convert it to "
                f"the model's unit, or confirm it with --map-concept '{other.name}={concept.name}'."
            )
        else:
            concepts[:, columns] = given
    lacking = [concept.name for concept in schema.concepts if concept not in sources]
    spare = [concept.name for concept in slices.keys() - sources.values()]
    if lacking:
        notes.append(f"The data lacks the model's concepts {', '.join(lacking)}.")
    if spare:
        advice = " If one has another name there, use --map-concept DATA=MODEL." * bool(lacking)
        notes.append(f"The model has no concepts {', '.join(sorted(spare))}.{advice}")
    known = None if dataset.certainties is None else certainties
    own = dataset.schema.model_copy(update={"concepts": schema.concepts})
    return replace(dataset, schema=own, concepts=concepts, certainties=known), notes


def _match_concepts(data: Schema, model: Schema, names: Names) -> dict[Concept, Concept]:
    """The data's concept for each of the model's that has one.

    A column that lists several findings gives concepts named `column:finding`. For these, the
    user may also rename the column as a concept, and the finding as its value.
    """
    theirs, ours = data.concepts, model.concepts
    known = [
        {n for c in (*each.concepts, *each.variables) for n in (c.name, c.name.partition(":")[0])}
        for each in (data, model)
    ]
    _require_known(names.concepts, known[0], "--map-concept: the data has no concept")
    _require_known(names.concepts.values(), known[1], "--map-concept: the model has no concept")
    _require_known(names.values, known[0] | known[1], "--map-value: there is no concept")
    renamed = {name_key(old): new for old, new in names.concepts.items()}

    def translated(name: str) -> str:
        column, is_finding, finding = name.partition(":")
        if name_key(name) in renamed or not is_finding:
            return renamed.get(name_key(name), name)
        own = renamed.get(name_key(column), column)
        findings = {normalise(old): new for old, new in renamed_values(names, column, own).items()}
        return f"{own}:{findings.get(normalise(finding), finding)}"

    exact, loose = {c.name: c for c in ours}, {name_key(c.name): c for c in ours}
    sources: dict[Concept, Concept] = {}
    # Later ones win: an exact name over a similar one, and the user's word over both.
    for other in sorted(theirs, key=lambda c: (translated(c.name) != c.name, c.name in exact)):
        name = translated(other.name)
        if concept := exact.get(name) or loose.get(name_key(name)):
            if (rival := sources.get(concept)) and translated(rival.name) != rival.name:
                raise UserError(
                    f"{rival.name} and {other.name} are both mapped to {concept.name}. Keep one."
                )
            sources[concept] = other
    return sources


def renamed_values(names: Names, *concept: str) -> dict[str, str]:
    own = (
        pairs for name, pairs in names.values.items() if name_key(name) in map(name_key, concept)
    )
    return {old: new for pairs in own for old, new in pairs.items()}


def _in_values_of(
    concept: Concept, other: Concept, given: Array, renamed: Mapping[str, str]
) -> tuple[Array, list[str]]:
    """The columns of `other` as those of `concept`, and a note on the values that it lacks."""
    places = _match_values(other.values, concept.values, renamed, f"--map-value {other.name}")
    given = np.hstack([1 - given, given]) if other.kind == "binary" else given
    values = given @ np.equal.outer(places, np.arange(len(concept.values)))
    unknown = given[:, places < 0] > 0
    values[unknown.any(1)] = np.nan
    counts = zip(np.array(other.values)[places < 0], unknown.sum(0), strict=True)
    listed = ", ".join(f"'{value}' ({count:,})" for value, count in counts if count)
    note = (
        f"{other.name} counts as missing where it is {listed}. The model knows "
        f"{', '.join(concept.values)}: use --map-value '{other.name}:DATA=MODEL'."
    )
    return values[:, concept.kind == "binary" :], [note] if listed else []


def _match_values(
    theirs: Sequence[str], ours: Sequence[str], renamed: Mapping[str, str], option: str
) -> Array:
    """The place among `ours` of each of `theirs`, or -1. Any two spellings of yes and no match."""
    _require_known(renamed, theirs, f"{option}: the data has no")
    _require_known(renamed.values(), ours, f"{option}: the model has no")
    places = {name_key(value): place for place, value in enumerate(ours)}
    chosen = {name_key(old): places.get(name_key(new), -1) for old, new in renamed.items()}
    if (
        len(ours) == 2
        and is_yes_or_no(map(normalise, ours))
        and is_yes_or_no(map(normalise, theirs))
    ):
        answers = {normalise(value) in YES: place for place, value in enumerate(ours)}
        places = {
            name_key(value): answers.get(normalise(value) in YES, -1) for value in theirs
        } | places
    return np.array([(places | chosen).get(name_key(value), -1) for value in theirs])


def _has_other_unit(numbers: Array, spread: float) -> bool:
    known = numbers[~np.isnan(numbers)]
    return (
        len(known) >= _ENOUGH_NUMBERS and not 1 / _OTHER_UNIT < known.std() / spread < _OTHER_UNIT
    )


def _require_known(typed: Iterable[str], known: Collection[str], fault: str) -> None:
    keys = set(map(name_key, known))
    if wrong := next((name for name in typed if name and name_key(name) not in keys), None):
        raise UserError(f"{fault} '{wrong}'. {nearest(wrong, sorted(known))}")


def name_key(name: str) -> str:
    """Names match whatever their case, and with a space or an underscore between words."""
    return re.sub("[ _]+", " ", normalise(name))
