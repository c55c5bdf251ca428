"""Real data sets against their published counts. Those without images get stand-ins."""

import shutil

import numpy as np
import pytest
from PIL import Image

from cbmtune.cluster.errors import UserError
from cbmtune.datasets.api import import_data
from cbmtune.datasets.dataset import open_dataset


def counts(audit):
    return {concept.name: concept.values for concept in audit.concepts}


def cases(audit):
    return {finding.kind: finding.cases for finding in audit.findings}


def copied(source, target):
    shutil.copytree(source, target, copy_function=shutil.copyfile)
    for folder in [target, *target.rglob("*/")]:
        folder.chmod(0o755)
    return target


def stand_ins(folder, names):
    for number, name in enumerate(names):
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        Image.frombytes("L", (2, 2), number.to_bytes(4)).save(folder / name, "BMP")


def test_breast_with_masks_and_all_descriptors(real_data, tmp_path):
    folder = "BrEaST-Lesions_USG-images_and_masks"
    audit = import_data(
        next(real_data.glob("breast_usg/*.xlsx")),
        out=tmp_path / "data",
        images=folder + "/{Image_filename}",
        mask=folder + "/{Mask_tumor_filename}",
        id="CaseID",
        label="Classification",
        classes=["benign", "malignant"],
        concepts="Shape,Margin,Echogenicity,Posterior_features,Halo,Calcifications,Skin_thickening",
        columns={"Margin": {"separators": ["&", " - "], "map": {"not circumscribed": None}}},
        size=32,
    ).audit
    assert audit.classes == {"benign": 154, "malignant": 98}
    assert counts(audit)["Shape"] == {"irregular": 140, "oval": 97, "round": 15}
    assert counts(audit)["Margin:circumscribed"]["yes"] == 115
    assert counts(audit)["Margin:spiculated"]["yes"] == 11 + 6 + 5 + 5 + 4 + 2
    assert (len(cases(audit)["other-class"]), len(cases(audit)["no-row"])) == (4, 266 - 252)


def test_thyroid(real_data, tmp_path):
    audit = import_data(
        real_data / "ddti_thyroid/_derived/cases.csv",
        out=tmp_path / "data",
        images="../{case}_*.jpg",
        id="case",
        crop=(0, 0, 560, 312),
        label="tirads",
        classes=["benign=2,3", "suspicious=4a,4b,4c,5"],
        concepts=["composition", "echogenicity", "margins", "calcifications"],
        columns={"margins": {"map": {"ill- defined": "ill defined"}}},
        size=32,
    ).audit
    assert (audit.views, audit.classes) == (349, {"benign": 52, "suspicious": 246})
    assert audit.views_per_subject == {1: 253, 2: 41, 3: 3, 5: 1}
    assert counts(audit)["margins"]["ill defined"] == 24 + 16
    assert (len(cases(audit)["no-label"]), len(cases(audit)["spellings"])) == (92, 2)
    assert (~np.isnan(open_dataset(str(tmp_path / "data")).concepts).any(axis=1)).sum() == 198


def test_white_blood_cells_with_copies_across_their_splits(real_data, tmp_path):
    tables = {
        name: real_data / f"wbcatt/pbc_attr_v1_{name}.csv" for name in ("train", "val", "test")
    }
    concepts = tables["val"].read_text().splitlines()[0].split(",")[2:-1]
    out = str(tmp_path / "data")
    audit = import_data(tables, out=out, images="{path}", label="label", concepts=concepts).audit
    assert audit.splits == {"train": 6169, "val": 1030, "test": 3099}
    assert (audit.classes["Neutrophil"], len(audit.concepts)) == (3329, 11)
    assert counts(audit)["granule_type"]["nil"] == 2631
    [conflict] = cases(audit)["identical-images-disagree"]
    assert "BNE_191112" in conflict and "EO_225902" in conflict
    assert len(open_dataset(out).left_out) == 6


def test_regensburg_tables(real_data, tmp_path):
    folder = copied(real_data / "regensburg_appendicitis", tmp_path / "raw")
    real_names = (folder / "US_Pictures_example_names.txt").read_text().splitlines()
    stand_ins(folder / "US_Pictures", [*real_names, *(f"{n}.99 x.bmp" for n in range(1, 1100))])
    audit = import_data("appendicitis", folder, out=tmp_path / "data", ultrasound=False).audit
    found = cases(audit)
    # Of the 782 rows, 22 have no key, and one of those is altogether empty.
    assert len(found["no-id"]) == 21 and "no-image" not in found
    assert audit.subjects + len(found.get("no-label", ())) == 782 - 22
    assert audit.splits["test"] == 57
    assert audit.views - audit.subjects + sum(".99" not in n for n in found["no-row"]) == 29
    assert counts(audit)["Gynecological_Findings"]["yes"] == 11
    assert [concept.missing for concept in audit.concepts] == [0] * 11
    with pytest.raises(UserError, match="older release"):
        import_data("appendicitis", folder / "older_2021_release", out=tmp_path / "old")


def test_cub_lists(real_data, tmp_path):
    folder = copied(real_data / "cub_200_2011", tmp_path / "raw")
    root = folder / "CUB_200_2011"
    stand_ins(root / "images", (root / "images.txt").read_text().split()[1::2])
    audit = import_data("cub", folder, out=tmp_path / "data").audit
    assert audit.splits == {"train": 5994, "test": 5794}
    data = open_dataset(str(tmp_path / "data"))
    shares = np.loadtxt(root / "attributes/class_attribute_labels_continuous.txt")
    np.testing.assert_array_equal(data.concepts, shares[data.labels] >= 50)
    assert len({concept.group for concept in data.schema.concepts}) == 28
    assert all(
        name.startswith(data.schema.classes[y])
        for name, y in zip(data.ids, data.labels, strict=True)
    )


def test_awa2_lists(real_data, tmp_path):
    folder = copied(real_data / "awa2", tmp_path / "raw")
    root = folder / "Animals_with_Attributes2"
    animals = (root / "classes.txt").read_text().split()[1::2]
    stand_ins(root / "JPEGImages", [f"{animal}/{animal}_10001.jpg" for animal in animals])
    data = open_dataset(import_data("awa2", folder, out=tmp_path / "data").uri)
    np.testing.assert_array_equal(data.concepts, np.loadtxt(root / "predicate-matrix-binary.txt"))
    assert data.concepts.shape == (50, 85) and data.schema.classes[1] == "grizzly bear"
