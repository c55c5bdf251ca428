import numpy as np
import onnxruntime
import pytest
import torch
from click.testing import CliRunner

import cbmtune
from cbmtune.cbm.fusion import ByName
from cbmtune.cluster.errors import UserError
from cbmtune.datasets.dataset import open_dataset
from cbmtune.tuning.cli.models import predict_command

BOTH = {"derm": "{id}_derm.png", "photo": "{id}_photo.png"}
STEPS = {"model": "mvcbm", "standardise": True, "concept_layers": "none", "lr": 1e-2, "epochs": 15}


def auroc(model, data):
    return cbmtune.evaluate(model, data).scores["auroc"].value


def test_the_fusion_averages_each_name_and_counts_a_missing_one_as_usual():
    fusion = ByName(1, 2, 1)
    fusion.usual[0, 0, :, 0] = torch.tensor([1.0, 10.0])
    views = torch.tensor([[[2.0, 4.0, 30.0], [20.0, 99.0, 99.0]]])[..., None]
    present = torch.tensor([[[1, 1, 2], [2, 0, 0]]])
    assert fusion(views, present).tolist() == [[[2, 20], [0, 10]]]


@pytest.mark.parametrize(
    "settings",
    [
        {"model": "ridge"},
        STEPS,
        STEPS | {"standardise": False, "projection": 8, "augment": "flips"},
        STEPS | {"finetune": "last"},
    ],
    ids=["ridge", "steps", "projected", "fine-tuned"],
)
def test_names_tell_apart_what_a_mean_cannot(paired, train_paired, settings):
    assert auroc(train_paired(**settings), paired) > 0.9


def test_the_default_search_finds_that_names_matter(paired, local, train_paired):
    assert auroc(train_paired(model="ridge", by_name=False), paired) < 0.8
    cbmtune.sweep(data=paired, out=str(local.out), folds=2, trials=4, references=False)
    assert cbmtune.best(local.out).settings["by_name"]


def test_every_way_of_predicting_reads_the_names(paired, train_paired, tmp_path):
    model = train_paired(model="ridge")
    stored = {row["id"]: row for row in cbmtune.predict_data(model, paired)}
    backwards = dict(reversed(BOTH.items()))
    for source in (tmp_path / "paired", tmp_path / "paired/table.csv"):
        for row in cbmtune.predict_files(model, source, images=backwards):
            assert row["p_yes"] == pytest.approx(stored[row["id"]]["p_yes"], abs=1e-5)
            assert row["missing_views"] == stored[row["id"]]["missing_views"]
    assert [stored[id]["missing_views"] for id in "012"] == ["derm", "photo", ""]

    derm, photo = (tmp_path / f"paired/2_{name}.png" for name in BOTH)
    answer = cbmtune.predict(model, {"Photo": photo, "derm": derm}, maps=tmp_path / "maps")
    assert answer.probabilities["yes"] == pytest.approx(stored["2"]["p_yes"], abs=1e-5)
    assert (tmp_path / "maps/2_photo/overview.png").exists()
    assert cbmtune.predict(model, {"photo": derm, "derm": photo}).label != answer.label
    words = [str(model), f"photo={tmp_path}/paired/0_photo.png", "--json"]
    assert (
        f'"label": "{stored["0"]["prediction"]}"'
        in CliRunner().invoke(predict_command, words).stdout
    )
    for given, message in (([derm, photo], "Name each"), ({"dermo": derm}, "Did you mean 'derm'")):
        with pytest.raises(UserError, match=message):
            cbmtune.predict(model, given)

    assert cbmtune.export(model, tmp_path / "onnx").views == ("derm", "photo")
    graph, data = onnxruntime.InferenceSession(tmp_path / "onnx/model.onnx"), open_dataset(paired)
    for at in range(3):
        own = slice(*data.offsets[at : at + 2])
        feed = {"pixels": np.array(data.pixels(8)[own]), "names": data.view_names[own]}
        answers = graph.run(None, feed | {"corrections": np.full(1, np.nan, "f4")})[0]
        assert answers[1] == pytest.approx(stored[data.ids[at]]["p_yes"], abs=1e-4)


def test_other_data_is_matched_by_name_or_refused(paired, train_paired, tmp_path):
    def imported(images):
        options = {"id": "id", "label": "y", "concepts": ["c"], "like": paired, "overwrite": True}
        table = tmp_path / "paired/table.csv"
        return cbmtune.import_data(table, out=tmp_path / "other", images=images, **options).uri

    def answers(data):
        return {row["id"]: row["p_yes"] for row in cbmtune.predict_data(model, data)}

    model = train_paired(model="ridge")
    backwards = imported(dict(reversed(BOTH.items())))
    assert answers(backwards) == pytest.approx(answers(paired), abs=1e-5)
    with pytest.raises(UserError, match="has unnamed views, and the model reads derm, photo"):
        answers(imported(list(BOTH.values())))


def test_a_loop_of_ones_own_reads_the_names(paired, train_paired, tmp_path):
    model = cbmtune.Model.open(train_paired(model="ridge"), False).in_training_precision()
    parts = cbmtune.torch_parts(tmp_path / "paired.yaml")
    subjects = parts.dataset("test")
    found = parts.module.eval()(subjects.collate(list(subjects))).classes.exp()[:, 1]
    expected = [row["p_yes"] for row in cbmtune.predict_data(model, paired, "test")]
    assert found.tolist() == pytest.approx(expected, abs=1e-4)
