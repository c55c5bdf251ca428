"""Fail if an import points up the layers or closes a circle, or if training code imports Optuna.

import-linter cannot do this job: it skips `datasets`, which has no `__init__.py`.
"""

import ast
import sys
from collections import defaultdict
from collections.abc import Iterator
from graphlib import CycleError, TopologicalSorter
from importlib.util import resolve_name
from itertools import pairwise
from pathlib import Path

ORDER = {
    "": "tuning cbm datasets cluster",
    "tuning": "cli serve api report execution worker search outputs stats state spec",
    "cbm": "export maps saved interventions training encoders variants evaluation",
    "datasets": "public importing inspection shifts spreadsheet format images",
    "cluster": "runtime storage",
}
"""The packages of each folder. One may import only those that stand after it.

Modules beside them, and whatever lies deeper, need only be free of circles.
"""
FOLDERS = ORDER[""].split()
WITHOUT_OPTUNA = ("cbm", "datasets")


def imports(path: Path) -> Iterator[tuple[int, str]]:
    """The line and full name of everything that a file imports, inside functions too."""
    package = ".".join(("cbmtune", *path.parent.parts))
    for node in ast.walk(ast.parse(path.read_bytes())):
        if isinstance(node, ast.Import):
            yield from ((node.lineno, alias.name) for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            module = resolve_name("." * node.level + (node.module or ""), package)
            yield from ((node.lineno, f"{module}.{alias.name}") for alias in node.names)


def siblings(path: Path, name: str) -> tuple[str, str, str] | None:
    """The folder in which a file's path and that of its import part, and each one's entry in it."""
    root, *imported = name.split(".")
    importer = path.with_suffix("").parts
    for depth, (ours, theirs) in enumerate(zip(importer, imported, strict=False)):
        if root == "cbmtune" and ours != theirs:
            entry = Path(*imported[: depth + 1])
            exists = not depth or entry.is_dir() or entry.with_suffix(".py").is_file()
            return "/".join(importer[:depth]), ours, theirs if exists else "__init__"
    return None


def violations() -> Iterator[str]:
    # For each folder, and each entry of it, the siblings that it imports and where it first does.
    graphs: dict[str, dict[str, dict[str, str]]] = defaultdict(lambda: defaultdict(dict))
    for path in sorted(path for folder in FOLDERS for path in Path(folder).rglob("*.py")):
        layer, package, *deeper = path.parts
        if deeper and package not in ORDER[layer].split():
            yield f"{path}:1: give {layer}/{package} its place in ORDER, in .ci/imports.py"
        for line, name in imports(path):
            root = name.partition(".")[0]
            # A bare `import cluster` works in a checkout, and nowhere else.
            if root in FOLDERS or (root == "optuna" and layer in WITHOUT_OPTUNA):
                yield f"{path}:{line}: {layer} may not import {name}"
            elif found := siblings(path, name):
                folder, ours, theirs = found
                order = ORDER.get(folder, "").split()
                if {ours, theirs} <= {*order} and order.index(theirs) < order.index(ours):
                    yield f"{path}:{line}: {Path(folder, ours)} may not import {name}"
                else:
                    graphs[folder][ours].setdefault(theirs, f"{path}:{line}: imports {name}")
    for folder, graph in graphs.items():
        try:
            TopologicalSorter(graph).prepare()
        except CycleError as error:
            circle = error.args[1][::-1]
            yield f"{folder} has a circle of imports: {' > '.join(circle)}"
            yield from (f"  {graph[ours][theirs]}" for ours, theirs in pairwise(circle))


if __name__ == "__main__":
    sys.exit("\n".join(violations()) or None)
