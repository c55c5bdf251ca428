"""Feature tasks, time limits and errors, through the worker's own code."""

from dataclasses import replace

import pytest
import torch

import cbmtune
from cbmtune.cbm.encoders.encoder import Encoder
from cbmtune.cluster.runtime.connect import Cluster
from cbmtune.tuning.search import extractions
from cbmtune.tuning.search.tasks import FeatureTask, Outcome, TrialResources
from cbmtune.tuning.worker import gpu_memory
from cbmtune.tuning.worker import run_task as worker
from cbmtune.tuning.worker.fit_loop import FitLoop


def raising(error):
    def raise_it(*_):
        raise error

    return raise_it


@pytest.fixture
def fit_task(local):
    local(sampler="grid")
    return local.tasks[0]


def test_nodes_extract_each_view_once_between_them(local, monkeypatch, tmp_path):
    """Every task runs as if on a new node, with an empty cache."""
    expected = local({"augment": "flips"}, sampler="grid", out=str(tmp_path / "one node"))
    encoded, frozen, parts = [], Encoder.frozen, []

    def on_new_node(task):
        monkeypatch.setenv(
            "CBM_TUNE_CACHE", str(tmp_path / f"node {len(list(tmp_path.iterdir()))}")
        )
        worker._warm.clear()
        parts.extend([task.parts] if isinstance(task, FeatureTask) else [])
        return worker.run_task(task)

    monkeypatch.setattr(
        Encoder, "frozen", lambda e, x, g: encoded.append(len(x)) or frozen(e, x, g)
    )
    monkeypatch.setattr(extractions, "_PIXELS_PER_PART", 1)
    monkeypatch.setenv("CBM_TUNE_CACHE", str(tmp_path / "driver"))
    local.cluster, local.execute, local.assist = Cluster(3, 0, 3, True), on_new_node, on_new_node
    found = local({"augment": "flips"}, sampler="grid")
    assert parts == [3, 3, 3]
    assert sum(encoded) == 5 * local.tasks[0].run.dataset().offsets[-1]
    assert found.summary.raw == pytest.approx(expected.summary.raw, abs=1e-6)
    assert not list((local.out / "features").rglob("*.npz"))


def test_an_extraction_reports_its_progress_and_keeps_the_time_limit(fit_task):
    config = fit_task.requests[0].config.model_copy(update={"zoom": 1.25})
    task, said = FeatureTask(config, 0, 1, run=fit_task.run), []
    assert worker.run_task(replace(task, seconds_left=-1), said.append) == Outcome()
    assert worker.run_task(task, said.append).row_size == 128
    assert said[:2] == ["extracting features 0%"] * 2
    assert len(set(said)) > 2


@pytest.mark.parametrize(
    "error",
    [
        torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2.00 GiB"),
        RuntimeError("CUDA error: out of memory"),
        RuntimeError("CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling `cublasCreate(handle)`"),
        RuntimeError("cuDNN error: CUDNN_STATUS_INTERNAL_ERROR_DEVICE_ALLOCATION_FAILED"),
        RuntimeError("DefaultCPUAllocator: can't allocate memory: you tried to allocate 9 bytes"),
        MemoryError(),
    ],
    ids=lambda error: str(error)[:30],
)
def test_every_kind_of_out_of_memory_error_asks_for_a_retry(fit_task, monkeypatch, error):
    monkeypatch.setattr(FitLoop, "run", raising(error))
    assert worker.run_task(fit_task) == Outcome(out_of_memory=True)
    assert not worker._warm


def test_a_dead_context_ends_the_actor(fit_task, monkeypatch):
    error = RuntimeError("CUDA error: an illegal memory access was encountered")
    monkeypatch.setattr(FitLoop, "run", raising(error))
    assert "illegal memory access" in worker.run_task(fit_task).error
    monkeypatch.setattr(gpu_memory, "require_alive", raising(error))
    with pytest.raises(RuntimeError, match="illegal memory access"):
        worker.run_task(fit_task)


def test_a_gpu_that_cannot_be_shared_is_asked_for_whole(fit_task, monkeypatch):
    busy = RuntimeError("CUDA error: CUDA-capable device(s) is/are busy or unavailable")
    monkeypatch.setattr(worker, "cuda_device", raising(busy))
    shared, whole = (replace(fit_task, resources=TrialResources(0, n)) for n in (0.5, 1))
    assert worker.run_task(shared).out_of_memory
    assert "resources.gpus=0" in worker.run_task(whole).fatal


def test_only_work_that_needs_a_gpu_gets_one(local):
    local.cluster = Cluster(cpus=16, gpus=2, nodes=1, private=True)
    local.execute = lambda task: worker.run_task(replace(task, resources=TrialResources()))
    rows = {
        "small": {"model": "coop", "batch": 16},
        "solver": {"model": "pcbm"},
        "large": {"model": "coop", "fusion": "lstm", "batch": 256},
        "fine-tuned": {"training": "sequential", "finetune": "last", "concept_epochs": 1},
    }
    spec = {"out": str(local.out), "sampler": "grid", "folds": 2, "rows": rows}
    cbmtune.sweep(spec, space={"epochs": 1, "concept_layers": "16"})
    on_gpu = {
        (task.requests[0].config.variant, task.stage): task.resources.gpus > 0
        for task in local.tasks
    }
    assert on_gpu == {
        ("coop-mean", "joint"): False,
        ("pcbm", "joint"): False,
        ("coop-lstm", "joint"): True,
        ("mvcbm-sequential-mean", "concepts"): True,
        ("mvcbm-sequential-mean", "target"): False,
    }
