import csv
import http.client
import json
import uuid
from contextlib import ExitStack
from types import SimpleNamespace
from urllib.parse import urlencode

import numpy as np
import pytest
from PIL import Image

import cbmtune

SCRIPT = "</script><img src=x onerror=alert(1)>"
CLASSES = ("@1+1", "<b>yes</b>")
SHAPES = ("flat", "<i>round</i>", "a=b & c")
ONE = {"model": "mvcbm", "training": "joint", "alpha": 1.0, "epochs": 8, "batch": 16}


class Client:
    """A user of the JSON API, over a real connection."""

    def __init__(self, server):
        self.server, self.token = server, server.token

    def send(self, method, path, body=None, **headers):
        headers = {"Authorization": f"Bearer {self.token}"} | headers
        connection = http.client.HTTPConnection(self.server.address.removeprefix("http://"))
        connection.request(method, f"/api/{path}", body, headers)
        response = connection.getresponse()
        content = response.read()
        connection.close()
        is_json = response.getheader("Content-Type") == "application/json"
        return response.status, json.loads(content) if is_json else content

    def get(self, path, **query):
        status, content = self.send("GET", f"{path}?{urlencode(query)}")
        assert status == 200, content
        return content

    def subjects(self, **query):
        return self.get("subjects", limit=1000, **query)["subjects"]

    def correct(self, key, changes):
        return self.send("PATCH", f"cases/{key}", json.dumps(changes))

    def post(self, path, *parts):
        """Each part is a field's name, a file's name or None, and the content."""
        boundary, body = uuid.uuid4().hex, b""
        for field, name, content in parts:
            file = "" if name is None else f'; filename="{name}"'
            head = f'--{boundary}\r\nContent-Disposition: form-data; name="{field}"{file}\r\n\r\n'
            body += head.encode() + content + b"\r\n"
        kind = {"Content-Type": f"multipart/form-data; boundary={boundary}"}
        return self.send("POST", path, body + f"--{boundary}--\r\n".encode(), **kind)


@pytest.fixture
def serve():
    with ExitStack() as servers:
        yield lambda *arguments, **options: Client(
            servers.enter_context(cbmtune.serve(*arguments, port=0, wait=False, **options))
        )


@pytest.fixture
def study(tmp_path):
    """72 noisy subjects with two wide views each, and markup or a formula wherever text can be."""
    random, rows = np.random.default_rng(0), []
    for number in range(72):
        bright, shape = int(random.integers(2)), SHAPES[random.integers(3)]
        for view in (1, 2):
            pixels = random.normal(90 + 70 * bright, 40, (8, 12)).clip(0, 255).astype(np.uint8)
            Image.fromarray(pixels).save(tmp_path / f"{number}_{view}.png")
        rows.append(
            {
                "id": f"=<u>{number}</u>",
                "file": str(number),
                "split": "train" if number < 60 else "test",
            }
            | {"label": CLASSES[bright ^ (random.random() < 0.2)], SCRIPT: ("no", "yes")[bright]}
            | {"shape": shape, "size": round(random.normal(10, 3), 1) if number % 9 else ""}
            | {"site": ("<s>north</s>", "south", "")[number % 3]}
        )
    with (tmp_path / "table.csv").open("w", newline="") as file:
        table = csv.DictWriter(file, list(rows[0]))
        table.writeheader()
        table.writerows(rows)
    options = {"id": "id", "label": "label", "split": "split", "keep": ["site"], "size": 12}
    options |= {"concepts": [SCRIPT, "shape", "size"], "classes": CLASSES}
    options |= {"columns": {"size": {"kind": "continuous"}}}
    cbmtune.import_data(
        tmp_path / "table.csv", out=tmp_path / "data", images="{file}_*.png", **options
    )
    return SimpleNamespace(
        data=str(tmp_path / "data"),
        rows={row["id"]: row for row in rows},
        files=lambda number: [tmp_path / f"{number}_{view}.png" for view in (1, 2)],
        script=SCRIPT,
        classes=CLASSES,
        shapes=SHAPES,
    )


@pytest.fixture
def sweep(local):
    def run(data, space=(), **spec):
        local(ONE | dict(space), data=data, sampler="grid", **spec)
        return local.out

    return run


@pytest.fixture
def run(study, sweep):
    return sweep(study.data)


@pytest.fixture
def model(run, tmp_path):
    cbmtune.train(run, tmp_path / "model")
    return tmp_path / "model"
