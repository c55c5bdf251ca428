"""Sweeps on one machine whose disk fills, or whose network is watched."""

import subprocess
import sys
from pathlib import Path

import pytest

from cbmtune.cluster.errors import UserError
from cbmtune.cluster.storage.uris import open_store
from cbmtune.tuning.worker import run_task

FILL_CACHE = """
import os, sys, numpy as np
from pathlib import Path
from cbmtune.cluster.errors import StorageError
from cbmtune.datasets.cache import cached_rows
ballast = Path(os.environ["CBM_TUNE_CACHE"], "ballast")
def fill(start, stop, crowd=False):
    if crowd and start == 5:  # The entry has been admitted, and someone else takes its room.
        with ballast.open("wb", buffering=0) as file:
            file.write(bytes(1 << 20))
    return np.arange(start, stop)[:, None].repeat(int(sys.argv[1]), 1)
try:
    cached_rows("k", 20, lambda *rows: fill(*rows, crowd=True), 5)
except StorageError as error:
    print(error)
ballast.unlink()
assert (cached_rows("k", 20, fill, 5) == fill(0, 20)).all()
"""


@pytest.mark.parametrize("width", [50, 2000])
def test_a_cache_that_fills_up_is_named_and_completed_later(
    tmp_path, with_disks, monkeypatch, width
):
    monkeypatch.setenv("CBM_TUNE_CACHE", str(tmp_path))
    command = [*with_disks({tmp_path: "512k"}), sys.executable, "-c", FILL_CACHE, str(width)]
    said = subprocess.check_output(command, text=True, timeout=120)
    assert f"Cannot write the cache in {tmp_path}/rows: No space left on device" in said


def test_data_that_a_node_cannot_read_ends_the_sweep_and_fails_no_fit(local, make_data):
    data = Path(make_data())

    def on_a_node_with_an_empty_mount(task):
        run_task._warm.clear()
        hidden = data.rename(data.with_name("hidden"))
        data.mkdir()
        outcome = run_task.run_task(task)
        hidden.rename(data)
        return outcome

    local.execute = on_a_node_with_an_empty_mount
    with pytest.raises(UserError, match=str(data)):
        local(data=str(data), sampler="grid")
    assert not open_store(local.out).list("ledger/fits/")


@pytest.mark.long
def test_a_full_disk_under_out_ends_the_sweep_and_the_run_resumes(grid, with_disks, tmp_path):
    (disk := tmp_path / "disk").mkdir()
    copy_afterwards = ["sh", "-c", '"$@"; code=$?; cp -r "$0"/run "$0"/..; exit $code', disk]
    grid.out = str(disk / "run")
    grid.allow()
    driver = grid.start(prefix=[*with_disks({disk: "200k"}), *copy_afterwards])
    assert "No space left on device. Fix that or use another folder." in driver.ends(1)
    grid.out = str(tmp_path / "moved")
    (tmp_path / "run").rename(grid.out)
    grid.note()
    assert grid.steps
    grid.start().ends(0)
    grid.assert_undisturbed(fits_cut_short=6)


def test_a_sweep_with_cached_weights_opens_no_outside_connection(guard, cached_encoder, make_data):
    words = [f"data={make_data()}", f"space.encoder={cached_encoder.name}", "space.size=32"]
    words += ["sampler=grid", "folds=2", "space.epochs=1", "resources.slots=1"]
    subprocess.run(
        [Path(sys.executable).with_name("cbm-tune"), "sweep", *words],
        env=guard.environment
        | {
            "HF_HOME": cached_encoder.home,
            "PYTHONPATH": f"{guard.log.parent}:{Path(__file__).parents[3]}",
        },
        cwd=guard.log.parent,
        check=True,
        timeout=600,
    )
    log = guard.log.read_text().splitlines()
    assert any("default_worker.py" in line for line in log)
    assert [line for line in log if line.startswith("outside")] == []
