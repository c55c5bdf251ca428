import pytest


@pytest.mark.parametrize(
    ("folder", "line", "allowed"),
    [
        ("datasets", "from cbmtune.cluster import storage", True),
        ("tuning", "import optuna", True),
        ("cbm", "import optunally", True),
        ("cbm", "from cbmtune import __version__", True),
        ("tuning/api", "from cbmtune.tuning.state import run", True),
        ("tuning/state", "from cbmtune.tuning.api import sweep", False),
        ("tuning/state", "from ..api.sweep import sweep", False),
        ("tuning/unlisted", "", False),
        ("datasets", "from cbmtune.cbm.heads import Head", False),
        ("datasets", "from cbmtune import tuning", False),
        ("datasets", "from ..cbm import heads", False),
        ("datasets", "import optuna.samplers", False),
        ("cbm", "def late(): import optuna", False),
        ("cluster", "import cbmtune.datasets.cache", False),
        ("tuning", "from datasets import cache", False),
    ],
)
def test_imports_point_down(check, folder, line, allowed):
    said = check("imports.py", {"tuning/api/sweep.py": "", f"{folder}/module.py": line})
    assert not said if allowed else said.startswith(f"{folder}/module.py:1: ")


@pytest.mark.parametrize(
    "lines",
    [
        {"cbm/a.py": "from . import b", "cbm/b.py": "def late(): from cbmtune.cbm.a import x"},
        {"cbm/saved/a.py": "from .b import x", "cbm/saved/b.py": "from .a import y"},
        {"cbm/saved/__init__.py": "from .a import x", "cbm/saved/a.py": "from . import y"},
        # No module is on a circle here, but the package is.
        {"cbm/saved/a.py": "from .. import b", "cbm/b.py": "from .saved import c"},
    ],
)
def test_a_circle_is_shown_with_its_imports(check, lines):
    said = check("imports.py", {"cbm/saved/c.py": ""} | lines)
    assert "circle" in said
    assert all(f"{name}:1: imports" in said for name in lines)
    assert not check("imports.py", {next(iter(lines)): ""})
