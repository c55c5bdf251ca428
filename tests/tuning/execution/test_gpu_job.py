"""`train` as a submitted job, on a real cluster whose one GPU is only declared to Ray."""

import os
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

import cbmtune


@pytest.fixture
def submit(head, tmp_path):
    (file := tmp_path / "c.yaml").write_text(
        "data: builtin:digits\nsettings: {encoder: tiny, size: 8, epochs: 1}"
    )

    def run(*words, options=(), out=tmp_path / "model"):
        train = "cbm-tune", "train", file, "--overwrite", "--out", out, *words
        return head.submit(*options, "--", *train).stdout

    return run


def test_a_job_trains_on_a_gpu_node(head, add_node, submit, tmp_path):
    add_node(head.address, gpus=1)
    said = submit()
    assert "Ray gave it GPU 0 of node" in said and "The model is in" in said, said
    assert cbmtune.Model.load(str(tmp_path / "model")).card.config.epochs == 1


@pytest.mark.long
def test_a_job_stays_where_it_is_unless_a_gpu_can_serve_it(head, add_node, submit, tmp_path):
    def trains_in_place(said):
        return "The model is in" in said and "first GPU" not in said

    (hidden := tmp_path / "hidden").mkdir()
    path = f"{Path(sys.executable).parent}:{os.environ['PATH']}"
    add_node(head.address, gpus=1, disks={hidden: "1m"}, PATH=path)
    assert trains_in_place(said := submit(out=hidden / "model")) and "cannot see" in said, said
    assert trains_in_place(said := submit(options=["--entrypoint-num-gpus", 1])), said
    said = submit("optimiser=sgd", "lr=1e30")
    assert "Error: Training diverged" in said and "Traceback" not in said, said


@pytest.mark.long
def test_a_training_that_loses_its_node_goes_on_from_its_checkpoint(
    head, add_node, submit, tmp_path
):
    kill = add_node(head.address, gpus=1)
    with ThreadPoolExecutor(1) as thread:
        job = thread.submit(submit, "training=sequential", "concept_epochs=2", "epochs=100")
        while not (job.done() or list(tmp_path.glob("model/*concepts.npz"))):
            time.sleep(0.02)
        kill()
        add_node(head.address, gpus=1)
    said = job.result()
    assert "with 2 of 2 concept epochs done" in said and "The model is in" in said, said
