import csv
from xml.etree import ElementTree

import numpy as np
import pytest
from click.testing import CliRunner
from PIL import Image

import cbmtune
from cbmtune.tuning.cli.main import cli

CLASSES = ("$\\low$", "<b>mid</b>", "_high & co")


def model_of(data, folder):
    (folder / "c.yaml").write_text(f"data: {data}\nsettings: {{encoder: tiny, size: 8, lr: 0.01}}")
    cbmtune.train(folder / "c.yaml", folder / "model", epochs=4)
    return folder / "model"


def table(folder, name):
    with (folder / f"tables/{name}.csv").open() as file:
        return list(csv.DictReader(file))


def test_the_files_hold_the_scores_and_answers(make_data, tmp_path):
    mask = np.zeros((8, 8), bool)
    mask[2:6, 2:6] = True
    for number in range(48):
        Image.fromarray(mask).save(tmp_path / f"mask={number}.png")
    data = make_data(keep=["site"], mask="mask{visit}.png", cut=False)
    model, folder = model_of(data, tmp_path), tmp_path / "out" / "all"
    found = cbmtune.evaluate(model, data, by="site", report=tmp_path / "out")
    [auroc] = (row for row in table(folder, "scores") if row["metric"] == "AUROC")
    stated = [float(auroc[name]) for name in ("score", "score low", "score high")]
    assert stated == pytest.approx([found.scores["auroc"].value, *found.scores["auroc"].interval])
    answers = [(row["label"], row["prediction"]) for row in cbmtune.predict_data(model, data)]
    for row in table(folder, "confusion"):
        assert int(row["called yes"]) == answers.count((row["true class"], "yes"))
    assert [row["subjects"] for row in table(folder, "subgroups-1")] == ["24", "24"]
    [maps] = table(folder, "maps")
    assert (maps["subjects"], float(maps["area"])) == ("24", pytest.approx(0.25, abs=0.01))
    names = ("roc", "precision-recall", "calibration", "confusion-matrix")
    files = {path.name for path in (folder / "figures").iterdir()}
    assert files == {f"{name}.{kind}" for name in names for kind in ("svg", "pdf")}
    assert "these scores are too good" in (folder / "report.html").read_text()


def test_users_words_stay_text_and_a_shift_is_named(make_data, tmp_path):
    data = make_data(classes=CLASSES, each=12, keep=["site"])
    words = [model_of(data, tmp_path), "corruption=fog", "--data", data, "--report", tmp_path]
    CliRunner().invoke(cli, ["evaluate", *map(str, words)], catch_exceptions=False)
    page = (tmp_path / "all/report.html").read_text()
    assert "corruption=fog" in page and "<b>mid" not in page
    for name in ("roc", "confusion-matrix"):
        assert set(CLASSES) <= set(
            ElementTree.parse(tmp_path / f"all/figures/{name}.svg").getroot().itertext()
        )
