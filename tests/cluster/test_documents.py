from typing import Literal

import pytest
from pydantic import BaseModel, ConfigDict, Field, field_validator

from cbmtune.cluster.documents import dump_yaml, parse_yaml, validate
from cbmtune.cluster.errors import UserError


class Space(BaseModel):
    model_config = ConfigDict(extra="forbid")
    lambda_: float = Field(1, alias="lambda")
    sizes: int | list[int] = 1


class Spec(BaseModel):
    model_config = ConfigDict(extra="forbid")
    data: str
    folds: int = Field(5, ge=2)
    sampler: Literal["tpe", "random"] = "tpe"
    spaces: list[Space] | None = None

    @field_validator("data")
    @classmethod
    def _named(cls, data):
        if not data:
            raise ValueError("it is empty. Name a folder.")
        return data


def test_yaml_is_version_1_2():
    assert parse_yaml("lr: 1e-4\nanswer: no", "a") == {"lr": 0.0001, "answer": "no"}


def test_a_dump_keeps_its_order_and_reads_back():
    shared = [1e-5, "1e-4"]
    document = {"z": shared, "a": {"y": None, "b": shared}, "α": "no"}
    text = dump_yaml(document)
    assert repr(parse_yaml(text, "a")) == repr(document)
    assert "&" not in text


@pytest.mark.parametrize(
    "text",
    ["a: 1\na: 2", "a: 1\nb: [2,, 3]", "a: 1\nb: !!python/name:os.getcwd ''", "a: 1\n\tb: 2"],
)
def test_bad_yaml_names_its_line(text):
    with pytest.raises(UserError, match=r"^spec.yaml, line 2: [^\n]+$"):
        parse_yaml(text, "spec.yaml")


@pytest.mark.parametrize(
    ("document", "message"),
    [
        ({"dta": "a"}, "unknown key 'dta'. Did you mean 'data'?"),
        ({}, "'data' is missing. Add it."),
        ({"data": ""}, "data: it is empty. Name a folder."),
        ({"data": "a", "folds": 1}, "folds is 1. It should be greater than or equal to 2."),
        ({"data": "a", "sampler": "rnadom"}, "sampler is 'rnadom'. Did you mean 'random'?"),
        ({"data": "a", "sampler": "x"}, "sampler is 'x'. Choose from: tpe, random."),
        (
            {"data": "a", "spaces": [{"lamda": 1}]},
            "unknown key 'spaces.0.lamda'. Did you mean 'lambda'?",
        ),
        (
            {"data": "a", "spaces": [{"sizes": None}]},
            "spaces.0.sizes is None. It should be a valid integer.",
        ),
        ([1], "the content is [1]. It should hold `key: value` pairs."),
    ],
)
def test_a_fault_gives_place_value_and_way_out(document, message):
    with pytest.raises(UserError) as raised:
        validate(Spec, document, "spec.yaml")
    assert str(raised.value) == f"spec.yaml: {message}"


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("a: " + "[" * 600 + "]" * 600, "nests deeper than 32 levels"),
        ("".join(f"{' ' * depth}a:\n" for depth in range(40)), "nests deeper than 32 levels"),
        ("a: &itself [*itself]", "holds itself"),
        (
            "a0: &a0 [1]\n"
            + "".join(f"a{n + 1}: &a{n + 1} [{f'*a{n},' * 9}]\n" for n in range(12)),
            "more than 1,000,000 values",
        ),
    ],
    ids=["brackets", "indents", "circle", "aliases"],
)
def test_yaml_without_end_is_refused(text, message):
    with pytest.raises(UserError, match=f"spec.yaml .*{message}"):
        parse_yaml(text, "spec.yaml")
