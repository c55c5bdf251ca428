"""The CPU time that `serve` takes to start, and to answer each kind of request.

    python benchmarks/serving.py MODEL|RUN

A request's time is the median of 20 (for maps, of 5), in the server's threads alone.
"""

import json
import sys
import tempfile
import time
from collections.abc import Sequence
from statistics import median
from urllib.parse import urlencode
from urllib.request import ProxyHandler, Request, build_opener

from cbmtune import serve


def main() -> None:
    with tempfile.TemporaryDirectory() as scratch:
        started = time.process_time()
        with serve(sys.argv[1], port=0, corrections=scratch, wait=False) as server:
            print(f"Start: {time.process_time() - started:.1f} s")
            measure(server.address, server.token)


def measure(address: str, token: str) -> None:
    opener, headers = build_opener(ProxyHandler({})), {"Authorization": f"Bearer {token}"}

    def ask(path: str, changes: object = None) -> bytes:
        body, method = (json.dumps(changes).encode(), "PATCH") if changes else (None, "GET")
        with opener.open(Request(f"{address}/api/{path}", body, headers, method=method)) as reply:
            return bytes(reply.read())

    def report(name: str, paths: Sequence[str], changes: object = None) -> None:
        times = []
        for path in paths:
            before = time.process_time() - time.thread_time()
            ask(path, changes)
            times.append(time.process_time() - time.thread_time() - before)
        print(f"{name}: {1000 * median(times):.0f} ms, at most {1000 * max(times):.0f}")

    concepts, listing = json.loads(ask("about"))["concepts"], json.loads(ask("subjects?limit=20"))
    print(f"{listing['total']:,} subjects, {len(concepts)} concepts")
    concept = next(own for own in concepts if own["kind"] == "binary")
    cases = [f"cases/{subject['key']}" for subject in listing["subjects"]]
    filters = urlencode({"show": "wrong", "concept": concept["name"], "source": "differing"})
    report("Gallery", [f"subjects?offset={48 * page}" for page in range(20)])
    report("Filtered gallery", [f"subjects?{filters}&id={n}" for n in range(20)])
    report("Thumbnail", [f"{case}/thumbnail" for case in cases])
    report("Opening a case", cases)
    report("Correction", cases, {concept["name"]: concept["values"][1]})
    report("Maps", [f"{case}/views/0?{urlencode({'map': concept['name']})}" for case in cases[:5]])


if __name__ == "__main__":
    main()
