"""Clinical variables, from a sweep to an exported graph."""

import json
import math

import numpy as np
import pytest
from click.testing import CliRunner

import cbmtune
from cbmtune import UserError
from cbmtune.datasets.dataset import open_dataset
from cbmtune.tuning.cli.models import predict_command
from cbmtune.tuning.outputs.status_text import describe_run


def risk(model, image, **inputs):
    return cbmtune.predict(model, [image], inputs=inputs).probabilities["1"]


def test_one_subject_is_answered_with_given_missing_and_unseen_values(clinical_model, tmp_path):
    model, image = clinical_model, tmp_path / "1.png"
    answer = cbmtune.predict(model, [image], inputs={"Age": 75, "site": " North"})
    p = answer.probabilities["1"]
    assert answer.baseline + sum(answer.contributions.values()) == pytest.approx(
        math.log(p / (1 - p)), abs=1e-4
    )
    assert list(answer.contributions) == ["bright", "age", "site"]
    assert answer.contributions["age"] > 1 and answer.check_first == "bright"

    unknown = cbmtune.predict(model, [image], inputs={"age": None, "site": "west"})
    assert (unknown.contributions["age"], unknown.contributions["site"]) == (0, 0)
    assert "No training subject had site 'west'" in unknown.inputs["site"].note
    for blank in ("", "N/A", "-", math.nan):
        assert risk(model, image, age=blank, site=blank) == unknown.probabilities["1"]
    assert risk(model, image, age=85, site="") == risk(model, image, age=79, site="")

    words = [str(model), str(image), "--input", "age=85", "--input", "site=", "--set", "bright=1"]
    said = CliRunner().invoke(predict_command, words, catch_exceptions=False).output
    assert "79 (input)" in said and "missing (input)" in said and "counts as 79" in said

    for inputs, message in [
        ({"age": 50}, "also reads site"),
        ({"age": 600, "site": None}, "age is 600, and ran from 20 to 79"),
        ({"age": -1, "site": None}, "Check its unit"),
        ({"age": "old", "site": None}, "takes a number"),
        ({"aeg": 50, "site": None}, "Did you mean 'age'"),
    ]:
        with pytest.raises(UserError, match=message):
            risk(model, image, **inputs)


def test_a_table_a_data_set_and_the_graph_agree_with_one_subject(clinical_model, clinic, tmp_path):
    """The other site writes units and decimal commas, and has a category and a slip of its own."""
    model = clinical_model
    ages = ["", "999 y", *(f"{age},5 y" for age in clinic.ages[2:])]
    data = clinic("other", age=ages, site=["west", "SOUTH"] * 45)
    (tmp_path / "4.png").rename(tmp_path / "gone.png")
    from_table = cbmtune.predict_files(model, tmp_path / "other.csv", images="{id}.png")
    from_data = cbmtune.predict_data(model, data)
    assert [at for at, row in enumerate(from_table) if row["problem"]] == [1, 4]
    assert (
        "age is 999" in from_table[1]["problem"] and "counts as 79" in from_data[1]["input_notes"]
    )
    assert "'west'" in from_table[0]["input_notes"] and from_data[3]["input_site"] == "south"

    cbmtune.export(model, tmp_path / "onnx")
    import onnxruntime  # Only after `export` has turned its telemetry off.

    graph = onnxruntime.InferenceSession(tmp_path / "onnx/model.onnx")
    columns = json.loads((tmp_path / "onnx/export.json").read_text())["variable_columns"]
    assert list(columns) == ["age", "site=<i>east</i>", "site=north", "site=south"]
    for at in (0, 3, 5, 20, 89):
        age, site = clinic.ages[at] + 0.5 if at else np.nan, [[np.nan] * 3, [0, 0, 1]][at % 2]
        alone = risk(model, tmp_path / f"{at}.png", age=age, site=["west", "south"][at % 2])
        feed = {"pixels": open_dataset(data).pixels(8)[[at]], "corrections": np.float32([np.nan])}
        exported = graph.run(None, feed | {"variables": np.float32([age, *site])})[0][1]
        found = [from_table[at]["p_1"], from_data[at]["p_1"], exported]
        assert found == pytest.approx([alone] * 3, abs=1e-4)

    (folder := tmp_path / "scans").mkdir()
    (tmp_path / "gone.png").rename(folder / "4.png")
    with pytest.raises(UserError, match="also reads age, site"):
        cbmtune.predict_files(model, folder)
    [row] = cbmtune.predict_files(model, folder, inputs={"age": 30, "site": None})
    assert row["p_1"] == pytest.approx(risk(model, folder / "4.png", age=30, site=""), abs=1e-5)


def test_evaluate_matches_another_sites_variables_or_refuses(clinical_model, clinic, tmp_path):
    def auroc(data, **options):
        return cbmtune.evaluate(clinical_model, data, **options).scores["auroc"].value

    own = auroc(tmp_path / "data")
    renamed = clinic("renamed", ["site", "years"], years=["", *clinic.ages[1:]])
    assert auroc(renamed, names={"concepts": {"years": "age"}}) == own > 0.97
    assert cbmtune.interventions(clinical_model, tmp_path / "data").orders["cus"].scores[-1] > 0.97
    with pytest.raises(UserError, match=r"also reads age, which .* lacks"):
        auroc(renamed)
    with pytest.raises(UserError, match=r"90 subjects .* Check its unit"):
        auroc(clinic("months", age=12 * clinic.ages))
    found = cbmtune.evaluate(clinical_model, clinic("blank", age=[""] * 90, site=["west"] * 90))
    assert found.scores["auroc"].value < own - 0.05
    assert "age is missing for 90" in found.unmatched[0] and "'west'" in found.unmatched[1]


def test_a_sweep_says_what_the_images_add_to_the_variables(local, clinic):
    space = {"model": ["ridge", "pcbm"]}
    found = local(space, data=clinic(), trials=3, references=True)
    summary, worth = found.summary, found.summary.images
    [alone] = (row for row in found.leaderboard if row["model"] == "inputs-only")
    assert not alone["rank"] and worth.without == pytest.approx(float(alone["auroc"]))
    assert worth.difference == pytest.approx(summary.corrected - worth.without)
    assert (
        0.6 < worth.without < 0.9 and 0 < worth.interval[0] < worth.difference < worth.interval[1]
    )
    sentence = f"The images change that by {worth.difference:+.3f}"
    page = (local.out / "report.html").read_text()
    assert sentence in describe_run(found) and sentence in page
    assert "head read age and site" in page and "inputs-only, which shows no" not in page

    by_age = clinic("by-age", label=[0, *(clinic.ages[1:] > 50).astype(int)])
    found = local(space, data=by_age, trials=3, references=True, out=f"{local.out}-by-age")
    assert abs(found.summary.images.difference) < 0.03
    assert "do not show that they help" in describe_run(found)
    with pytest.raises(UserError, match="--inputs"):
        local({"model": "inputs-only"}, data=clinic("none", ()), out=f"{local.out}-none")
