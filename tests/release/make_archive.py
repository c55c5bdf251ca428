"""Makes `0.1.0.tar.xz`: a data set, runs and models stored by the first release, with its answers.

It runs against that release's code, and is kept to show what the archive holds:

    mkdir old && git archive 3100e02 | tar -x -C old
    PYTHONPATH=old python tests/release/make_archive.py

Never remake the archive to make a test pass. A later release gets an archive of its own.
"""

# ruff: noqa: I001 (the modules are those of the release)
import json
import os
import shutil
import tarfile
import tempfile
from contextlib import chdir, nullcontext, suppress
from dataclasses import asdict
from operator import methodcaller
from pathlib import Path
from unittest.mock import patch

import numpy as np
from PIL import Image
from pydicom import Dataset, uid

import cbmtune
from cbmtune.cbm.config import complete
from cbmtune.cbm.recipes import MODELS
from cbmtune.cluster.connect import Cluster
from cbmtune.datasets.dataset import open_dataset
from cbmtune.tuning import driver, joining, trials, watching
from cbmtune.tuning.checkpoints import Checkpoints
from cbmtune.tuning.ledger import config_id
from cbmtune.tuning.presets import PRESETS
from cbmtune.tuning.run import default_out
from cbmtune.tuning.spec import load_spec
from cbmtune.tuning.worker import run_task

ARCHIVE = Path(__file__).resolve().with_name("0.1.0.tar.xz")
SCRATCH = Path("/tmp/release")
CLUSTER = Cluster(cpus=1, gpus=0, nodes=1, private=True)
SMALL = {"encoder": "tiny", "size": 8, "concept_layers": "8", "batch": 16, "lr": 1e-2}
COMMON = {"data": "data", "folds": 2, "metric": "log_loss", "precision": "float32", "prune": False}
JOINT = SMALL | {"training": "joint", "fusion": "mean", "standardise": True, "epochs": [2, 4]}
RUNS = {
    "finished": {"trials": 4, "space": SMALL | {"fusion": "mean", "epochs": [4, 16]}},
    "pruned": {
        "prune": True,
        "sampler": "grid",
        "space": JOINT | {"lr": [3e-2, 2e-2, 1e-2, 1e-4, 1e-5, 1e-6], "epochs": [4, 8]},
    },
    "raced": {
        "prune": True,
        "sampler": "grid",
        "space": JOINT | {"lr": [3e-2, 2e-2, 1e-2, 1e-4, 1e-5, 1e-6], "epochs": 6},
    },
    "finalists": {
        "trials": 2,
        "finalists": 1,
        "space": JOINT | {"model": "coop", "lr": {"log": [3e-3, 3e-2]}},
    },
    "sequential": {
        "sampler": "grid",
        "shift": {"concept_share": 0.7},
        "space": JOINT | {"training": ["independent", "sequential"], "concept_epochs": [2, 3]},
    },
    "nested": {"nested": True, "sampler": "grid", "space": JOINT | {"alpha": [0.1, 1]}},
    "interrupted": {
        "sampler": "grid",
        "checkpoint_seconds": 1e-9,
        "space": JOINT | {"fusion": ["mean", "attention"]},
    },
}
REFITS = {
    **{name: {"model": name} for name in MODELS if name not in ("label-free", "radiomics")},
    "lstm": {"training": "sequential", "fusion": "lstm", "standardise": True},
    "attention": {"fusion": "attention", "zoom": 1.4, "silhouette": True, "mirror": True},
    "fine-tuned": {"finetune": "all", "average": True, "augment": "flips"},
    "last-block": {"finetune": "last", "encoders": "per-view", "batchnorm": "frozen"},
}
RAW_SUBJECTS = 3
"""The first subjects keep their raw files: DICOM, 16-bit PNG and colour PNG."""


def write_view(stem, pixels, kind):
    if kind == 0:
        dicom = Dataset()
        dicom.SOPClassUID = uid.SecondaryCaptureImageStorage
        dicom.set_pixel_data((pixels * 16).astype(np.uint16), "MONOCHROME2", 12)
        dicom.WindowCenter, dicom.WindowWidth = 2000, 3000
        dicom.save_as(f"{stem}.dcm", enforce_file_format=True)
    elif kind == 1:
        Image.fromarray((pixels * 200).astype(np.uint16)).save(f"{stem}.png")
    else:
        colours = pixels[..., None] * [1.0, 0.9, 0.7]
        Image.fromarray(colours.astype(np.uint8)).save(f"{stem}.png")


def make_data():
    """Noisy views whose brightness shows the class: 60 subjects, two to a patient."""
    random, lines = np.random.default_rng(0), ["visit,patient,label,bright,shape,width,site"]
    for folder in ("raw", "masks"):
        Path(folder).mkdir()
    for number in range(60):
        label = number // 2 % 2
        level = random.normal(100 + 50 * label, 15)
        for view in range(1 + number % 2):
            pixels = (level + random.normal(0, 30, (14, 16))).clip(0, 255)
            write_view(f"raw/{number}_{view}", pixels, min(number, 2))
            mask = np.zeros((14, 16), np.uint8)
            mask[3 : 9 + 2 * label, 4 : 10 + number % 3] = 255
            Image.fromarray(mask).save(f"masks/{number}_{view}.png")
        bright = "" if number % 11 == 5 else int(level > 125)
        shape, width = ("round", "oval", "long")[number % 3], round(level / 40, 2)
        cells = number, f"p{number // 2}", ("no", "yes")[label], bright, shape, width, number % 2
        lines.append(",".join(map(str, cells)))
    Path("table.csv").write_text("\n".join(lines))
    columns = {"id": "visit", "group": "patient", "label": "label", "keep": ["site"]}
    cbmtune.import_data(
        "table.csv",
        out="data",
        images="raw/{visit}_*",
        mask="masks/{visit}_*",
        concepts=["bright", "shape", "width"],
        test=0.2,
        size=16,
        **columns,
    )
    for path in [*Path("raw").iterdir(), *Path("masks").iterdir()]:
        if int(path.name.partition("_")[0]) >= RAW_SUBJECTS:
            path.unlink()


def data_answers(split):
    data = open_dataset("data", split)
    arrays = {name: getattr(data, name) for name in ("ids", "groups", "labels", "offsets")}
    arrays |= {"concepts": data.concepts, "site": data.kept["site"], "masks": data.masks(8)}
    arrays |= {"pixels": data.pixels(8), "framed": data.pixels(8, 1.4, True)}
    return {"fingerprint": data.fingerprint} | {name: a.tolist() for name, a in arrays.items()}


def model_answers(model):
    raw = []
    for number in range(RAW_SUBJECTS):
        views, masks = (sorted(Path(folder).glob(f"{number}_*")) for folder in ("raw", "masks"))
        raw.append(cbmtune.predict(model, views, masks=masks).probabilities)
    answers = {"raw": raw, "test": cbmtune.predict_data(model, "data", "test")}
    with suppress(cbmtune.UserError):  # A black box has no concepts to correct.
        answers["corrected"] = cbmtune.predict_data(model, "data", "test", {"bright": "yes"})
    return answers


def run_trials(search, tick):
    """Runs a sweep's tasks in this process, one at a time."""
    while task := search.next_task(CLUSTER):
        search.finished(task, run_task(task), CLUSTER)
        tick()


def save_and_interrupt(checkpoints, stack, fits, save=Checkpoints.save):
    """Stops the attention model in its third epoch, as Ctrl-C would.

    Its checkpoint claims an hour of work, by which a test tells that it was continued.
    """
    if fits[0].order.config.fusion == "attention" and stack.epoch == 2 and stack.step:
        for live in fits:
            live.update(seconds=3600.0)
        save(checkpoints, stack, fits)
        raise KeyboardInterrupt
    save(checkpoints, stack, fits)


def run_answers(name):
    spec = COMMON | RUNS[name]
    out = default_out(load_spec(spec, {}), load_spec(spec, {}).dataset())
    save = save_and_interrupt if name == "interrupted" else Checkpoints.save
    with suppress(KeyboardInterrupt), patch.object(Checkpoints, "save", save):
        cbmtune.sweep(spec)
    results = cbmtune.status(out)
    with tempfile.TemporaryDirectory() as scratch:
        ensemble = cbmtune.train(out, scratch, ensemble=True)
    return {
        "spec": spec,
        "out": os.path.relpath(out),
        "leaderboard": results.leaderboard,
        "summary": results.summary.model_dump(mode="json"),
        "best": cbmtune.best(out).model_dump(include={"id", "settings"}),
        "fits": sorted(path.stem for path in Path(out).glob("**/ledger/fits/*.npz")),
        "ensemble": cbmtune.predict_data(ensemble, "data", "test"),
        "interventions": asdict(cbmtune.interventions(out)),
    }


def make_models(runs):
    cbmtune.train(runs["finished"]["out"], "models/winner", sensitivity=0.8)
    cbmtune.train(runs["finished"]["out"], "models/ensemble", ensemble=True)
    for name, own in REFITS.items():
        settings = SMALL | {"epochs": 30, "concept_epochs": 20, "concept_lr": 1e-2} | own
        with tempfile.NamedTemporaryFile("w", suffix=".yaml") as file:
            json.dump({"data": "data", "settings": settings}, file)
            file.flush()
            cbmtune.train(file.name, f"models/{name}")


def paper_answers():
    """The id of each model at its paper's settings, and the default `out` of each preset."""
    given = [
        ({"model": model, "training": training, "finetune": finetune}, classes)
        for model in MODELS
        for training, finetune, classes in (("joint", "all", 2), ("sequential", "none", 3))
    ]
    data = open_dataset("data")
    return {
        "ids": [[*each, config_id(complete(*each))] for each in given],
        "outs": {name: Path(default_out(load_spec(name, {}), data)).name for name in PRESETS},
    }


def pack():
    """The scratch folder's path becomes `@ROOT@`, except in the data set, which has checksums."""
    with tarfile.open(ARCHIVE, "w:xz") as archive:
        for path in sorted(path for path in Path().rglob("*") if path.is_file()):
            if path.name.startswith(("report.html", "events.out", ".cbm-tune-lease")):
                continue  # A page is 5 MB of Plotly, and the others name the host.
            if path.suffix in (".json", ".yaml", ".md") and path.parts[0] != "data":
                path.write_text(path.read_text().replace(str(SCRATCH), "@ROOT@"))
            archive.add(path, filter=methodcaller("replace", uname="", gname="", deep=False))


def main():
    SCRATCH.mkdir()
    with (
        chdir(SCRATCH),
        patch.object(joining, "connect", lambda **_: nullcontext(CLUSTER)),
        patch.object(joining, "require_visible", lambda *_: None),
        patch.object(driver, "warm_cache", nullcontext),
        patch.object(watching, "resources", lambda: CLUSTER),
        patch.object(trials, "run_trials", run_trials),
    ):
        make_data()
        runs = {name: run_answers(name) for name in RUNS}
        make_models(runs)
        answers = {
            "data": {split: data_answers(split) for split in ("development", "test")},
            "runs": runs,
            "models": {path.name: model_answers(path) for path in sorted(Path("models").iterdir())},
            "papers": paper_answers(),
        }
        Path("answers.json").write_text(json.dumps(answers))
        pack()
    shutil.rmtree(SCRATCH)


if __name__ == "__main__":
    main()
