import math
from types import SimpleNamespace

import pytest

from cbmtune.tuning.outputs import progress as module


@pytest.mark.parametrize(
    ("deadline", "done", "ending"),
    [
        (math.inf, 12, "about 0:06:40 left"),
        (3600, 12, "about 0:06:40 left"),
        (160, 12, "at most 0:01:00 left"),
        (160, 10, "at most 0:01:00 left"),
        (90, 12, "at most 0:00:00 left"),
        (math.inf, 10, "10/20 things"),
    ],
)
def test_time_left_follows_this_commands_pace_and_its_deadline(
    monkeypatch, capsys, deadline, done, ending
):
    clock = SimpleNamespace(monotonic=lambda: 0)
    monkeypatch.setattr(module, "time", clock)
    with module.progress("things", deadline) as update:
        update(10, 20, "")
        clock.monotonic = lambda: 100
        update(done, 20, "")
    assert capsys.readouterr().err.strip().endswith(ending)
