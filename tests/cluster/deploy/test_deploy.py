"""The deployment files are checked here, and never run."""

import re
import subprocess
from pathlib import Path

import pytest
import yaml

ROOT = Path(__file__).parents[3]
DEPLOY = ROOT / "cluster" / "deploy"


@pytest.fixture
def shellcheck(tool):
    def check(script):
        command = [tool("shellcheck"), "--shell=bash", "-"]
        result = subprocess.run(command, input=script, capture_output=True, text=True)
        assert result.returncode == 0, result.stdout

    return check


@pytest.mark.parametrize("path", [DEPLOY / "sweep.sbatch", ROOT / ".ci" / "run"])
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


def test_the_rayjobs_pods_fit_the_kubernetes_schema():
    from kubernetes_validate import validate

    cluster = yaml.safe_load((DEPLOY / "rayjob.yaml").read_text())["spec"]["rayClusterSpec"]
    for group in (cluster["headGroupSpec"], *cluster["workerGroupSpecs"]):
        pod = {"apiVersion": "v1", "kind": "Pod", "metadata": {"name": "a"}, **group["template"]}
        validate(pod, "1.33", strict=True)
    pinned = re.search(r"^ray==(.+)$", (ROOT / "constraints.txt").read_text(), re.MULTILINE)
    assert cluster["rayVersion"] == pinned[1]


def test_the_dockerfile_copies_what_exists_and_runs_sound_commands(shellcheck):
    from dockerfile_parse import DockerfileParser

    with (DEPLOY / "Dockerfile").open("rb") as file:
        steps = [(s["instruction"], s["value"]) for s in DockerfileParser(fileobj=file).structure]
    shellcheck("\n".join(value for kind, value in steps if kind == "RUN"))
    copied = {name for kind, value in steps if kind == "COPY" for name in value.split()[:-1]}
    allowed = (DEPLOY / "Dockerfile.dockerignore").read_text().split()
    assert all((ROOT / name).exists() and f"!{name}" in allowed for name in copied)
    assert {link.name for link in (ROOT / "cbmtune").iterdir() if link.is_symlink()} <= copied
