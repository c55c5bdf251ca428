import multiprocessing
import os
import signal
import time

import numpy as np
import pytest

from cbmtune.cluster.errors import StorageError, UserError
from cbmtune.datasets.cache import cached_rows

EXPECTED = np.arange(20, dtype=np.float32)[:, None].repeat(3, axis=1)
fork = multiprocessing.get_context("fork")


def fill(start, stop):
    return EXPECTED[start:stop]


def never(start, stop):
    raise AssertionError("filled again")


def megabyte(start, stop):
    return np.ones((stop - start, 1_000_000), np.uint8)


def test_rows_are_filled_once_and_read_only():
    np.testing.assert_array_equal(cached_rows("k", 20, fill, 6), EXPECTED)
    again = cached_rows("k", 20, never, 7)
    np.testing.assert_array_equal(again, EXPECTED)
    assert isinstance(again, np.memmap) and again.dtype == np.float32
    with pytest.raises(ValueError, match="read-only"):
        again[0] = 1


def test_fill_may_use_the_cache():
    outer = cached_rows("outer", 20, lambda a, b: cached_rows("inner", 20, fill, 3)[a:b, 0] + 1, 8)
    np.testing.assert_array_equal(outer, EXPECTED[:, 0] + 1)


def test_processes_share_the_chunks(tmp_path):
    both_working = fork.Barrier(2)

    def work():
        def logged(start, stop):
            if start < 4:
                both_working.wait(30)
            (tmp_path / f"{start}-{os.getpid()}.log").touch()
            return fill(start, stop)

        np.testing.assert_array_equal(cached_rows("k", 20, logged, 2), EXPECTED)

    workers = [fork.Process(target=work) for _ in range(2)]
    for worker in workers:
        worker.start()
    for worker in workers:
        worker.join()
    starts, processes = zip(*(p.stem.split("-") for p in tmp_path.glob("*.log")), strict=True)
    assert [worker.exitcode for worker in workers] == [0, 0]
    assert sorted(map(int, starts)) == list(range(0, 20, 2))
    assert len(set(processes)) == 2


def test_the_chunk_of_a_killed_filler_is_taken_over():
    stuck = fork.Event()

    def hang(start, stop):
        if start == 10:
            stuck.set()
            time.sleep(60)
        return fill(start, stop)

    victim = fork.Process(target=cached_rows, args=("k", 20, hang, 5))
    victim.start()
    assert stuck.wait(30)
    starts = []

    def kill_then_fill(start, stop):
        if not starts:
            os.kill(victim.pid, signal.SIGKILL)
        starts.append(start)
        return fill(start, stop)

    np.testing.assert_array_equal(cached_rows("k", 20, kill_then_fill, 5), EXPECTED)
    victim.join()
    assert starts == [15, 10]


@pytest.mark.parametrize("kept", [0, 10, 4100, -1])
def test_a_truncated_entry_is_filled_again(own_cache, kept):
    cached_rows("k", 20, fill, 6)
    [path] = own_cache.glob("rows/*.rows")
    path.write_bytes(path.read_bytes()[:kept])
    np.testing.assert_array_equal(cached_rows("k", 20, fill, 6), EXPECTED)


def test_the_least_recently_used_idle_entry_goes_first(monkeypatch, own_cache):
    monkeypatch.setenv("CBM_TUNE_CACHE_GB", "0.0035")
    in_use = cached_rows("oldest", 1, megabyte, 1)
    for key in ("used again", "idle", "used again", "new"):
        time.sleep(0.02)
        cached_rows(key, 1, megabyte, 1)
    assert len(list(own_cache.glob("rows/*.rows"))) == 3
    for key in ("oldest", "used again", "new"):
        cached_rows(key, 1, never, 1)
    assert in_use.all()


def test_an_entry_larger_than_the_bound_still_works(monkeypatch):
    monkeypatch.setenv("CBM_TUNE_CACHE_GB", "0.001")
    assert cached_rows("k", 3, megabyte, 1).all()


def test_bad_settings_are_named(monkeypatch, tmp_path):
    monkeypatch.setenv("CBM_TUNE_CACHE_GB", "lots")
    with pytest.raises(UserError, match="CBM_TUNE_CACHE_GB is 'lots'"):
        cached_rows("k", 20, fill, 6)
    (tmp_path / "file").touch()
    monkeypatch.setenv("CBM_TUNE_CACHE", str(tmp_path / "file"))
    with pytest.raises(StorageError, match="Set CBM_TUNE_CACHE"):
        cached_rows("k", 20, fill, 6)
