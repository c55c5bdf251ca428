import os
import shutil
import subprocess
from pathlib import Path

import psutil
from click.testing import CliRunner

from cbmtune.cluster import head
from cbmtune.cluster.storage import open_store
from cbmtune.tuning.cli.cluster import cluster_command


def run(*arguments):
    return CliRunner().invoke(cluster_command, list(map(str, arguments)), catch_exceptions=False)


def test_up_check_and_down(s3_uri, free_port, tmp_path, monkeypatch, survivors):
    monkeypatch.chdir(tmp_path)
    open_store(s3_uri).write("data/manifest.json", b"{}")
    bystander = subprocess.Popen([shutil.copy(shutil.which("sleep"), tmp_path / "raylet"), "600"])
    try:
        assert f"http://127.0.0.1:{free_port}" in run("up", "--port", free_port).output
        processes = psutil.Process(head.running().pid).children(recursive=True)

        ready = run("check", "--data", f"{s3_uri}/data", "--out", f"{s3_uri}/run")
        assert (ready.exit_code, ready.output.splitlines()[-1]) == (0, "Every node is ready.")

        assert run("down").output == "The head is down.\n"
        assert not survivors(processes)
        assert bystander.poll() is None
        assert not Path(os.environ["RAY_TMPDIR"], "ray", "ray_current_cluster").exists()
        assert "No head" in run("down").output
    finally:
        head.down()
        bystander.kill()
        bystander.wait()
