import numpy as np
import onnxruntime
import pyarrow as pa
import pytest
from pyarrow.parquet import write_table

import cbmtune
from cbmtune.cluster.errors import UserError


def positive(answer):
    return answer.probabilities["yes"]


def test_a_default_search_gives_a_model_that_every_command_takes(embedded, local, tmp_path):
    data, vectors = embedded
    cbmtune.sweep(data=data, out=str(local.out), folds=2, trials=5, space={})
    assert cbmtune.best(local.out, variant="ridge").settings["encoder"] == "embeddings"
    model = cbmtune.train(local.out, tmp_path / "model")
    assert model.card.config.encoder == "embeddings"
    scores = cbmtune.evaluate(tmp_path / "model", data)
    assert (scores.subjects, scores.seen) == (24, 0) and scores.scores["auroc"].value > 0.9
    assert cbmtune.evaluate(model, data, "train").seen == 72

    stored = {row["id"]: row["p_yes"] for row in cbmtune.predict_data(model, data)}
    expected = pytest.approx([stored[f"s{at}"] for at in range(96)], abs=1e-5)
    assert [row["p_yes"] for row in cbmtune.predict_files(model, tmp_path / "e.npy")] == expected
    ids = [f"s{at}" for at in range(96)]
    write_table(pa.table({"id": ids, "e": list(vectors)}), tmp_path / "new.parquet")
    rows = cbmtune.predict_files(model, tmp_path / "new.parquet", id="id")
    assert [row["id"] for row in rows] == ids and [row["p_yes"] for row in rows] == expected
    np.save(tmp_path / "one.npy", vectors[3])
    for given in (vectors[3], vectors[3].tolist(), tmp_path / "one.npy"):
        assert positive(cbmtune.predict(model, given)) == pytest.approx(stored["s3"], abs=1e-5)

    cbmtune.export(model, tmp_path / "onnx")
    graph = onnxruntime.InferenceSession(tmp_path / "onnx/model.onnx")
    feed = {"embeddings": vectors[3:4], "corrections": np.full(1, np.nan, "f4")}
    assert graph.run(None, feed)[0][1] == pytest.approx(stored["s3"], abs=1e-4)


def test_a_model_refuses_what_it_cannot_answer(embedded, embedding_model, make_data, tmp_path):
    model, vectors = embedding_model, embedded[1]
    for given, message in [
        (vectors, "one answer for these 96 embeddings"),
        (vectors[0, :5], "must have 20 numbers"),
        (vectors[0] / np.linalg.norm(vectors[0]), "has a norm of 1, and none in training"),
        (-vectors[0], "from the mean of those in training"),
        (tmp_path / "embedded.csv", r"not a \.npy file"),
    ]:
        with pytest.raises(UserError, match=message):
            cbmtune.predict(model, given)
    with pytest.raises(UserError, match="A map shows places in an image"):
        cbmtune.predict(model, vectors[0], maps=tmp_path / "maps")
    with pytest.raises(UserError, match="the input is images, not embeddings of 20 numbers"):
        cbmtune.evaluate(model, make_data())
    with pytest.raises(UserError, match=r"finetune is all, but .* not at hand to train"):
        cbmtune.train(tmp_path / "embedded.yaml", tmp_path / "other", finetune="all")


@pytest.mark.parametrize(
    ("space", "message"),
    [
        ({"finetune": ["none", "last"]}, "finetune is last, but .* not at hand to train"),
        ({"augment": "flips"}, "augmentation changes pixels"),
        ({"encoder": "tiny"}, "how images are encoded"),
        ({"model": "label-free"}, "this model needs images"),
        ({"by_name": True}, "has no named views"),
    ],
)
def test_a_search_says_why_a_setting_cannot_apply(embedded, local, space, message):
    with pytest.raises(UserError, match=message):
        local(space, data=embedded[0])
