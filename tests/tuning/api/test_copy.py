from pathlib import Path

import pytest
from click.testing import CliRunner

import cbmtune
from cbmtune.cluster.errors import UserError
from cbmtune.cluster.storage.uris import open_store
from cbmtune.tuning.api.copy import copy
from cbmtune.tuning.cli.copy import copy_command


def test_a_data_set_a_run_and_a_model_work_after_the_way_through_s3(
    local, make_data, s3_uri, tmp_path
):
    data = make_data()
    before = local(data=data, sampler="grid").summary
    cbmtune.train(local.out, tmp_path / "model")
    for name in ("data", "run", "model"):
        copy(tmp_path / name, f"{s3_uri}/{name}")
        copy(f"{s3_uri}/{name}", tmp_path / "back" / name)
        original, back = open_store(tmp_path / name), open_store(tmp_path / "back" / name)
        assert back.list() == original.list()
        assert all(back.read(file) == original.read(file) for file in back.list())

    local.out = f"{s3_uri}/run"
    after = local(data=f"{s3_uri}/data", sampler="grid").summary
    assert not local.tasks
    assert (after.best_id, after.raw) == (before.best_id, before.raw)
    assert cbmtune.Model.load(f"{s3_uri}/model").card == cbmtune.Model.load(tmp_path / "model").card


def test_files_beside_a_data_set_stay_behind(make_data, s3_uri):
    data = Path(make_data())
    parts = open_store(data).list()
    (data / "names of patients.csv").write_text("name")
    said = CliRunner().invoke(copy_command, [str(data), s3_uri], catch_exceptions=False).output
    assert f"{s3_uri} is complete. Copied {len(parts)} of its {len(parts)} files" in said
    assert open_store(s3_uri).list() == parts


def test_a_damaged_data_set_gives_no_copy_that_opens(make_data, tmp_path):
    data = Path(make_data())
    part = next(data.glob("parts/*.arrow"))
    part.write_bytes(part.read_bytes()[:-1])
    with pytest.raises(UserError, match=f"{part.name} is missing or fails its checksum"):
        copy(data, tmp_path / "copy")
    with pytest.raises(UserError, match="holds no data set, run or model"):
        copy(tmp_path / "copy", tmp_path / "again")
