import os
import time

import pytest

from cbmtune.cluster.runtime.preemption import TRIGGER_VARIABLE, checkpoint_requested


@pytest.mark.parametrize(
    ("touched_ago", "requested"), [(None, False), (500, True), (2000, False), (-2000, False)]
)
def test_only_a_request_since_the_last_checkpoint_counts(
    touched_ago, requested, tmp_path, monkeypatch
):
    last_checkpoint = time.monotonic() - 1000
    assert not checkpoint_requested(last_checkpoint)
    monkeypatch.setenv(TRIGGER_VARIABLE, str(trigger := tmp_path / "now"))
    if touched_ago:
        trigger.touch()
        os.utime(trigger, (time.time() - touched_ago,) * 2)
    assert checkpoint_requested(last_checkpoint) == requested
