import os
import signal
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager

import pytest

from cbmtune.cluster.errors import UserError
from cbmtune.cluster.storage import s3_lease
from cbmtune.cluster.storage.lease import lease
from cbmtune.cluster.storage.lease_base import LEASE
from cbmtune.cluster.storage.uris import open_store

DRIVER = """
import sys
from cbmtune.cluster.storage import s3_lease
from cbmtune.cluster.storage.lease import lease
from cbmtune.cluster.storage.uris import open_store
s3_lease.HEARTBEAT_SECONDS, s3_lease.EXPIRY_SECONDS = 0.1, 1
with lease(open_store(sys.argv[1])) as held:
    print("held", flush=True)
    input()
    held.check()
"""


@pytest.fixture(autouse=True)
def quick_heartbeat(monkeypatch):
    monkeypatch.setattr(s3_lease, "HEARTBEAT_SECONDS", 0.1)


@contextmanager
def other_driver(store):
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    with subprocess.Popen([sys.executable, "-c", DRIVER, store.uri], text=True, **pipes) as process:
        try:
            assert process.stdout.readline() == "held\n"
            yield process
        finally:
            process.kill()


def test_a_second_driver_is_refused_until_the_first_dies(store, monkeypatch):
    monkeypatch.setattr(s3_lease, "EXPIRY_SECONDS", 3600)  # A death on this machine is seen.
    with other_driver(store) as other, pytest.raises(UserError, match=f"process {other.pid} on"):
        lease(store).__enter__()
    with lease(store) as held:
        held.check()


def test_a_lease_is_released_and_never_listed(store):
    with pytest.raises(KeyError), lease(store):
        raise KeyError
    with lease(store):
        assert store.list() == []


def test_a_race_has_one_winner(store):
    start = threading.Barrier(8)

    def race(_):
        start.wait()
        try:
            return stack.enter_context(lease(store))
        except UserError as error:
            assert "in use by another sweep" in str(error)

    with ExitStack() as stack, ThreadPoolExecutor(8) as pool:
        (winner,) = filter(None, pool.map(race, range(8)))
        winner.check()


def test_a_removed_lease_is_noticed(store, monkeypatch):
    with lease(store) as held:
        monkeypatch.setattr(s3_lease, "EXPIRY_SECONDS", 0)
        held.check()
        store.delete(LEASE)
        with pytest.raises(UserError, match="removed or taken over"):
            held.check()


def test_a_silent_holder_loses_the_run_and_learns_of_it(s3_uri, monkeypatch):
    monkeypatch.setattr(s3_lease, "EXPIRY_SECONDS", 1)
    store = open_store(s3_uri)
    with other_driver(store) as other:
        other.send_signal(signal.SIGSTOP)
        os.waitpid(other.pid, os.WUNTRACED)
        store.read(LEASE)  # Lets a renewal that was under way land.
        with lease(store) as held:
            other.send_signal(signal.SIGCONT)
            assert "taken over by another sweep" in other.communicate("\n")[1]
            assert store.exists(LEASE)
            held.check()


def test_a_write_whose_answer_was_lost_still_holds(s3_uri, faults, monkeypatch):
    monkeypatch.setattr(s3_lease, "EXPIRY_SECONDS", 3600)
    monkeypatch.setattr(s3_lease, "HEARTBEAT_SECONDS", 3600)
    faults.extend(["lost answer", None] * 5)
    with lease(open_store(s3_uri)) as held:
        held.check()
    assert not faults
