"""The paths that a data set records of its subjects' files."""

import shutil

import numpy as np
import pytest
from PIL import Image

import cbmtune
from cbmtune.datasets.dataset import open_dataset


@pytest.fixture
def imported(tmp_path):
    """Six visits with two views each, in their patient's folder. The last visits are a test set."""
    random, lines = np.random.default_rng(0), ["visit,MRN,label,dark,part"]
    for visit in range(6):
        (folder := tmp_path / f"here/é{visit}X").mkdir(parents=True)
        for view in "ab":
            pixels = random.integers(256, size=(8, 8), dtype=np.uint8)
            Image.fromarray(pixels).save(folder / f"v{visit}{view}.png")
        lines.append(
            f"v{visit},é{visit}X,{visit % 2},{visit % 2},{'test' if visit > 3 else 'train'}"
        )
    (tmp_path / "here/table.csv").write_text("\n".join(lines), "utf-8")

    def run(place="here", images="*/{visit}*.png", **options):
        options |= {"id": "visit", "label": "label", "concepts": ["dark"], "split": "part"}
        out = tmp_path / f"{place}-data"
        cbmtune.import_data(tmp_path / place / "table.csv", out=out, images=images, **options)
        return open_dataset(str(out), "all")

    return run


def test_each_subject_has_the_files_that_were_read_and_no_fingerprint_has(imported, tmp_path):
    (tmp_path / "here/é5X/v5a.png").write_text("no image")
    shutil.copytree(tmp_path / "here", tmp_path / "there")
    here, there = (imported(place, skip_unreadable=True) for place in ("here", "there"))
    assert here.fingerprint == there.fingerprint
    assert here.where(np.isin(here.ids, ["v1", "v5"])).paths() == [
        [f"{tmp_path}/here/é1X/v1a.png", f"{tmp_path}/here/é1X/v1b.png"],
        [f"{tmp_path}/here/é5X/v5b.png"],
    ]


def test_paths_do_not_store_a_patients_number_that_nothing_else_stores(imported):
    assert not any(imported(images="{MRN}/{visit}*.png").paths())
    assert all(imported(images="{MRN}/{visit}*.png", group="MRN", overwrite=True).paths())
