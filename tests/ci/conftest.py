import subprocess
import sys
from pathlib import Path

import pytest


@pytest.fixture
def check(tmp_path):
    """Runs a script of `.ci` on a checkout with these files, and gives its complaints."""

    def run(script, files):
        for name, text in files.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(text)
        command = [sys.executable, Path(__file__).parents[2] / ".ci" / script]
        done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
        assert bool(done.returncode) == bool(done.stderr)
        assert "Traceback" not in done.stderr
        return done.stderr

    return run
