import pytest

import cbmtune
from cbmtune.cluster.errors import UserError
from cbmtune.tuning.api import sweep


def test_a_running_sweep_keeps_its_data(local, make_data, monkeypatch, tmp_path):
    data, watch, refusals = make_data(), sweep.watch, []

    def overwrite_and_watch(*arguments):
        with pytest.raises(UserError, match="is being read by a sweep") as refusal:
            make_data(each=30, overwrite=True)
        refusals.append(refusal)
        watch(*arguments)

    monkeypatch.setattr(sweep, "watch", overwrite_and_watch)
    space = {"model": "cbm", "encoder": "tiny", "epochs": 1}
    cbmtune.sweep(data=data, out=str(tmp_path / "run"), trials=1, folds=2, space=space)
    assert len(refusals) == 1
    make_data(each=30, overwrite=True)
