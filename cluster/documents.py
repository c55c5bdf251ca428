"""YAML in and out, and checking a document against a model with errors that people can act on."""

import io
import reprlib
from collections.abc import Iterator, Sequence
from typing import Any, TypeVar, get_args

from pydantic import BaseModel, ValidationError
from pydantic_core import ErrorDetails
from ruamel.yaml import YAML
from ruamel.yaml.error import MarkedYAMLError, YAMLError

from cbmtune.cluster.errors import UserError, nearest

Model = TypeVar("Model", bound=BaseModel)

_DEEPEST = 32
_MOST_VALUES = 1_000_000


def parse_yaml(text: str, source: str) -> object:
    """Plain data from YAML 1.2, in which `1e-4` is a number. `source` is named in errors."""
    try:
        document = YAML(typ="safe", pure=True).load(text)
        _check_extent(document)
        return document
    except RecursionError:
        raise UserError(
            f"{source} nests deeper than {_DEEPEST} levels, or holds itself. Flatten it."
        ) from None
    except MarkedYAMLError as error:
        problem = " ".join(str(error.problem).split())
        line = error.problem_mark.line + 1
        raise UserError(f"{source}, line {line}: {problem}. Correct the YAML there.") from error
    except (YAMLError, ValueError) as error:
        raise UserError(f"{source} is not valid YAML: {' '.join(str(error).split())}.") from error


def _check_extent(document: object) -> None:
    """Through aliases, a few lines can stand for endless or billions of values."""
    waiting, count = [(document, 0)], 0
    while waiting:
        value, depth = waiting.pop()
        if depth > _DEEPEST:
            raise RecursionError
        if isinstance(value, dict | list | tuple):
            inner = value.values() if isinstance(value, dict) else value
            waiting += [(each, depth + 1) for each in inner]
            if (count := count + len(inner)) > _MOST_VALUES:
                raise ValueError(f"it holds more than {_MOST_VALUES:,} values")


def dump_yaml(document: object) -> str:
    """Plain data as block-style YAML, with keys in their given order."""
    yaml = YAML(typ="safe", pure=True)
    yaml.default_flow_style = False
    yaml.representer.sort_base_mapping_type_on_output = False
    yaml.representer.ignore_aliases = lambda _: True
    yaml.dump(document, text := io.StringIO())
    return text.getvalue()


def validate(model: type[Model], document: object, source: str) -> Model:
    """The document as a `model`, or a UserError about its first fault."""
    try:
        return model.model_validate(document)
    except ValidationError as error:
        # A misspelt key also leaves the right one missing, and the spelling is the cause.
        fault = min(error.errors(), key=lambda fault: fault["type"] != "extra_forbidden")
        raise UserError(f"{source}: {_describe(fault, model, document)}") from error


def _describe(fault: ErrorDetails, model: type[BaseModel], document: object) -> str:
    kind, steps, value = fault["type"], fault["loc"], fault["input"]
    place = ".".join(_written(steps, document))
    if kind == "extra_forbidden":
        return f"unknown key '{place}'. {nearest(str(steps[-1]), _keys(model, steps[:-1]))}"
    if kind == "missing":
        return (
            f"'{'.'.join([*_written(steps[:-1], document), str(steps[-1])])}' is missing. Add it."
        )
    if kind in ("value_error", "assertion_error"):
        message = str(fault["ctx"]["error"])
        return f"{place}: {message}" if place else message
    if kind in ("literal_error", "enum"):
        choices = fault["ctx"]["expected"].replace(" or ", ", ").replace("'", "").split(", ")
        advice = nearest(str(value), choices)
    elif kind in ("model_type", "dict_type"):
        advice = "It should hold `key: value` pairs."
    else:
        advice = f"{fault['msg'].replace('Input should', 'It should', 1)}."
    return f"{place or 'the content'} is {reprlib.repr(value)}. {advice}"


def _written(steps: Sequence[str | int], document: Any) -> Iterator[str]:
    """The steps that the user wrote: pydantic adds one for each union member that it tries."""
    for step in steps:
        is_key = isinstance(document, dict) and step in document
        if is_key or (isinstance(document, list) and step in range(len(document))):
            document = document[step]
            yield str(step)


def _keys(model: type[BaseModel], steps: Sequence[str | int]) -> list[str]:
    """The keys that are allowed in the mapping at `steps`."""
    fields = _fields(model)
    for step in steps:
        if step in fields:
            fields = _fields(fields[str(step)])
    return list(fields)


def _fields(annotation: object) -> dict[str, object]:
    """The keys of every model within a type, with their own types."""
    if isinstance(annotation, type) and issubclass(annotation, BaseModel):
        fields = annotation.model_fields.items()
        return {field.alias or name: field.annotation for name, field in fields}
    return {key: type_ for part in get_args(annotation) for key, type_ in _fields(part).items()}
