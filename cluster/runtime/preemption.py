"""Asking a node's fits for a checkpoint at once, because the node is about to be taken away."""

import os
import time
from pathlib import Path

TRIGGER_VARIABLE = "CBM_TUNE_CHECKPOINT_TRIGGER"
"""Names a file on the node's own disk. Touching that file asks for the checkpoints."""


def checkpoint_requested(last_checkpoint: float) -> bool:
    """Whether the file was touched after that time, which is on the monotonic clock."""
    if not (name := os.environ.get(TRIGGER_VARIABLE)) or not (trigger := Path(name)).exists():
        return False
    return 0 <= time.time() - trigger.stat().st_mtime < time.monotonic() - last_checkpoint
