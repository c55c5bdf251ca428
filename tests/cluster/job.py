"""A job that starts as tuning/sweep.py does, and prints where it ran."""

import json
import sys
from pathlib import Path

sys.path[0] = str(Path(__file__).absolute().parents[2])

if __name__ == "__main__":
    import ray

    import cbmtune
    from cbmtune.cluster.runtime.connect import connect
    from cbmtune.cluster.storage.paths import resolve_output

    with connect() as cluster:
        facts = {
            "private": cluster.private,
            "prefix": sys.prefix,
            "out": resolve_output("runs/a"),
            "driver": cbmtune.__file__,
            "worker": ray.get(ray.remote(lambda: __import__("cbmtune").__file__).remote()),
        }
    print("facts:", json.dumps(facts))
