import io

import numpy as np
import pytest

import cbmtune


def test_uploads_are_named_by_their_fields(paired, train_paired, serve, tmp_path):
    model = train_paired(model="ridge")
    client, file = serve(model), tmp_path / "paired/0_photo.png"
    cases = [client.post("cases", (n, "a.png", file.read_bytes()))[1] for n in ("photo", "derm")]
    assert [case["facts"]["views"] for case in cases] == [["photo"], ["derm"]]
    assert cases[0]["key"] != cases[1]["key"]
    expected = cbmtune.predict(model, {"photo": file}).probabilities
    assert cases[0]["answer"]["probabilities"] == pytest.approx(expected)
    assert client.get(f"cases/{cases[0]['key']}/views/0", map="c").startswith(b"\x89PNG")
    status, refusal = client.post("predict", ("image", "a.png", file.read_bytes()))
    assert status == 400 and "Name each" in refusal["error"]


def test_embeddings_are_served_without_pictures(embedded, embedding_model, serve):
    client = serve(embedding_model)
    first = client.subjects()[0]
    np.save(file := io.BytesIO(), embedded[1][int(first["id"][1:])])
    _, sent = client.post("predict", ("image", "a.npy", file.getvalue()))
    case = client.get(f"cases/{first['key']}")
    assert case["views"] == 0
    for answer in (sent, case["answer"]):
        assert answer["probabilities"]["yes"] == pytest.approx(first["probability"], abs=1e-5)
    status, refusal = client.send("GET", f"cases/{first['key']}/views/0?map=c")
    assert status == 400 and "reads only embeddings" in refusal["error"]
