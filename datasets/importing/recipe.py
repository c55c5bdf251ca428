"""Every option of an import, whether it came from the command line, Python or a YAML file."""

from collections.abc import Mapping, Sequence
from itertools import pairwise
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import (
    BeforeValidator,
    Field,
    FiniteFloat,
    field_validator,
    model_validator,
)

from cbmtune.cluster.documents import parse_yaml, validate
from cbmtune.cluster.errors import UserError
from cbmtune.datasets.images.steps import Steps
from cbmtune.datasets.importing.patterns import Pattern
from cbmtune.datasets.schema import Frozen
from cbmtune.datasets.words import normalise

Blank = Literal["missing", "absent"]


def _as_text(value: object) -> object:
    """YAML reads `2` and `true` as other types, but cells compare as text."""
    return str(value) if isinstance(value, int | float) else value


def _as_list(value: object) -> object:
    if isinstance(value, str):
        return [item.strip() for item in value.split(",") if item.strip()]
    return [value] if isinstance(value, int | float) else value


def _path_as_text(value: object) -> object:
    return str(value) if isinstance(value, Path) else value


def _one_or_more(value: object) -> object:
    """A pattern or a path may hold commas, so it is never split."""
    return [value] if isinstance(value, str | Path) else value


Text = Annotated[str, BeforeValidator(_as_text)]
Texts = Annotated[tuple[Text, ...], BeforeValidator(_as_list)]
Patterns = Annotated[
    tuple[Annotated[str, BeforeValidator(_path_as_text)], ...], BeforeValidator(_one_or_more)
]
Paths = Annotated[tuple[Path, ...], BeforeValidator(_one_or_more), Field(min_length=1)]


class Column(Frozen):
    """How to read one column."""

    map: dict[Text, Text | None] = Field(default_factory=dict)
    kind: Literal["categorical", "continuous"] | None = None
    values: Texts = ()
    bins: Annotated[tuple[FiniteFloat, ...], BeforeValidator(_as_list)] = ()
    separators: tuple[Annotated[str, Field(min_length=1)], ...] = ()
    blank: Blank | None = None
    group: Text | None = None

    @model_validator(mode="after")
    def _is_consistent(self) -> Self:
        if any(low >= high for low, high in pairwise(self.bins)):
            raise ValueError(f"the bins {list(self.bins)} must rise from left to right.")
        if sum(map(bool, (self.kind == "continuous", self.bins, self.separators))) > 1:
            raise ValueError("choose one of continuous, bins and separators.")
        return self


class Recipe(Steps):
    """`table` is one file, several, or those of each split. A public data set has a `folder`."""

    table: Path | Paths | dict[Text, Path | Paths] | None = None
    public: Text | None = None
    folder: Path | None = None
    concept_set: Literal[312, 112] = 312
    sheet: Text | None = None
    images: Patterns | dict[Text, Patterns] = ()
    embeddings: Patterns | dict[Text, Patterns] = ()
    embedding_columns: Text | None = None
    mask: str | None = None
    id: Text | None = None
    group: Text | None = None
    not_patient: Texts = ()
    label: Text = ""
    classes: dict[Text, Texts] = Field(default_factory=dict)
    concepts: Texts = ()
    inputs: Texts = ()
    keep: Texts = ()
    columns: dict[Text, Column] = Field(default_factory=dict)
    missing: Texts = ()
    blank: Blank = "missing"
    decimal: Literal["point", "comma"] | None = None
    fold: Text | None = None
    split: Text | None = None
    split_lists: dict[Text, Paths] = Field(default_factory=dict)
    list_column: Text | None = None
    first_row: Literal[0, 1] | None = None
    test: float | None = Field(None, gt=0, lt=1)
    cut: bool = True
    like: Annotated[str, BeforeValidator(str)] | None = None
    skip_unreadable: bool = False

    @field_validator("classes", mode="before")
    @classmethod
    def _name_values(cls, classes: object) -> object:
        """Read `NAME` and `NAME=V1,V2`, as `--class` takes them."""
        if isinstance(classes, Mapping) or not isinstance(classes, Sequence):
            return classes
        typed = classes.split(",") if isinstance(classes, str) else map(str, classes)
        named: dict[str, list[str]] = {}
        for name, has_values, values in (text.partition("=") for text in typed):
            named.setdefault(name.strip(), []).extend(values.split(",") if has_values else [name])
        return named

    @property
    def views(self) -> list[tuple[str, str]]:
        """Each pattern or file of embeddings, after the name of its views, which may be empty."""
        given = self.embeddings or self.images
        named = given if isinstance(given, dict) else {"": given}
        return [(name, text) for name, texts in named.items() for text in texts]

    @property
    def view_names(self) -> tuple[str, ...]:
        return tuple(dict.fromkeys(name for name, _ in self.views if name))

    @property
    def patterns(self) -> list[Pattern]:
        """Those that find each row's files. A file of many rows' embeddings needs none."""
        return [Pattern.parse(text) for _, text in self.views if "{" in text or not self.embeddings]

    @property
    def steps(self) -> Steps:
        steps = {name: getattr(self, name) for name in Steps.model_fields}
        return Steps(**steps | {"cut": self.cut and self.mask is not None})

    @property
    def wanted(self) -> list[str]:
        """The columns that a table must have."""
        named = [self.id, self.group, self.label, self.fold, self.split, *self.concepts, *self.keep]
        named += [*self.inputs, self.list_column]
        for pattern in (*self.patterns, *map(Pattern.parse, filter(None, [self.mask]))):
            named += pattern.columns
        return list(dict.fromkeys(filter(None, named)))

    @property
    def naming_columns(self) -> list[str]:
        """The columns by which another file may refer to subjects."""
        in_patterns = (name for pattern in self.patterns for name in pattern.columns)
        return list(filter(None, [self.id, *in_patterns, self.group]))

    def column(self, name: str) -> Column:
        return next(
            (rule for key, rule in self.columns.items() if normalise(key) == normalise(name)),
            _PLAIN,
        )

    def given(self) -> dict[str, Any]:
        """The options that were set, as plain data in the order of a recipe file."""
        options = self.model_dump(mode="json", exclude_unset=True)
        return dict(sorted(options.items(), key=lambda item: item[0] in Steps.model_fields))

    def with_defaults(self, **defaults: object) -> "Recipe":
        return make_recipe(defaults, self.given(), "import")


_PLAIN = Column()


def make_recipe(base: Mapping[str, Any], overrides: Mapping[str, Any], source: str) -> Recipe:
    """The recipe with these options. Overriding one rule of a column keeps its other rules."""
    return validate(Recipe, _merged(base, overrides), source)


def read_recipe(path: Path, overrides: Mapping[str, Any]) -> Recipe:
    """A recipe file. Its paths are relative to the folder that it is in."""
    try:
        document = parse_yaml(path.read_text("utf-8-sig"), str(path))
    except (OSError, UnicodeError) as error:
        cause = getattr(error, "strerror", "it is not UTF-8 text")
        raise UserError(f"Cannot read the recipe {path}: {cause}.") from None
    if not isinstance(document, dict):
        raise UserError(f"{path} is not a recipe. It should hold `key: value` pairs.")
    return anchored(make_recipe(document, overrides, str(path)), path.parent)


def anchored(recipe: Recipe, folder: Path) -> Recipe:
    """The recipe with absolute paths, so that it can be run again from anywhere."""

    def anchor(paths: Any) -> Any:
        if isinstance(paths, dict):
            return {name: anchor(path) for name, path in paths.items()}
        if isinstance(paths, tuple):
            return tuple(map(anchor, paths))
        if isinstance(paths, str):  # A pattern is relative to its table.
            return paths if "{" in paths else str(anchor(Path(paths)))
        return (folder / paths.expanduser()).absolute()

    located: dict[str, object] = {
        "table": recipe.table,
        "folder": recipe.folder,
        "split_lists": recipe.split_lists,
    }
    located |= {"embeddings": recipe.embeddings}
    absolute = {key: anchor(at) for key, at in located.items() if at}
    if recipe.like and "://" not in recipe.like:
        absolute["like"] = str(anchor(Path(recipe.like)))
    return recipe.model_copy(update=absolute)


def _merged(base: Mapping[str, Any], overrides: Mapping[str, Any]) -> dict[str, Any]:
    merged = {**base, **overrides}
    for key in base.keys() & overrides.keys() - {
        "classes",
        "table",
        "split_lists",
        "images",
        "embeddings",
    }:
        if isinstance(base[key], Mapping) and isinstance(overrides[key], Mapping):
            merged[key] = _merged(base[key], overrides[key])
    return merged
