"""A GPU that Ray counts and torch cannot use."""

import pytest
import torch

from cbmtune.cbm import devices
from cbmtune.cbm.gpu_probe import Gpu, find_gpus
from cbmtune.cluster.errors import UserError
from cbmtune.cluster.runtime.connect import Cluster
from cbmtune.tuning.execution.connection import Hardware, usable_gpus
from cbmtune.tuning.spec.sweep_spec import Spec

GOOD, OLD = Gpu(name="A100", bfloat16=True), Gpu(name="K80", problem="no kernel image")


def test_a_sweep_says_so_and_takes_every_core(local, capsys):
    local.cluster, local.gpus = Cluster(cpus=4, gpus=1, nodes=1, private=True), [OLD]
    local({"finetune": "last", "epochs": 1}, sampler="grid", folds=4)
    said = capsys.readouterr().err
    assert "the K80 of this machine, but it cannot train: no kernel image" in said
    assert "on 4 CPUs and no GPU" in said
    assert [(task.resources.cpus, task.resources.gpus) for task in local.tasks] == [(1, 0)] * 4


def test_a_sweep_that_asked_for_it_stops_before_a_run_is_stored(local):
    local.cluster, local.gpus = Cluster(cpus=4, gpus=1, nodes=1, private=True), [OLD]
    with pytest.raises(UserError, match=r"K80.*resources\.gpus=0"):
        local(resources={"gpus": 1})
    assert not (local.out / "run.json").exists()


def test_one_bad_node_of_a_cluster_is_named():
    with pytest.raises(UserError, match="K80 of node b"):
        usable_gpus({"node a": [GOOD], "node b": [OLD]}, Spec())


def test_a_mixed_cluster_gets_the_precision_that_every_gpu_has():
    cluster = Cluster(8, 2, 2, False)
    assert Hardware(cluster, [GOOD]).precision(Spec()) == "bfloat16"
    assert Hardware(cluster, [GOOD, Gpu(name="T4")]).precision(Spec()) == "float32"


def test_a_card_without_kernels_is_named_with_its_way_out(monkeypatch):
    def no_kernel(index):
        raise RuntimeError("CUDA error: no kernel image is available for execution on the device\n")

    card = type("Card", (), {"name": "K80", "total_memory": 2**33, "major": 3, "minor": 7})
    monkeypatch.setattr(torch.backends.cuda, "is_built", lambda: True)
    monkeypatch.setattr(torch.cuda, "init", lambda: None)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda _: card)
    monkeypatch.setattr(devices, "cuda_device", no_kernel)
    [gpu] = find_gpus()
    assert "no kernel image" in gpu.problem
    assert "sm_37" in gpu.problem
