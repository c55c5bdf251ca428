"""A later version, with one more setting, spec key and engine, orphans nothing that is stored."""

import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import cbmtune
from cbmtune.cbm.config import ENGINE

ROOT = Path(__file__).parents[2]
EDITS = [
    ("cbm/config.py", r"\nENGINE = \d+", f"\nENGINE = {ENGINE + 1}"),
    (
        "cbm/config.py",
        r"(?=\n    zoom: )",
        '\n    blur: Annotated[float, Scope("concepts", "features")] = 0.0',
    ),
    ("tuning/spec/sweep_spec.py", r"(?=\n    repeats: )", "\n    shuffles: int = 0"),
    ("datasets/shifts/shift.py", r"(?=\n    severity: )", "\n    tilt: float = 0.0"),
]
USES_THEM = """
import cbmtune
from cbmtune.cbm.config import ENGINE, Config
from cbmtune.tuning.spec.sweep_spec import Spec
from cbmtune.tuning.state.ledger import config_id
from cbmtune.tuning.state.run import read_run

def test_the_additions_count_once_they_are_set(answers, local, caplog):
    plain, blurred = Config(), Config(blur=1.0)
    assert config_id(plain) != config_id(blurred)
    assert plain.feature_settings() != blurred.feature_settings()
    assert blurred.encoder_config().blur == 1.0
    for changed in (Spec(shuffles=1), Spec(shift={"tilt": 1.0})):
        assert changed.identity() != Spec().identity()

    spec = answers["runs"]["interrupted"]["spec"]
    assert read_run(cbmtune.sweep(spec, out="new").out).engine == ENGINE
    assert "earlier cbm-tune" not in caplog.text
    assert read_run(cbmtune.sweep(spec).out).engine == 3
    assert "earlier cbm-tune" in caplog.text
"""


def test_a_later_version_opens_and_resumes_what_the_release_stored(tmp_path):
    for folder in ("cbmtune", "cbm", "cluster", "datasets", "tuning", "tests"):
        shutil.copytree(ROOT / folder, tmp_path / folder, symlinks=True)
    shutil.copy(ROOT / "pyproject.toml", tmp_path)
    for name, pattern, addition in EDITS:
        edited, count = re.subn(pattern, addition, (tmp_path / name).read_text())
        assert count == 1, f"{name} has no one place for {pattern}"
        (tmp_path / name).write_text(edited)
    (tmp_path / "tests/release/test_upgrade.py").write_text(USES_THEM)
    done = subprocess.run(
        [sys.executable, "-m", "pytest", "-q", f"--basetemp={tmp_path}/scratch", "tests/release"],
        cwd=tmp_path,
        env=os.environ | {"PYTHONPATH": str(tmp_path)},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stdout + done.stderr


def test_a_run_of_a_later_engine_is_read_but_not_resumed(answers, local):
    then = answers["runs"]["interrupted"]
    stored = Path(then["out"], "run.json")
    stored.write_text(json.dumps(json.loads(stored.read_text()) | {"engine": ENGINE + 1}))
    with pytest.raises(cbmtune.UserError, match="Upgrade to resume"):
        cbmtune.sweep(then["spec"])
    assert cbmtune.best(then["out"]).id == then["best"]["id"]
