import json
import os
import re
import subprocess
import sys
import urllib.error
import urllib.request
from pathlib import Path

import psutil
import pytest

from cbmtune.cluster.errors import UserError
from cbmtune.cluster.runtime.head import running, up

ROOT = Path(__file__).parents[3]

# Ray's commands as a user has them, but for the step that would look for an outside address.
FIND_DASHBOARD = """
from ray._private import ray_constants, services
from ray.dashboard.utils import get_address_for_submission_client
ray_constants.ENABLE_RAY_CLUSTER = True
services.node_ip_address_from_perspective = None
print(get_address_for_submission_client(None))
"""


def facts(result):
    assert result.returncode == 0, result.stdout
    return json.loads(re.search("^facts: (.*)$", result.stdout, re.MULTILINE)[1])


def test_a_job_runs_in_the_checkout_with_its_environment(head):
    job = facts(head.submit("--", "python", "tests/cluster/job.py"))
    assert not job["private"]
    assert job["prefix"] == sys.prefix
    assert job["out"] == str(ROOT / "runs" / "a")
    assert job["driver"] == job["worker"] == str(ROOT / "cbmtune" / "__init__.py")


def test_an_uploaded_job_runs_its_own_code_and_keeps_its_results(head):
    job = facts(head.submit("--working-dir", ".", "--", "python", "tests/cluster/job.py"))
    assert job["out"] == str(Path.home().resolve() / "runs" / "a")
    assert job["driver"] == job["worker"]
    assert "working_dir_files" in job["worker"]


@pytest.mark.parametrize("headers", [{}, {"Authorization": "Bearer wrong"}])
def test_a_job_without_the_token_is_refused(head, headers):
    request = urllib.request.Request(
        f"{head.dashboard}/api/jobs/", b'{"entrypoint": "true"}', headers
    )
    with pytest.raises(urllib.error.HTTPError) as refusal:
        urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request)
    assert refusal.value.code in (401, 403)


def test_rays_commands_find_the_head_on_loopback(head):
    found = subprocess.check_output([sys.executable, "-c", FIND_DASHBOARD], text=True, timeout=120)
    assert found.strip() == head.dashboard
    processes = psutil.Process(running().pid).children(recursive=True)
    ids = {process.pid for process in processes}
    bound = {each.laddr.ip for each in psutil.net_connections() if each.pid in ids}
    assert {address.removeprefix("::ffff:") for address in bound} == {"127.0.0.1"}


def test_a_second_head_is_refused(head, monkeypatch, tmp_path):
    with pytest.raises(UserError, match=f"already up, at {head.dashboard}"):
        up()
    monkeypatch.setitem(os.environ, "CBM_TUNE_CACHE", str(tmp_path))
    with pytest.raises(UserError, match=r"already in use\. Choose another with --port"):
        up(int(head.dashboard.rpartition(":")[2]))
