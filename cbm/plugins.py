"""A user's own encoder or model, named by an import path such as `lab.nets:create`."""

import hashlib
import importlib
import importlib.util
import re
import sys
from pathlib import Path
from typing import Any

from cbmtune.cluster.errors import UserError


def is_import_path(name: object) -> bool:
    return bool(re.fullmatch(r"\w+(\.\w+)*:\w+", str(name)))


def require_consent(names: list[str], trust: bool, source: str) -> None:
    """Stored runs and models come from other people too, so their code runs only when asked."""
    if not trust and (path := next(filter(is_import_path, names), None)):
        raise UserError(f"{source} would run the code '{path}'. If you trust it, pass --trust.")


def code_digest(path: str) -> str:
    """Of the module's file, so that fits of edited code are never taken for the old ones."""
    _search_here()
    try:
        found = importlib.util.find_spec(path.partition(":")[0])
    except ModuleNotFoundError:
        found = None
    if found is None or not found.has_location:
        raise _not_found(path)
    return hashlib.sha256(Path(str(found.origin)).read_bytes()).hexdigest()[:20]


def load_plugin(path: str) -> Any:
    _search_here()
    module, _, name = path.partition(":")
    try:
        return getattr(importlib.import_module(module), name)
    except (ModuleNotFoundError, AttributeError) as error:
        raise _not_found(path) from error


def _search_here() -> None:
    if (here := str(Path.cwd())) not in sys.path:
        sys.path.append(here)


def _not_found(path: str) -> UserError:
    return UserError(f"'{path}' cannot be imported. Install it, or run in the folder that has it.")
