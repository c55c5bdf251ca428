"""Every name of Ray's that this package uses and that Ray does not promise to keep.

Each is here because Ray has no public way to do the job, and each has a test that it exists.
Run those tests before raising Ray's ceiling in pyproject.toml. Importing this module does not
import Ray.
"""

import json
import os
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path
from typing import Any
from unittest.mock import patch

LAUNCHER_CONFIG = "ray_bootstrap_config.yaml"
"""Unless its home folder holds this file, Ray's API server asks the cloud metadata addresses."""
DEFAULT_CLUSTER_FILE = "ray/ray_current_cluster"
"""The file under RAY_TMPDIR in which Ray's commands look for an address when given none."""
DRIVER_VARIABLES = ("PYTHONBREAKPOINT", "RAY_CLIENT_MODE")
"""The environment variables that `ray.init` sets and `ray.shutdown` leaves behind."""
JOB_CONFIG_VARIABLE = "RAY_JOB_CONFIG_JSON_ENV_VAR"
SHARED_GPUS_VARIABLE = "RAY_EXPERIMENTAL_NOSET_CUDA_VISIBLE_DEVICES"
"""Set for a job that reserves nothing, and therefore sees all the GPUs of its node."""

# Nobody can look at a private cluster, so it keeps no logs for drivers, metrics or task history.
UNMONITORED_NODE = {
    "include_dashboard": False,
    "include_log_monitor": False,
    "no_monitor": True,
    "_system_config": {
        "enable_metrics_collection": False,
        "event_stats": False,
        "enable_worker_prestart": False,  # Tune's actors never use prestarted workers.
        "prestart_worker_first_driver": False,
        "task_events_report_interval_ms": 0,
        # Imported before Ray puts the driver's folder, which may hold another copy, on the path.
        "preload_python_modules": ["cbmtune"],
    },
}


def start_node(**options: Any) -> tuple[str, str | None]:
    """Start a head, or with `gcs_address` a node that joins one. Every port is a free one.

    Returns the head's address and its dashboard's URL. Unlike `ray.init` and `ray start`, this
    looks for no outside address, and lets workers have their own `env_vars`.
    """
    from ray._private.node import Node
    from ray._private.parameter import RayParams
    from ray.cluster_utils import Cluster

    ports = dict.fromkeys(("dashboard_agent_listen_port", "min_worker_port", "max_worker_port"), 0)
    options = {"node_ip_address": "127.0.0.1", **ports, **options}
    if options.get("gcs_address"):
        options.update(_system_config=None, node_manager_port=0)  # The head's settings hold.
        node = Node(RayParams(**options))
    else:
        node = Cluster().add_node(**options)
    return node.gcs_address, f"http://{node.webui_url}" if node.webui_url else None


def detected_resources() -> dict[str, Any]:
    """What `ray.init` would find on this machine. `Cluster` assumes one CPU and no GPU."""
    from ray._private.resource_and_label_spec import ResourceAndLabelSpec

    found = ResourceAndLabelSpec().resolve(is_head=True, node_ip_address="127.0.0.1")
    return {name: getattr(found, name) for name in ("num_cpus", "num_gpus", "object_store_memory")}


def without_api_server() -> AbstractContextManager[object]:
    """With no dashboard, Ray's API server only gathers usage statistics and delays the start."""
    return patch("ray._private.node.Node.start_api_server")


@contextmanager
def driver_settings(*, loopback: bool) -> Iterator[None]:
    """Override settings that Ray read from the environment when it was imported."""
    from ray._private import ray_constants

    with patch.multiple(
        ray_constants,
        RAY_ENABLE_UV_RUN_RUNTIME_ENV=False,  # Under `uv run`, workers would hang.
        RAY_DISABLE_FAILURE_SIGNAL_HANDLER=True,  # It would answer SIGTERM with a stack dump.
        ENABLE_RAY_CLUSTER=ray_constants.ENABLE_RAY_CLUSTER and not loopback,
    ):
        yield


def job_runtime_env() -> dict[str, Any]:
    """The runtime environment of the submitted job that this process is, before `ray.init`."""
    return json.loads(os.environ.get(JOB_CONFIG_VARIABLE, "{}")).get("runtime_env") or {}


def is_job_without_gpu() -> bool:
    """Whether this process is a submitted job, and `--entrypoint-num-gpus` has reserved it none."""
    reserves = SHARED_GPUS_VARIABLE not in os.environ and os.environ.get("CUDA_VISIBLE_DEVICES")
    return JOB_CONFIG_VARIABLE in os.environ and not reserves


def is_uploaded(folder: Path) -> bool:
    """Whether `folder` is in Ray's temporary copy of a job's `--working-dir`."""
    return {"runtime_resources", "working_dir_files"} <= set(folder.parts)


def autoscaler_refuses() -> bool:
    """Whether Ray's autoscaler has found a waiting placement group that it cannot provide for."""
    from ray.core.generated import autoscaler_pb2
    from ray.experimental.internal_kv import internal_kv_get_gcs_client

    status = internal_kv_get_gcs_client().get_cluster_status()
    reply = autoscaler_pb2.GetClusterStatusReply.FromString(status)  # type: ignore[attr-defined]
    return bool(reply.autoscaling_state.infeasible_gang_resource_requests)
