"""A model on data that it was not made from: other names, other preparations, and new scans."""

import csv
import json
import shutil
from dataclasses import replace

import numpy as np
import pytest
import torch
from click.testing import CliRunner
from PIL import Image, ImageDraw

import cbmtune
from cbmtune.cluster.errors import UserError
from cbmtune.datasets.dataset import open_dataset
from cbmtune.tuning.cli.main import cli
from cbmtune.tuning.cli.models import predict_command

COUNT = 24


def typed(*words):
    return CliRunner().invoke(cli, list(map(str, words)), catch_exceptions=False).output


def rows_of(path):
    with path.open() as file:
        return list(csv.DictReader(file))


def site(folder, seed, header="case,dx,Shape,Halo,part", cells=None, views=1, **options):
    """Imports bright and dark scans, with a jagged outline for each."""
    random, lines = np.random.default_rng(seed), [header]
    (folder / "scans").mkdir(parents=True)
    (folder / "masks").mkdir()
    for n in range(COUNT):
        for view in range(views):
            pixels = (70 + 110 * (n % 2) + random.normal(0, 30, (64, 64))).clip(0, 255)
            Image.fromarray(pixels.astype(np.uint8)).save(folder / f"scans/c_{n}_{view}.png")
        angles, mask = np.linspace(0, 6, 12), Image.new("L", (64, 64))
        points = 32 + random.uniform(13, 22, 12) * [np.cos(angles), np.sin(angles)]
        ImageDraw.Draw(mask).polygon(points.T.ravel().tolist(), 255)
        mask.save(folder / f"masks/c_{n}.png")
        own = ("benign", "malignant")[n % 2], ("oval", "round", "irregular")[n % 3], str(n % 2), "a"
        lines.append(",".join([f"c_{n}", *(cells(n, *own) if cells else own)]))
    (folder / "table.csv").write_text("\n".join(lines))
    usual = {"id": "case", "label": "dx", "concepts": header.split(",")[2:4], "size": 64}
    usual |= {"images": "scans/{case}_*.png", "classes": ["benign", "malignant"]}
    return cbmtune.import_data(folder / "table.csv", out=folder / "data", **usual | options).uri


def trained(folder, data, **settings):
    (folder / "c.yaml").write_text(f"data: {data}\nsettings: {{encoder: tiny, size: 8, lr: 0.01}}")
    cbmtune.train(folder / "c.yaml", folder / "model", epochs=8, target_layers="none", **settings)
    return folder / "model"


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    folder = tmp_path_factory.mktemp("home")
    return trained(folder, site(folder, 0))


@pytest.fixture(scope="module")
def clean(tmp_path_factory):
    """The folder of another site that uses the model's own words."""
    site(folder := tmp_path_factory.mktemp("clean"), 1, keep=["part"])
    return folder


def test_another_sites_words_give_the_same_scores_once_they_are_mapped(model, clean, tmp_path):
    words = {"benign": "gut", "malignant": "krebs", "oval": "ovoid", "0": "nein", "1": "ja"}
    data = site(
        tmp_path,
        1,
        "case,dx,Form,Hof,part",
        lambda _, *cells: [words.get(cell, cell) for cell in cells],
        classes=["krebs", "gut"],
    )
    with pytest.raises(UserError, match=r"classes krebs, gut.*--map-class"):
        cbmtune.evaluate(model, data)
    maps = ["--map-class", "krebs=malignant", "--map-class", "gut=benign"]
    shown = typed("evaluate", model, "--data", data, *maps)
    assert "lacks the model's concepts Shape, Halo" in shown and "concept_f1" not in shown
    names = {"classes": {"krebs": "malignant", "gut": "benign"}}
    with pytest.raises(UserError, match=r"(?s)no value for any.*Form, Hof"):
        cbmtune.interventions(model, data, names=names)

    maps += ["--map-concept", "Form=Shape", "--map-concept", "Hof=Halo"]
    assert "where it is 'ovoid' (8)" in typed("interventions", model, "--data", data, *maps)
    out = tmp_path / "out.csv"
    assert "'ovoid' (8)" in typed("predict", model, "--data", data, "--out", out, *maps)
    truth = [(row["label"], row["true_Shape"], row["true_Halo"]) for row in rows_of(out)]
    assert truth[:2] == [("benign", "", "no"), ("malignant", "round", "yes")]
    first = rows_of(out)[0]
    alone = cbmtune.predict(model, first["image"].split("; "))
    assert alone.probabilities["benign"] == pytest.approx(float(first["p_benign"]), abs=1e-5)

    maps += ["--map-value", "Form:ovoid=oval"]
    for command in ("evaluate", "interventions"):
        found = json.loads(typed(command, model, "--data", data, "--json", *maps))
        assert found == json.loads(typed(command, model, "--data", clean / "data", "--json"))
        assert found["unmatched"] == []


def test_a_further_class_is_left_out_and_listed(model, tmp_path):
    classes = ["benign", "normal", "malignant"]
    data = site(
        tmp_path, 1, cells=lambda n, dx, *c: ["normal" if n < 4 else dx, *c], classes=classes
    )
    found = cbmtune.evaluate(model, data, corruption="noise", severity=1)
    assert (found.subjects, found.scores["auroc"].value) == (20, 1)
    assert "'normal' (4)" in found.unmatched[0]
    assert cbmtune.evaluate(model, data, names={"classes": {"normal": "benign"}}).subjects == 24
    assert cbmtune.predict_data(model, data)[0]["label"] == "normal"


@pytest.mark.parametrize(
    "options", [{"crop": [0, 0, 30, 30]}, {"size": 16}, {"frames": 2}], ids=str
)
def test_data_that_was_prepared_otherwise_is_refused(model, tmp_path, options):
    data = site(tmp_path, 1, **options)
    assert cbmtune.evaluate(model, site(tmp_path / "again", 1, like=str(model))).subjects == COUNT
    for use in (cbmtune.evaluate, cbmtune.interventions, cbmtune.predict_data):
        with pytest.raises(UserError, match=next(iter(options))):
            use(model, data)


def test_several_patients_get_no_single_answer(model, clean, tmp_path):
    scans = sorted(clean.glob("scans/*"))
    with pytest.raises(UserError, match=r"24 images.*more than 1.*FOLDER --out"):
        cbmtune.predict(model, scans)
    with pytest.raises(UserError, match=r"No subject.*24 images"):
        cbmtune.predict_files(model, clean, images="{folder}/c_*_0.png")
    old = shutil.copytree(model, tmp_path / "old")
    card = json.loads((old / "model.json").read_text())
    del card["data"]["most_views"], card["data"]["fewest_views"]
    (old / "model.json").write_text(json.dumps(card))
    with pytest.raises(UserError, match="more than 1"):
        cbmtune.predict(old, scans[:2])


def test_a_model_of_two_views_takes_two_of_one_patient(tmp_path):
    pydicom = pytest.importorskip("pydicom")
    model, folder = trained(tmp_path, site(tmp_path, 0, views=2)), tmp_path / "scans"
    views = sorted(folder.glob("c_1_*"))
    rows = cbmtune.predict_files(model, folder, images="{case}_*.png")
    assert [row["id"] for row in rows] == [f"c_{n}" for n in range(COUNT)]
    answer = cbmtune.predict(model, views)
    assert rows[1]["p_malignant"] == pytest.approx(answer.probabilities["malignant"], abs=1e-3)
    for number in range(2):
        scan = pydicom.Dataset()
        scan.set_pixel_data(np.asarray(Image.open(views[number])), "MONOCHROME2", 8)
        scan.PatientID, scan.SOPClassUID = str(number), pydicom.uid.SecondaryCaptureImageStorage
        scan.save_as(tmp_path / f"{number}.dcm", enforce_file_format=True)
    first, second = map(Image.open, views)
    first.save(clip := tmp_path / "clip.tif", save_all=True, append_images=[second])
    assert cbmtune.predict(model, [clip]).probabilities == pytest.approx(answer.probabilities)
    for images, cause in [
        ([clip, clip], "more than 2"),
        (views[:1], "every subject that the model learnt from had 2"),
        ([*views, views[0]], "more than 2"),
        (sorted(tmp_path.glob("*.dcm")), "name 2 patients"),
    ]:
        with pytest.raises(UserError, match=cause):
            cbmtune.predict(model, images)


def test_a_folder_or_a_table_gives_the_rows_of_its_import(model, clean, tmp_path, monkeypatch):
    monkeypatch.setattr("cbmtune.tuning.api.predict_many.SUBJECTS_AT_ONCE", 16)
    monkeypatch.setattr("cbmtune.tuning.api.site_data.SUBJECTS_AT_ONCE", 16)
    imported, out = cbmtune.predict_data(model, clean / "data"), tmp_path / "out.csv"
    assert imported[1]["part"] == "a"
    folder = shutil.copytree(clean / "scans", tmp_path / "new/deeper").parent
    for name in ("notes.txt", ".DS_Store", "broken.png", "deeper/c_3_broken.png"):
        (folder / name).write_text("no image")
    (folder / "deeper/loop").symlink_to(folder)
    said = typed("predict", model, folder, "--out", out)
    assert "for 24 subjects" in said and "2 more have none" in said
    rows = rows_of(out)
    assert [(row["id"], row["prediction"]) for row in rows if row["problem"]] == [
        ("broken.png", ""),
        ("deeper/c_3_broken.png", ""),
    ]
    rows = [row for row in rows if not row["problem"]]
    assert rows[10]["image"] == str(folder / "deeper/c_10_0.png")
    expected = pytest.approx([row["p_malignant"] for row in imported], abs=1e-3)
    assert [float(row["p_malignant"]) for row in rows] == expected

    table = tmp_path / "new/cases.csv"
    table.write_text((clean / "table.csv").read_text().replace("part", "prediction") + "\nlost")
    options = "--images", "deeper/{case}_0.png", "--label", "dx", "--keep", "Shape,prediction"
    typed("predict", model, table, "--out", out, *options)
    *rows, lost = rows_of(out)
    assert [float(row["p_malignant"]) for row in rows] == expected
    assert (lost["id"], lost["problem"]) == ("lost", "No image was found for this subject.")
    assert [rows[1][n] for n in ("label", "Shape", "kept_prediction")] == [
        "malignant",
        "round",
        "a",
    ]

    for words, message in [
        ((table, "--out", table, *options), "would replace the table"),
        ((table, "--out", out), "--images"),
        ((folder,), "--out FILE.csv"),
        ((folder, "--out", out, "--json"), "--json has no effect"),
        ((folder, "--out", out, "--label", "dx"), "has no columns"),
        ((folder, "--out", out, "--images", "{case}.jpg"), "No file"),
        ((folder, "--out", out, "--images", "bro{ken}.png"), "No subject"),
    ]:
        with pytest.raises(UserError, match=message):
            predict_command.main(list(map(str, [model, *words])), standalone_mode=False)


def test_a_model_that_reads_outlines_refuses_other_masks(tmp_path):
    options = {"mask": "masks/{case}.png"}
    model = trained(tmp_path, site(tmp_path / "a", 0, **options), silhouette=True)
    data, folder = site(tmp_path / "b", 1, **options), tmp_path / "b"
    scan, mask = folder / "scans/c_1_0.png", folder / "masks/c_1.png"
    assert cbmtune.predict(model, [scan], masks=[mask]).label == "malignant"
    assert cbmtune.evaluate(model, data).unlike == 0
    with pytest.raises(UserError, match="needs its mask"):
        cbmtune.predict(model, [scan])
    ImageDraw.Draw(box := Image.new("L", (64, 64))).rectangle((16, 18, 46, 48), 255)
    box.save(mask)
    for wrong, cause in [(mask, "is a box"), (scan, "mask")]:
        with pytest.raises(UserError, match=cause):
            cbmtune.predict(model, [scan], masks=[wrong])
    rows = cbmtune.predict_files(model, folder, images="scans/{case}_*.png", **options)
    assert [row["id"] for row in rows if row["prediction"] is None] == ["c_1"]
    with pytest.raises(UserError, match="needs each image's mask"):
        cbmtune.predict_files(model, folder / "scans")

    def again(name):
        usual = {"images": "scans/{case}_*.png", "label": "dx", "concepts": ["Halo"], "size": 64}
        usual |= options | {"classes": ["benign", "malignant"]}
        return cbmtune.import_data(folder / "table.csv", out=folder / name, **usual).uri

    assert cbmtune.evaluate(model, one := again("one")).unlike == 1
    assert "is a box" in cbmtune.predict_data(model, one)[1]["problem"]
    for path in folder.glob("masks/*"):
        box.save(path)
    with pytest.raises(UserError, match=r"24 of the 24 subjects.*is a box"):
        cbmtune.evaluate(model, again("all"))


def test_each_sealed_split_is_scored_and_no_training_subject(tmp_path):
    parts = ["train"] * 12 + ["external"] * 8 + ["test"] * 4
    data = site(tmp_path, 0, cells=lambda n, *cells: [*cells[:3], parts[n]], split="part")
    model = trained(tmp_path, data)
    found = cbmtune.evaluate(model, data)
    each = {own.split: (own.subjects, own.seen) for own in (found, *found.others.values())}
    assert each == {"external": (8, 0), "test": (4, 0)}
    assert typed("evaluate", model, "--data", data).count("subjects of the split") == 2
    assert cbmtune.interventions(model, data).split == found.split == "test"
    assert not cbmtune.evaluate(model, data, "test").others
    everyone = cbmtune.evaluate(model, data, "all")
    assert (everyone.subjects, everyone.seen, everyone.seen_left_out) == (24, 12, False)


def test_training_images_that_were_saved_again_are_left_out(tmp_path):
    def scans(name, images):
        (folder := tmp_path / name).mkdir()
        for n, image in enumerate(images):
            image.save(folder / f"{n}.jpg", quality=70)
        lines = (f"{n},{n % 2},{n % 2}" for n in range(len(images)))
        (folder / "t.csv").write_text("\n".join(["n,dx,halo", *lines]))
        options = {"images": "{n}.jpg", "label": "dx", "concepts": ["halo"]}
        return cbmtune.import_data(folder / "t.csv", out=folder / "data", **options).uri

    noise = np.random.default_rng(0).integers(256, size=(20, 20, 20), dtype=np.uint8)
    images = [Image.fromarray(own).resize((160, 160), Image.Resampling.BICUBIC) for own in noise]
    blank = Image.new("L", (160, 160))
    model = cbmtune.Model.load(str(trained(tmp_path, scans("home", [*images[:10], blank]))))
    other = scans("other", [*(own.resize((100, 100)) for own in images[6:]), blank])
    without_signatures = replace(model, signatures=None)
    assert cbmtune.evaluate(without_signatures, other).seen == 4
    shutil.rmtree(tmp_path / "home")
    found = cbmtune.evaluate(model, other)
    assert (found.subjects, found.seen, found.seen_left_out) == (11, 4, True)
    assert cbmtune.interventions(model, other).subjects == 11


def test_hard_concepts_are_0_and_1(model, clean):
    loaded, data = cbmtune.Model.load(str(model)), open_dataset(str(clean / "data"))
    [member] = loaded.encode(data.pixels(8), data.offsets).members
    rounded = torch.tensor(member.predict().concepts > 0.5).float()[None]
    expected = member.head.scores(rounded, None).softmax(-1)[0].detach().numpy()
    loss = -np.log(expected[np.arange(COUNT), data.labels]).mean()
    found = cbmtune.evaluate(loaded, clean / "data", hard=True).scores["log_loss"].value
    assert found == pytest.approx(loss, abs=1e-4)
