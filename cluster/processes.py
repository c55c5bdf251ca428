"""Telling whether a process whose id was recorded earlier is still alive."""

import psutil


def is_running(pid: int, started: float) -> bool:
    """Whether the process that got this id at that time is still alive."""
    try:
        process = psutil.Process(pid)
        # Start times are derived from the boot time, which moves when the clock is corrected.
        return bool(abs(process.create_time() - started) < 5 and process.status() != "zombie")
    except psutil.NoSuchProcess:
        return False
