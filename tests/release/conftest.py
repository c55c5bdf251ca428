import json
import tarfile
from pathlib import Path

import pytest

from tests.tuning.conftest import local  # noqa: F401

ARCHIVE = Path(__file__).with_name("0.1.0.tar.xz")


@pytest.fixture
def answers(tmp_path, monkeypatch):
    """Unpacks what the first release stored into the working folder, and gives its answers."""
    with tarfile.open(ARCHIVE) as archive:
        archive.extractall(tmp_path, filter="data")
    for path in tmp_path.rglob("*"):
        if path.suffix in (".json", ".yaml", ".md"):
            path.write_text(path.read_text().replace("@ROOT@", str(tmp_path)))
    monkeypatch.chdir(tmp_path)
    return json.loads(Path("answers.json").read_text())
