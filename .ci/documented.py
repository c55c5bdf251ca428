"""Runs the commands of the tutorial and the README as they are written, in a scratch folder."""

import os
import re
import subprocess
import sys
import tempfile
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
COMMAND = re.compile(r"^    ((?:cbm-tune|ray|python) (?:.*\\\n)*.*)|^```python\n([^`]*)```", re.M)
"""The `make` commands are CI's own."""


def main() -> None:
    settings = os.environ | {"PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}"}
    with tempfile.TemporaryDirectory() as scratch:
        for folder in ("docs", "tuning"):
            Path(scratch, folder).symlink_to(ROOT / folder)
        done, failed = set(), []
        for page in ("docs/tutorial.md", "README.md"):
            commands = COMMAND.findall((ROOT / page).read_text())
            assert commands, f"{page} has no commands"
            for line, program in (command for command in commands if command not in done):
                print(f"\n$ {line or program}", flush=True)
                words = ["bash", "-c", line] if line else [sys.executable, "-P", "-c", program]
                # One failure does not end the run, so that a cluster that is up comes down.
                if subprocess.run(words, cwd=scratch, env=settings, check=False).returncode:
                    failed.append(f"{page}: {line or program}")
                done.add((line, program))
    sys.exit("\n".join(["These failed:", *failed]) if failed else None)


if __name__ == "__main__":
    main()
