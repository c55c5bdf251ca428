"""The private names of Ray that cbm-tune relies on still exist, and still mean the same."""

import inspect
import os
import re
import tomllib
from importlib import metadata
from pathlib import Path

import pytest
import ray
from packaging.requirements import Requirement
from packaging.version import Version

from cbmtune.cluster import ray_internals

ROOT = Path(__file__).parents[2]


def test_no_other_module_uses_a_private_name():
    private = re.compile(r"\bray\.(_|core|experimental|cluster_utils|\w+\._)|create=True")
    users = {
        path.name for path in (ROOT / "cluster").rglob("*.py") if private.search(path.read_text())
    }
    assert users == {"ray_internals.py"}


def test_ray_is_capped_at_the_tested_version():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    [allowed] = (r.specifier for r in map(Requirement, project["dependencies"]) if r.name == "ray")
    tested = Version(metadata.version("ray"))
    assert tested in allowed
    assert f"{tested.major}.{tested.minor + 1}" not in allowed


def test_the_launchers_file_spares_the_metadata_queries(tmp_path, monkeypatch):
    from ray._common.usage import usage_lib
    from ray.dashboard.modules.usage_stats import usage_stats_head

    assert f'"~/{ray_internals.LAUNCHER_CONFIG}"' in inspect.getsource(usage_stats_head)
    queries = []
    monkeypatch.setattr(usage_lib, "get_cloud_from_metadata_requests", lambda: queries.append(1))
    usage_lib.get_cluster_config_to_report(str(file := tmp_path / "config.yaml"))
    file.write_text("{}")
    usage_lib.get_cluster_config_to_report(str(file))
    assert queries == [1]


def test_the_default_clusters_file():
    from ray._common.utils import get_ray_address_file

    expected = Path(os.environ["RAY_TMPDIR"], ray_internals.DEFAULT_CLUSTER_FILE)
    assert get_ray_address_file(None) == str(expected)


@pytest.mark.parametrize("name", ray_internals.DRIVER_VARIABLES)
def test_the_drivers_variables(name):
    from ray._private import client_mode_hook, worker

    assert f'"{name}"' in inspect.getsource(worker) + inspect.getsource(client_mode_hook)


def test_the_jobs_runtime_environment(monkeypatch):
    from ray._private.runtime_env.constants import RAY_JOB_CONFIG_JSON_ENV_VAR

    assert ray_internals.job_runtime_env() == {}
    monkeypatch.setenv(RAY_JOB_CONFIG_JSON_ENV_VAR, '{"runtime_env": {"py_modules": ["a"]}}')
    assert ray_internals.job_runtime_env() == {"py_modules": ["a"]}


def test_whether_a_job_has_reserved_a_gpu(monkeypatch):
    from ray._private.accelerators.nvidia_gpu import NOSET_CUDA_VISIBLE_DEVICES_ENV_VAR

    assert not ray_internals.is_job_without_gpu()
    monkeypatch.setenv(ray_internals.JOB_CONFIG_VARIABLE, "{}")
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0")
    assert not ray_internals.is_job_without_gpu()
    monkeypatch.setenv(NOSET_CUDA_VISIBLE_DEVICES_ENV_VAR, "1")
    assert ray_internals.is_job_without_gpu()


def test_the_folder_of_an_uploaded_job(tmp_path):
    from ray._private.parameter import RayParams
    from ray._private.runtime_env.working_dir import WorkingDirPlugin

    WorkingDirPlugin(str(tmp_path / RayParams().runtime_env_dir_name), None)
    [folder] = tmp_path.glob("*/*")
    assert ray_internals.is_uploaded(folder)
    assert not ray_internals.is_uploaded(folder.parent)


def test_a_nodes_options():
    from ray._private.node import Node
    from ray._private.parameter import RayParams
    from ray.cluster_utils import Cluster

    resources = ray_internals.detected_resources()
    assert resources["num_cpus"] >= 1 and resources["object_store_memory"] > 0
    settings = RayParams(**ray_internals.UNMONITORED_NODE, **resources, env_vars={"A": "b"})
    assert settings.no_monitor and settings.env_vars == {"A": "b"}
    assert "RayParams(**node_args)" in inspect.getsource(Cluster.add_node)
    assert inspect.signature(Node).parameters["head"].default is False
    assert isinstance(Node.gcs_address, property) and isinstance(Node.webui_url, property)


@pytest.mark.parametrize("name", ray_internals.UNMONITORED_NODE["_system_config"])
def test_the_system_settings(name):
    assert name.encode() in (Path(ray.__file__).parent / "core/src/ray/raylet/raylet").read_bytes()


def test_the_api_server_can_be_left_out():
    from ray._private.node import Node

    assert "self.start_api_server(" in inspect.getsource(Node.start_head_processes)
    with ray_internals.without_api_server():
        assert not inspect.isfunction(Node.start_api_server)


def test_the_drivers_settings_are_changed_and_put_back(monkeypatch):
    from ray._private import ray_constants

    monkeypatch.setattr(ray_constants, "ENABLE_RAY_CLUSTER", True)
    with ray_internals.driver_settings(loopback=False):
        assert ray_constants.ENABLE_RAY_CLUSTER
    with ray_internals.driver_settings(loopback=True):
        assert not ray_constants.ENABLE_RAY_CLUSTER
        assert ray.util.get_node_ip_address() == "127.0.0.1"
    assert ray_constants.ENABLE_RAY_CLUSTER


@pytest.mark.parametrize("infeasible", [0, 1])
def test_the_autoscalers_status(infeasible, monkeypatch):
    from unittest.mock import create_autospec

    from ray._raylet import InnerGcsClient
    from ray.core.generated.autoscaler_pb2 import GetClusterStatusReply

    reply, client = GetClusterStatusReply(), create_autospec(InnerGcsClient, instance=True)
    for _ in range(infeasible):
        reply.autoscaling_state.infeasible_gang_resource_requests.add()
    client.get_cluster_status.return_value = reply.SerializeToString()
    monkeypatch.setattr("ray.experimental.internal_kv.internal_kv_get_gcs_client", lambda: client)
    assert ray_internals.autoscaler_refuses() == bool(infeasible)
