"""A whole sweep on an S3 server. `make stores` runs this on MinIO and Ceph, over HTTPS."""

import pytest

import cbmtune
from cbmtune.cluster.storage.uris import open_store


@pytest.mark.long
def test_a_sweep_keeps_a_second_driver_out_stops_with_one_line_and_resumes(grid, tmp_path):
    grid.advance(driver := grid.start(), 30)
    assert "is in use by another sweep" in grid.start().ends(1)
    before = driver.output
    driver.terminate()
    assert driver.wait(400) != 0  # Ray exits with 1 or 15, by where the signal finds it.
    said = driver.output.removeprefix(before).splitlines()
    assert [line for line in said if " configurations, " not in line] == [
        f"Stopped. The same command resumes {grid.out}"
    ]

    grid.allow()
    grid.start().ends(0)
    grid.assert_undisturbed(fits_cut_short=2)
    cbmtune.copy(grid.out, tmp_path / "pulled")
    assert (tmp_path / "pulled/report.html").read_bytes() == open_store(grid.out).read(
        "report.html"
    )
