"""What a wheel holds."""

import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

ROOT = Path(__file__).parents[2]
LAYERS = ("cluster", "datasets", "cbm", "tuning")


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
    assert {f"cbmtune/{p.relative_to(ROOT)}" for p in ROOT.glob("tuning/serve/page/*")} <= names
    assert all(name.startswith("cbmtune/") for name in names)
