"""Rewrites the tables of docs/spec.md from the fields that define the spec and the settings."""

import ast
import inspect
import re
from collections.abc import Iterator
from itertools import pairwise
from pathlib import Path

from pydantic import BaseModel

from cbmtune.cbm.config import Config, paper_value
from cbmtune.tuning.spec.sweep_spec import Resources, Spec

MANUAL = Path(__file__).parents[1] / "docs/spec.md"


def described(model: type[BaseModel]) -> Iterator[tuple[str, object, str]]:
    """Each field's name, default and docstring."""
    source = ast.parse(inspect.getsource(model)).body[0].body
    for line, after in pairwise(source):
        if isinstance(line, ast.AnnAssign) and line.target.id != "resources":
            field = model.model_fields[line.target.id]
            assert isinstance(after, ast.Expr), f"{line.target.id} needs a docstring"
            yield field.alias or line.target.id, field.default, " ".join(after.value.value.split())


def shown(value: object) -> str:
    if isinstance(value, bool):
        return f"`{str(value).lower()}`"
    return f"`{value}`" if isinstance(value, int | float | str) else ""


def keys() -> Iterator[str]:
    yield "| Key | Default | Meaning |\n|---|---|---|"
    for prefix, model in (("", Spec), ("resources.", Resources)):
        for name, default, meaning in described(model):
            yield f"| `{prefix}{name}` | {shown(default)} | {meaning} |"


def settings() -> Iterator[str]:
    yield "| Setting | Meaning | MVCBM; coop-CBM |\n|---|---|---|"
    for name, _, meaning in described(Config):
        papers = (
            paper_value(name, {"model": m, "training": "joint"}, 2) for m in ("mvcbm", "coop")
        )
        yield f"| `{name}` | {meaning} | {'; '.join(dict.fromkeys(map(shown, papers)))} |"


def refreshed(text: str) -> str:
    def table(found: re.Match[str]) -> str:
        rows = {"keys": keys, "settings": settings}[found[1]]()
        return "\n".join([f"<!-- {found[1]} -->", *rows, "<!-- end -->"])

    return re.sub(r"<!-- (keys|settings) -->.*?<!-- end -->", table, text, flags=re.DOTALL)


if __name__ == "__main__":
    MANUAL.write_text(refreshed(MANUAL.read_text()))
