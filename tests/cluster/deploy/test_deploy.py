"""The deployment files are checked here, and never run. tests/platforms runs the Slurm script."""

import json
import re
import shlex
import subprocess
from itertools import pairwise
from pathlib import Path
from typing import Literal
from unittest.mock import Mock

import pytest
import yaml
from pydantic import BaseModel, NonNegativeInt

ROOT = Path(__file__).parents[3]
DEPLOY = ROOT / "cluster" / "deploy"


@pytest.fixture
def shellcheck(tool):
    def check(script):
        command = [tool("shellcheck"), "--shell=bash", "-"]
        result = subprocess.run(command, input=script, capture_output=True, text=True)
        assert result.returncode == 0, result.stdout

    return check


@pytest.fixture
def image():
    from dockerfile_parse import DockerfileParser

    with (DEPLOY / "Dockerfile").open("rb") as file:
        yield DockerfileParser(fileobj=file)


@pytest.mark.parametrize(
    "path",
    [DEPLOY / "sweep.sbatch", ROOT / ".ci" / "run", *sorted(ROOT.glob("tests/platforms/*.sh"))],
    ids=lambda path: path.name,
)
def test_scripts_pass_shellcheck(path, shellcheck):
    shellcheck(path.read_text())


def test_the_aws_file_fits_the_launchers_schema(shellcheck):
    from ray.autoscaler._private.util import validate_config

    config = yaml.safe_load((DEPLOY / "aws.yaml").read_text())
    validate_config(config)
    shellcheck("\n".join(config["head_start_ray_commands"] + config["worker_start_ray_commands"]))


def test_the_aws_nodes_are_requests_that_ec2_takes():
    from botocore.session import get_session
    from botocore.validate import validate_parameters

    shape = get_session().get_service_model("ec2").operation_model("RunInstances").input_shape
    for kind in yaml.safe_load((DEPLOY / "aws.yaml").read_text())["available_node_types"].values():
        validate_parameters({**kind["node_config"], "MinCount": 1, "MaxCount": 1}, shape)


@pytest.mark.parametrize("node_type", ["head", "gpu"])
def test_the_container_that_rays_launcher_starts(node_type, image, monkeypatch):
    """The launcher's own code builds the commands. They are recorded in place of going over ssh."""
    from ray.autoscaler._private import command_runner, commands
    from ray.autoscaler._private.util import prepare_config
    from ray.autoscaler.v2.instance_manager.config import AutoscalingConfig

    home = f"/home/{re.search(r'useradd .* (.+)', image.content)[1]}"
    answers = {
        "command -v docker": "/usr/bin/docker",
        ".Config.Env": json.dumps([f"{name}={value}" for name, value in image.envs.items()]),
        "printenv HOME": home,
        ".Runtimes": "map[nvidia:{nvidia-container-runtime}]" if node_type == "gpu" else "map[]",
        "/proc/meminfo": "MemAvailable: 30000000 kB",
    }
    sent = []

    def over_ssh(command, **_):
        sent.append(command)
        return next((answer for part, answer in answers.items() if part in command), "").encode()

    ssh = Mock(run=over_ssh, ssh_user="ubuntu", cluster_name="cbm-tune")
    monkeypatch.setattr(command_runner, "SSHCommandRunner", lambda **_: ssh)
    config = prepare_config(yaml.safe_load((DEPLOY / "aws.yaml").read_text()))
    commands._add_auth_token_file_mount(config, keep_cluster_auth_token=False)
    docker = AutoscalingConfig(config, skip_content_hash=True).get_docker_config(node_type)
    command_runner.DockerCommandRunner(docker).run_init(
        as_head=node_type == "head", file_mounts=config["file_mounts"], sync_run_yet=True
    )

    [words] = (shlex.split(command) for command in sent if command.startswith("docker run"))
    mounts = [value.partition(":")[2] for option, value in pairwise(words) if option == "-v"]
    assert mounts == [f"{home}/.ray/auth_token"]
    assert (("--gpus", "all") in pairwise(words)) == (node_type == "gpu")
    assert words[-2:] == [config["docker"]["image"], "bash"]
    assert config["setup_commands"] == config["head_setup_commands"] == []


def test_rays_autoscaler_reads_the_rayjobs_cluster():
    from ray.autoscaler._private.kuberay import autoscaling_config

    job = yaml.safe_load((DEPLOY / "rayjob.yaml").read_text())
    metadata = job["metadata"] | {"namespace": "default"}
    cluster = {"metadata": metadata, "spec": job["spec"]["rayClusterSpec"]}
    config = autoscaling_config._derive_autoscaling_config_from_ray_cr(cluster)
    head, workers = config["available_node_types"].values()
    assert head["resources"]["CPU"] == 0
    assert (workers["resources"]["GPU"], workers["min_workers"], workers["max_workers"]) == (
        1,
        1,
        8,
    )


def test_the_rayjob_has_the_fields_and_types_that_kuberay_takes():
    """The models hold the fields that we use, as KubeRay's CRDs define them. Look up a new one."""

    class Strict(BaseModel, strict=True, extra="forbid"):
        pass

    class Head(Strict):
        rayStartParams: dict[str, str]
        template: dict[Literal["spec"], dict]

    class Workers(Head):
        groupName: str
        replicas: int = 0
        minReplicas: int
        maxReplicas: int

    class Cluster(Strict):
        rayVersion: str = ""
        authOptions: dict[Literal["mode"], Literal["disabled", "token"]]
        enableInTreeAutoscaling: bool = False
        headGroupSpec: Head
        workerGroupSpecs: list[Workers]

    class Job(Strict):
        entrypoint: str = ""
        backoffLimit: NonNegativeInt = 0
        shutdownAfterJobFinishes: bool = False
        rayClusterSpec: Cluster

    job = yaml.safe_load((DEPLOY / "rayjob.yaml").read_text())
    assert (job["apiVersion"], job["kind"]) == ("ray.io/v1", "RayJob")
    assert Job.model_validate(job["spec"]).rayClusterSpec.authOptions == {"mode": "token"}


def test_the_rayjobs_pods_fit_the_kubernetes_schema():
    from kubernetes_validate import validate

    cluster = yaml.safe_load((DEPLOY / "rayjob.yaml").read_text())["spec"]["rayClusterSpec"]
    for group in (cluster["headGroupSpec"], *cluster["workerGroupSpecs"]):
        pod = {"apiVersion": "v1", "kind": "Pod", "metadata": {"name": "a"}, **group["template"]}
        validate(pod, "1.33", strict=True)
    pinned = re.search(r"^ray==(.+)$", (ROOT / "constraints.txt").read_text(), re.MULTILINE)
    assert cluster["rayVersion"] == pinned[1]


def test_the_dockerfile_copies_what_exists_and_runs_sound_commands(shellcheck, image):
    steps = [(step["instruction"], step["value"]) for step in image.structure]
    shellcheck("\n".join(value for kind, value in steps if kind == "RUN"))
    copied = {name for kind, value in steps if kind == "COPY" for name in value.split()[:-1]}
    allowed = (DEPLOY / "Dockerfile.dockerignore").read_text().split()
    assert all((ROOT / name).exists() and f"!{name}" in allowed for name in copied)
    assert {link.name for link in (ROOT / "cbmtune").iterdir() if link.is_symlink()} <= copied
