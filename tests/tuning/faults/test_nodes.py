"""Sweeps on clusters whose nodes come, go, or are not fit for the work."""

import re
import subprocess
import sys
import time

import pytest

import cbmtune
from cbmtune.cluster.storage.uris import open_store
from cbmtune.datasets.dataset import open_dataset

DEMAND = """
import ray
ray.init(logging_level="error")
groups = ray.util.placement_group_table().values()
print([group["bundles"][0] for group in groups if group["state"] == "PENDING"])
"""


def demand():
    """What an autoscaler would be asked for."""
    return subprocess.check_output([sys.executable, "-c", DEMAND], text=True, timeout=300).strip()


@pytest.mark.parametrize("outage", [3, pytest.param(30, marks=pytest.mark.long)])
def test_a_sweep_outlasts_changing_nodes_a_rival_and_an_s3_outage(
    grid, empty_cluster, add_node, s3_proxy, tmp_path, outage
):
    """The driver and each node have their own disk under the same path."""
    (disk := tmp_path / "disk").mkdir()
    own = {"CBM_TUNE_CACHE": str(disk / "cache"), "TMPDIR": str(disk)}
    address = empty_cluster(managed=True)
    driver = grid.start(patience={"tuning.execution.node_wait": 0}, cwd=disk, **own)
    driver.until(lambda: "Waiting for the autoscaler" in driver.output)
    assert demand() == "[{'CPU': 1.0}]"
    assert f"in use by another sweep (process {driver.pid} " in grid.start().ends(1)

    kill_first = add_node(address, cpus=2, disks={disk: "64m"}, NODE="first", **own)
    driver.until(lambda: grid.actors("first") == 2)
    add_node(address, disks={disk: "64m"}, NODE="second", **own)
    driver.until(lambda: grid.actors("second") == 1)
    grid.advance(driver, 30)
    assert sum(step.startswith("first") for step in grid.steps) > 8
    kill_first()
    grid.advance(driver, 70)

    s3_proxy.down = True
    grid.allow()
    time.sleep(outage)
    s3_proxy.down = False
    assert len(re.findall(r"Lost the actor of coop-mean .*\. The actor", driver.ends(0))) == 2

    [shard] = [each.part.name for each in open_dataset(grid.data)._shards]
    assert sum(verb == "GET" and path.endswith(shard) for verb, path in s3_proxy.served) == 2
    grid.assert_undisturbed(fits_cut_short=2)


def test_a_late_node_that_cannot_see_out_and_resources_that_no_node_has_end_the_sweep(
    grid, empty_cluster, add_node, tmp_path
):
    (shared := tmp_path / "shared").mkdir()
    grid.out = str(shared / "run")
    address = empty_cluster()
    add_node(address)
    driver = grid.start()
    grid.advance(driver, 25)
    add_node(address, disks={shared: "1m"})
    assert f"Error: out is the folder {grid.out}, which node " in driver.ends(1)
    summary = cbmtune.status(grid.out).summary
    assert (summary.state, summary.counts["fits"], summary.counts["failed"]) == (
        "interrupted",
        1,
        0,
    )

    # The two nodes have enough between them, but a trial runs on one.
    output = grid.start("resources.cpus=2", patience={"tuning.execution.node_wait": 1}).ends(1)
    assert "needs 2 CPUs and no GPU, and the cluster's largest node has 1 CPU and no GPU" in output


@pytest.mark.long
def test_an_autoscaler_that_refuses_the_resources_is_believed(grid, empty_cluster):
    empty_cluster(managed=True, monitor=True)
    output = grid.start("resources.gpus=1", patience={"tuning.execution.node_wait": 10}).ends(1)
    assert "Error: A trial needs 1 CPU and 1 GPU" in output


@pytest.mark.long
def test_trials_made_for_a_lost_node_are_planned_again(grid, empty_cluster, add_node):
    address = empty_cluster(managed=True)
    kill_gpu_node = add_node(address, gpus=1)
    driver = grid.start()
    grid.advance(driver, 10)
    kill_gpu_node()
    add_node(address)
    grid.allow()
    driver.ends(0)
    grid.assert_undisturbed(fits_cut_short=1)


@pytest.mark.long
def test_hours_end_the_wait_for_a_node(grid, empty_cluster, add_node):
    address = empty_cluster(managed=True)
    assert "No node with 1 CPU and no GPU came" in grid.start("hours=1e-4").ends(1)
    kill = add_node(address)
    driver = grid.start("hours=0.015")
    driver.until(lambda: "Starting" in driver.output)
    kill()
    assert "No configuration was complete in 0.015 hours" in driver.ends(1)


@pytest.mark.long
def test_a_full_cache_ends_the_sweep_and_fails_no_fit(grid, empty_cluster, add_node, tmp_path):
    (cache := tmp_path / "cache").mkdir()
    add_node(empty_cluster(), disks={cache: "4k"}, CBM_TUNE_CACHE=str(cache))
    output = grid.start().ends(1)
    assert "Error: On node " in output and f"Cannot write the cache in {cache}" in output
    assert not open_store(grid.out).list("ledger/fits/")


@pytest.mark.long
def test_a_long_s3_outage_ends_with_a_message_and_a_run_that_resumes(grid, s3_proxy):
    driver = grid.start()
    grid.advance(driver, 50)
    s3_proxy.down = True
    grid.allow()
    assert "for 90 s. Run the same command again when it is back." in driver.ends(1)
    s3_proxy.down = False
    grid.start().ends(0)
    grid.assert_undisturbed(fits_cut_short=6)
