"""Fail if an import points up the layers, or if training code imports Optuna.

import-linter cannot do this job: it skips `datasets`, which has no `__init__.py`.
"""

import ast
import sys
from collections.abc import Iterator
from importlib.util import resolve_name
from pathlib import Path

FORBIDDEN = {
    "cluster": ("cbmtune.datasets", "cbmtune.cbm", "cbmtune.tuning"),
    "datasets": ("cbmtune.cbm", "cbmtune.tuning", "optuna"),
    "cbm": ("cbmtune.tuning", "optuna"),
    "tuning": (),
}


def imports(path: Path) -> Iterator[tuple[int, str]]:
    """The line and full name of everything that a file imports, inside functions too."""
    package = ".".join(("cbmtune", *path.parent.parts))
    for node in ast.walk(ast.parse(path.read_bytes())):
        if isinstance(node, ast.Import):
            yield from ((node.lineno, alias.name) for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            module = resolve_name("." * node.level + (node.module or ""), package)
            yield from ((node.lineno, f"{module}.{alias.name}") for alias in node.names)


def violations() -> Iterator[str]:
    for layer, forbidden in FORBIDDEN.items():
        # A bare `import cluster` works in a checkout, and nowhere else.
        prefixes = tuple(f"{name}." for name in (*forbidden, *FORBIDDEN))
        for path in sorted(Path(layer).rglob("*.py")):
            for line, name in imports(path):
                if f"{name}.".startswith(prefixes):
                    yield f"{path}:{line}: {layer} may not import {name}"


if __name__ == "__main__":
    sys.exit("\n".join(violations()) or None)
