import json
import subprocess
import sys
import time

import pytest

from cbmtune.cluster.errors import UserError
from cbmtune.cluster.storage.uris import open_store
from cbmtune.datasets.dataset import open_dataset
from cbmtune.datasets.in_use import in_use


@pytest.fixture(params=["folder", "s3"])
def out(request, study, tmp_path):
    uri = request.getfixturevalue("s3_uri") if request.param == "s3" else str(tmp_path / "out")
    study.columns(id=[1, 2])
    study.run(out=uri)
    study.image("1.png")
    return uri


def test_a_data_set_in_use_is_not_replaced(study, out):
    before = open_dataset(out)
    with in_use(out), pytest.raises(UserError, match="is being read by a sweep"):
        study.run(out=out, overwrite=True)
    reader = in_use(out)

    def start_meanwhile(done, _):
        if done == 1:
            reader.__enter__()

    with pytest.raises(UserError, match="is being read by a sweep"):
        study.run(out=out, overwrite=True, progress=start_meanwhile)
    assert open_dataset(out).fingerprint == before.fingerprint and len(before.pixels(8)) == 2
    reader.__exit__(None, None, None)
    study.run(out=out, overwrite=True)
    assert open_dataset(out).fingerprint != before.fingerprint


@pytest.mark.parametrize("out", ["folder"], indirect=True)
def test_readers_that_died_do_not_count(study, out):
    code = f"import os, cbmtune.datasets.in_use as r\nwith r.in_use({out!r}): os._exit(0)"
    subprocess.run([sys.executable, "-c", code], check=True)
    store = open_store(out)
    silent = {"host": "elsewhere", "process": 1, "time": time.time() - 400}
    store.write("readers/silent.json", json.dumps(silent).encode())
    assert len(store.list("readers/")) == 2
    study.run(out=out, overwrite=True)
    assert not store.list("readers/")
