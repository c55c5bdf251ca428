import os
import shutil
import subprocess
from pathlib import Path

import psutil
import pytest
from click.testing import CliRunner

from cbmtune.cluster.errors import UserError
from cbmtune.cluster.runtime import head
from cbmtune.cluster.storage.uris import open_store
from cbmtune.tuning.cli.cluster import cluster_command


def run(*arguments):
    return CliRunner().invoke(cluster_command, list(map(str, arguments)), catch_exceptions=False)


def test_up_check_and_down(s3_uri, free_port, tmp_path, monkeypatch, survivors, cached_encoder):
    monkeypatch.chdir(tmp_path)
    open_store(s3_uri).write("data/manifest.json", b"{}")
    bystander = subprocess.Popen([shutil.copy(shutil.which("sleep"), tmp_path / "raylet"), "600"])
    try:
        assert f"http://127.0.0.1:{free_port}" in run("up", "--port", free_port).output
        processes = psutil.Process(head.running().pid).children(recursive=True)

        whole = shutil.copy(cached_encoder.weights, tmp_path / "test_resnet.whole.safetensors")
        places = "--data", f"{s3_uri}/data", "--out", f"{s3_uri}/run"
        ready = run("check", *places, "--encoder", whole)
        assert (ready.exit_code, ready.output.splitlines()[-1]) == (0, "Every node is ready.")

        damaged = tmp_path / "test_resnet.cut.safetensors"
        damaged.write_bytes(cached_encoder.weights.read_bytes()[:1000])
        with pytest.raises(UserError, match="the weights do not fit"):
            run("check", "--out", f"{s3_uri}/run", "--encoder", damaged)

        assert run("down").output == "The head is down.\n"
        assert not survivors(processes)
        assert bystander.poll() is None
        assert not Path(os.environ["RAY_TMPDIR"], "ray", "ray_current_cluster").exists()
        assert "No head" in run("down").output
    finally:
        head.down()
        bystander.kill()
        bystander.wait()
