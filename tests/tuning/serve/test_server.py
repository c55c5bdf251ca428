import csv
import http.client
import io
import json
import os
import shutil
import signal
import ssl
import subprocess
import sys
from dataclasses import asdict

import numpy as np
import pytest
import trustme
from PIL import Image

import cbmtune
from cbmtune.cbm.table_formats import csv_text
from cbmtune.tuning.state import artifacts
from cbmtune.tuning.state.leaderboard import read_leaderboard
from cbmtune.tuning.state.run import read_run


def ids(subjects):
    return {subject["id"] for subject in subjects}


def table(client):
    rows = csv.DictReader(io.StringIO(client.get("corrections.csv").decode()))
    return [{name: csv_text(cell) for name, cell in row.items()} for row in rows]


def images(paths):
    return [("image", path.name, path.read_bytes()) for path in paths]


def test_a_run_answers_each_subject_with_the_fold_that_held_it_out(study, sweep, serve, tmp_path):
    run = read_run(sweep(study.data, repeats=2))
    decision = cbmtune.train(run.spec.out, tmp_path / "model", ensemble=True).card.decision
    stored = artifacts.read_predictions(run, read_leaderboard(run).leaders[0])
    client, expected = serve(run.spec.out), {}
    for fold, (held, own) in enumerate(zip(run.read_folds(), stored, strict=True), 1):
        for id, p in zip(run.dataset().ids[held], decision.calibrated(own.classes), strict=True):
            expected.setdefault(id, (fold, pytest.approx(p[1], abs=1e-4)))
    subjects = client.subjects()
    assert len(subjects) == len(expected) == 60
    for subject in subjects[::4]:
        case = client.get(f"cases/{subject['key']}")
        found = case["facts"]["fold"], case["answer"]["probabilities"][study.classes[1]]
        assert found == expected[subject["id"]] == (found[0], subject["probability"])

    def margin(subject):
        return (subject["probability"] - decision.threshold) * (-1) ** (
            subject["label"] == study.classes[0]
        )

    wrong = [subject["label"] != subject["prediction"] for subject in subjects]
    assert wrong == sorted(wrong, reverse=True) and 0 < sum(wrong) < 60
    for label in study.classes:
        margins = list(map(margin, client.subjects(label=label)))
        assert margins == sorted(margins)

    # No fold saw a sealed subject, so all of them answer, as the trained ensemble does.
    sealed = serve(run.spec.out, split="test")
    rows = cbmtune.predict_data(tmp_path / "model", study.data, "test")
    assert {own["id"]: own["probability"] for own in sealed.subjects()} == pytest.approx(
        {row["id"]: row[f"p_{study.classes[1]}"] for row in rows}, abs=1e-5
    )
    key = sealed.subjects()[0]["key"]
    assert sealed.correct(key, {"size": 3})[0] == 200 and len(table(sealed)) == 1
    for path in ("", "/thumbnail", "/views/0"):
        assert client.send("GET", f"cases/{key}{path}")[0] == 404
    assert table(client) == []
    with pytest.raises(cbmtune.UserError, match="by name, as in --split test"):
        serve(run.spec.out, split="all")


def test_filters_agree_with_the_table_and_with_predict(study, model, serve):
    client = serve(model)
    rows = {row["id"]: row for row in cbmtune.predict_data(model, study.data, "development")}
    assert "trained on the images of 60" in client.get("about")["notes"][0]
    script, (_, yes), shape = study.script, study.classes, study.shapes[2]

    def top_shape(row):
        return max(study.shapes, key=lambda value: row[f"c_shape={value}"])

    for query, holds in [
        ({"show": "wrong"}, lambda r: r["label"] != r["prediction"]),
        ({"show": "right", "label": yes}, lambda r: r["label"] == r["prediction"] == yes),
        ({"prediction": yes}, lambda r: r["prediction"] == yes),
        ({"concept": script, "value": "no"}, lambda r: r[f"c_{script}"] <= 0.5),
        (
            {"concept": "shape", "value": shape, "source": "recorded"},
            lambda r: r["true_shape"] == shape,
        ),
        ({"concept": "shape", "source": "differing"}, lambda r: r["true_shape"] != top_shape(r)),
        (
            {"concept": "size", "source": "recorded", "high": 9.1},
            lambda r: (r["true_size"] or 99) <= 9.1,
        ),
        ({"column": "site", "cell": ""}, lambda r: r["site"] == ""),
        ({"id": "<U>1"}, lambda r: "<u>1" in r["id"]),
    ]:
        assert set() < ids(client.subjects(**query)) == ids(filter(holds, rows.values())), query
    page = client.get("subjects", offset=55, limit=10)
    assert (page["total"], page["subjects"]) == (60, client.subjects()[55:])
    for query, told in [
        ("concept=shap", "Did you mean 'shape'"),
        ("lable=x", "Did you mean 'label'"),
        ("value=flat", "Name the concept"),
        ("limit=0", "limit"),
    ]:
        status, content = client.send("GET", f"subjects?{query}")
        assert status == 400 and told in content["error"]


@pytest.mark.filterwarnings("ignore:overflow")
def test_corrections_answer_as_predict_does_and_outlive_the_server(study, model, serve, tmp_path):
    client, before = serve(model), set(model.iterdir())
    [subject] = client.subjects(id="<u>7<")
    key, known = subject["key"], {study.script: "no", "shape": study.shapes[2], "size": "12.5"}
    for name, value in known.items():
        status, case = client.correct(key, {name: value})
    expected = cbmtune.predict(model, study.files(7), known)
    assert (status, case["answer"]) == (200, asdict(expected))
    # These views are stored as they came, so their maps lie as they do on the original files.
    upload = client.post("cases", *images(study.files(7)))[1]["key"]
    assert len({client.get(f"cases/{own}/views/0", map="size") for own in (key, upload)}) == 1
    for bad in ({"shape": "square"}, {"size": "nan"}, {"Shape": "flat"}, {"size": [1]}, []):
        assert client.correct(key, bad)[0] == 400
    assert client.correct(key, {"size": 1e300})[0] == 400

    again = serve(model)
    assert again.get(f"cases/{key}") == case and set(model.iterdir()) == before
    assert again.subjects(show="corrected") == [subject | {"corrected": True}]
    assert [(r["id"], r["concept"], r["corrected"], r["recorded"]) for r in table(again)] == [
        (subject["id"], name, value, str(study.rows[subject["id"]][name]))
        for name, value in known.items()
    ]
    assert table(again)[0]["prediction_after"] == expected.label
    assert b"\n'=<u>7" in again.get("corrections.csv")

    # A concept of some other model is kept, and a damaged file is never overwritten.
    [file] = (tmp_path / "model-corrections").iterdir()
    file.write_text(file.read_text().replace('"shape"', '"contour"'))
    assert again.correct(key, dict.fromkeys(known))[1]["answer"]["before"] is None
    assert [row["concept"] for row in table(again)] == ["contour"]
    file.write_text("{")
    assert "is damaged" in again.correct(key, {"size": 1})[1]["error"] and file.read_text() == "{"


def test_posted_images_are_answered_as_predict_answers_them(study, model, serve, tmp_path):
    shutil.rmtree(study.data)
    client, files = serve(model, upload_mb=0.01), images(study.files(70))
    assert client.subjects() == []
    expected = cbmtune.predict(model, study.files(70), {"size": "4"})
    assert client.post("predict", *files, ("set", None, b'{"size": 4}')) == (200, asdict(expected))
    assert not (tmp_path / "model-corrections").exists()

    key = client.post("cases", *files)[1]["key"]
    assert client.correct(key, {"size": 4})[1]["answer"] == asdict(expected)
    assert serve(model).post("cases", *files)[1]["answer"] == asdict(expected)
    assert [(r["id"], r["uploaded"]) for r in table(client)] == [("70_1.png; 70_2.png", "True")]
    view = Image.open(io.BytesIO(client.get(f"cases/{key}/views/1")))
    assert np.array_equal(view, Image.open(study.files(70)[1]))
    cbmtune.predict(model, study.files(70), maps=tmp_path / "maps")
    drawn = client.get(f"cases/{key}/views/1", map="size")
    assert drawn == (tmp_path / "maps" / "70_2" / "size.png").read_bytes()

    on_disk = [("image", str(path), b"") for path in study.files(70)]
    for parts, status, told in [
        (files[:1], 400, "had 2. Give them all"),
        (files * 2, 400, "one answer for these 4 images"),
        ([("image", "notes.txt", b"words"), files[0]], 400, "notes.txt: not a PNG"),
        (on_disk, 400, "70_1.png: not a PNG"),
        ([("image", None, b"70_1.png")], 400, "Send the file"),
        ([("images", "a.png", b"")], 400, "Did you mean 'image'"),
        ([], 400, "No image came"),
        ([("image", "large.png", bytes(11_000))], 413, "Too Large"),
    ]:
        found, content = client.post("cases", *parts)
        assert found == status and told in str(content), content


def test_many_classes_and_a_black_box(make_data, sweep, serve, tmp_path):
    run = sweep(make_data(classes=("a", "b", "c"), each=12))
    client = serve(run)
    subject = client.subjects()[0]
    answer = client.get(f"cases/{subject['key']}")["answer"]
    assert answer["explained"] == answer["label"] == subject["prediction"]
    assert subject["probability"] == pytest.approx(max(answer["probabilities"].values()), abs=1e-5)

    cbmtune.train(run, tmp_path / "box", model="standard")
    client = serve(tmp_path / "box")
    assert client.get(f"cases/{subject['key']}")["answer"]["concepts"] == {}
    assert "black box" in client.correct(subject["key"], {"bright": "1"})[1]["error"]
    with pytest.raises(cbmtune.UserError, match="holds no model or run"):
        serve(tmp_path / "data")


def test_the_command_listens_on_loopback_and_wants_its_token(model, guard, tmp_path):
    program = "from cbmtune.tuning.cli.main import main; main()"
    paths = os.pathsep.join([guard.environment["PYTHONPATH"], os.environ.get("PYTHONPATH", "")])
    with subprocess.Popen(
        [sys.executable, "-c", program, "serve", model, "--port", "0"],
        env=guard.environment | {"PYTHONPATH": paths},
        stderr=subprocess.PIPE,
        text=True,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    ) as process:
        try:
            link = next(line for line in process.stderr if line.startswith("Open ")).split()[1]
            address, token = link.removeprefix("http://").split("/#token=")
            assert address.startswith("127.0.0.1:") and len(token) >= 32

            def status(path, given=None):
                connection = http.client.HTTPConnection(address)
                connection.request("GET", path, headers={"Authorization": given} if given else {})
                response = connection.getresponse()
                connection.close()
                assert response.getheader("Cache-Control") == "no-store"
                return response.status

            assert status("/") == status("/api/subjects", f"Bearer {token}") == 200
            for path in ("about", "subjects", "corrections.csv", "cases/0/views/0", "predict"):
                assert status(f"/api/{path}") == status(f"/api/{path}", "Bearer é") == 401
            with pytest.raises(cbmtune.UserError, match="Choose another --port"):
                cbmtune.serve(model, port=int(address.partition(":")[2]))
        finally:
            process.send_signal(signal.SIGINT)
        assert (process.stderr.read(), process.wait()) == ("", 0)
    assert "guarding" in guard.log.read_text() and "outside" not in guard.log.read_text()


def test_https_with_a_chosen_token_and_corrections_on_s3(
    model, serve, s3_uri, tmp_path, monkeypatch
):
    authority, pem = trustme.CA(), tmp_path / "server.pem"
    with pytest.raises(cbmtune.UserError, match="Give a PEM file"):
        serve(model, certificate=pem)
    authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(pem)
    authority.configure_trust(context := ssl.create_default_context())
    monkeypatch.setenv("CBM_TUNE_TOKEN", "short")
    with pytest.raises(cbmtune.UserError, match="16 or more"):
        serve(model)
    monkeypatch.setenv("CBM_TUNE_TOKEN", token := "sixteen-letters-long")
    plain = serve(model, corrections=s3_uri)
    plain.correct(plain.subjects()[3]["key"], {"size": 1})
    address = serve(model, corrections=s3_uri, certificate=pem).server.address
    connection = http.client.HTTPSConnection(address.removeprefix("https://"), context=context)
    connection.request(
        "GET", "/api/subjects?show=corrected", None, {"Authorization": f"Bearer {token}"}
    )
    assert json.load(connection.getresponse())["subjects"] == [plain.subjects()[3]]
    connection.close()
