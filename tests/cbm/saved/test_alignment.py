"""Another site's concepts and values in a model's terms."""

from dataclasses import replace

import numpy as np
import pytest

from cbmtune.cbm.saved.alignment import Names, align_concepts, match_classes
from cbmtune.cluster.errors import UserError
from cbmtune.datasets.schema import Concept, Schema

NAN = np.nan


def concept(name, *values):
    kind = {0: "continuous", 2: "binary"}.get(len(values), "categorical")
    return Concept(name=name, kind=kind, values=values)


@pytest.fixture
def align(digits):
    """From the data's concepts with their typed cells, to the model's columns and the notes."""

    def run(ours, theirs, spread=1.0, **names):
        columns = [
            [own.encode(cell) if cell else [NAN] * len(own.columns) for cell in cells]
            for own, cells in theirs.items()
        ]
        values = np.hstack(columns).astype(np.float32)
        site = replace(
            digits.where(np.arange(len(digits)) < len(values)),
            schema=Schema(classes=("a", "b"), concepts=tuple(theirs)),
            concepts=values,
        )
        model = Schema(classes=("a", "b"), concepts=tuple(ours))
        found, notes = align_concepts(site, model, [spread] * len(model.columns), Names(**names))
        return found.concepts, " ".join(notes)

    return run


SHAPE = concept("Shape", "irregular", "oval", "round")


def test_a_value_that_the_model_lacks_is_missing_until_it_is_mapped(align):
    site = {concept("shape", "Round", "lobed", "ovoid"): ["Round", "lobed", "ovoid", "ovoid", ""]}
    values, notes = align([SHAPE], site)
    np.testing.assert_array_equal(values, [[0, 0, 1], *[[NAN] * 3] * 4])
    assert "'lobed' (1), 'ovoid' (2)" in notes
    values, notes = align([SHAPE], site, values={"Shape": {"ovoid": "oval", "lobed": "irregular"}})
    np.testing.assert_array_equal(values[:4].argmax(1), [2, 0, 1, 1])
    assert not notes


@pytest.mark.parametrize(
    ("ours", "theirs", "expected"),
    [
        (("no", "yes"), ("present", "absent"), [1, 0]),
        (("oval", "round"), ("round", "oval"), [1, 0]),
        (("oval", "round"), ("lobed", "oval", "round"), [NAN, 0, 1]),
        (("no", "yes"), ("0", "1", "2"), [NAN] * 3),
        (("oval", "round"), ("no", "yes"), [NAN] * 2),
    ],
)
def test_two_values_match_by_meaning_and_never_by_position(align, ours, theirs, expected):
    values, notes = align([concept("c", *ours)], {concept("c", *theirs): theirs})
    np.testing.assert_array_equal(values[:, 0], expected)
    assert bool(notes) == np.isnan(expected).any()


def test_concepts_match_by_name_or_by_the_users_map(align):
    ours = [concept(name, "no", "yes") for name in ("Skin_thickening", "Halo", "Margin:angular")]
    names = ("Hof", "skin thickening", "Rand:eckig")
    cells = (["yes"], ["no"], ["yes"])
    site = {concept(name, "no", "yes"): own for name, own in zip(names, cells, strict=True)}
    values, notes = align(ours, site)
    np.testing.assert_array_equal(values, [[0, NAN, NAN]])
    assert "lacks the model's concepts Halo, Margin:angular" in notes
    assert "has no concepts Hof, Rand:eckig" in notes
    maps = {"concepts": {"hof": "Halo", "Rand": "Margin"}, "values": {"Rand": {"eckig": "angular"}}}
    values, notes = align(ours, site, **maps)
    assert (values.tolist(), notes) == ([[0, 1, 1]], "")
    values, _ = align(ours, site, concepts={"Hof": "Skin_thickening"})
    np.testing.assert_array_equal(values, [[1, NAN, NAN]])
    for wrong, message in [
        ({"concepts": {"Hoff": "Halo"}}, "data has no concept 'Hoff'. Did you mean 'Hof'"),
        ({"concepts": {"Hof": "Helo"}}, "model has no concept 'Helo'"),
        ({"concepts": {"Hof": "Halo", "Rand:eckig": "Halo"}}, "both mapped"),
        ({"values": {"skin thickening": {"yes": "maybe"}}}, "model has no 'maybe'"),
        ({"values": {"size": {"a": "b"}}}, "no concept 'size'"),
    ]:
        with pytest.raises(UserError, match=message):
            align(ours, site, **wrong)


def test_a_number_of_another_kind_or_unit_is_missing(align):
    size, cells = concept("size"), [str(n / 10) for n in range(10, 40)]
    assert not np.isnan(align([size], {size: cells}, spread=1.5)[0]).any()
    values, notes = align([size], {size: cells}, spread=9)
    assert np.isnan(values).all() and "unit" in notes
    assert align([size], {size: cells}, spread=9, concepts={"size": "size"})[0][0] == 1
    values, notes = align([size], {concept("size", "1", "2", "3"): ["1"]})
    assert np.isnan(values).all() and "categorical in the data" in notes


def test_classes_match_in_any_order_and_spelling():
    theirs, ours = ("Malignant", "normal", "benign"), ("benign", "malignant")
    assert match_classes(theirs, ours, Names()).tolist() == [1, -1, 0]
    assert match_classes(theirs, ours, Names(classes={"normal": "benign"})).tolist() == [1, 0, 0]
    assert match_classes(("0", "1"), ("no", "yes"), Names()).tolist() == [0, 1]
    assert match_classes(("0", "1"), ours, Names(classes={0: "benign"})).tolist() == [0, -1]
