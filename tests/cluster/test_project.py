"""The layout: what a wheel holds, and the check that imports point down."""

import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
LAYERS = ("cluster", "datasets", "cbm", "tuning")


@pytest.mark.parametrize(
    ("layer", "line", "allowed"),
    [
        ("datasets", "from cbmtune.cluster import storage", True),
        ("tuning", "import optuna", True),
        ("cbm", "import optunally", True),
        ("datasets", "from cbmtune.cbm.heads import Head", False),
        ("datasets", "from cbmtune import tuning", False),
        ("datasets", "from ..cbm import heads", False),
        ("datasets", "import optuna.samplers", False),
        ("cbm", "def late(): import optuna", False),
        ("cluster", "import cbmtune.datasets.cache", False),
        ("tuning", "from datasets import cache", False),
    ],
)
def test_the_import_check(tmp_path, layer, line, allowed):
    (tmp_path / layer).mkdir()
    (tmp_path / layer / "module.py").write_text(line)
    command = [sys.executable, ROOT / ".ci" / "imports.py"]
    result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert (result.returncode == 0) == allowed
    assert result.stderr.startswith(f"{layer}/module.py:1: ") != allowed


def test_a_wheel_holds_every_layer_under_one_name(tmp_path):
    for folder in ("cbmtune", *LAYERS):
        shutil.copytree(ROOT / folder, tmp_path / folder, symlinks=True)
    for file in ("pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(ROOT / file, tmp_path)
    build = "from setuptools.build_meta import build_wheel; build_wheel('dist')"
    subprocess.run([sys.executable, "-P", "-c", build], cwd=tmp_path, check=True)

    (wheel,) = (tmp_path / "dist").iterdir()
    with zipfile.ZipFile(wheel) as archive:
        names = {name for name in archive.namelist() if ".dist-info/" not in name}
    sources = (path for layer in LAYERS for path in (tmp_path / layer).rglob("*.py"))
    assert {f"cbmtune/{path.relative_to(tmp_path)}" for path in sources} <= names
    assert {"cbmtune/py.typed", "cbmtune/cluster/deploy/aws.yaml"} <= names
    assert all(name.startswith("cbmtune/") for name in names)
