"""Small trees in the layouts of the downloads."""

import numpy as np
import openpyxl
import pytest
from PIL import Image

from cbmtune.cluster.errors import UserError
from cbmtune.datasets.api import import_data
from cbmtune.datasets.dataset import open_dataset
from cbmtune.datasets.public import appendicitis, cub


def write(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text, newline="")


def load(name, folder, **options):
    out = folder.parent / "out"
    return open_dataset(import_data(name, folder, out=out, overwrite=True, **options).uri, "all")


def workbook(path, header, rows):
    book = openpyxl.Workbook()
    for row in [header, *([row.get(name) for name in header] for row in rows)]:
        book.active.append(row)
    book.save(path)


def test_appendicitis(study):
    layers, gynaecology = "Appendix_Wall_Layers", "Gynecological_Findings"
    rows = [
        {"US_Number": 1.0, "Diagnosis": "appendicitis", layers: "raised", gynaecology: "keine"},
        {"US_Number": 10.0, "Diagnosis": "no appendicitis", layers: "intact", "Enteritis": "yes"},
        {"US_Number": 102.0, "Diagnosis": "appendicitis", gynaecology: "kleine Zyste"},
        {"Diagnosis": "appendicitis"},
    ]
    header = ["Age", "US_Number", "Diagnosis", *appendicitis.CONCEPTS]
    workbook(study.folder / "app_data.xlsx", header, rows)
    write(study.folder, {"test_set_codes.csv": "102\n55\n", "multiple_in_one": "10.2 both.bmp\n"})
    names = ["1.2App_M.bmp", "1.3. App .png", "1.11.bmp", "10.1 A.png.bmp", "102.1.bmp"]
    views = [study.image(f"US_Pictures/{name}") for name in [*names, "10.2 both.bmp", "55.1.bmp"]]

    data = load("appendicitis", study.folder, ultrasound=False)
    np.testing.assert_array_equal(data.pixels(12), views[:5])
    assert data.offsets.tolist() == [0, 3, 4, 5]
    assert (data.schema.classes[1], data.labels.tolist()) == ("appendicitis", [1, 0, 1])
    assert np.argwhere(data.concepts != 0).tolist() == [[0, 8], [1, 3], [2, 10]]
    assert open_dataset(data.uri, "test").ids.tolist() == ["102"]
    assert load("appendicitis", study.folder).preparation.ultrasound

    workbook(study.folder / "app_data.xlsx", ["Age", "Diagnosis"], rows)
    with pytest.raises(UserError, match="older release"):
        load("appendicitis", study.folder)


@pytest.fixture
def birds(study):
    """Four images of one species and two of another; images 4 and 6 are the test split."""
    species = ["001.Gull"] * 4 + ["002.Wren"] * 2
    present = np.zeros((6, 312), int)
    certainty = np.full((6, 312), 4)
    present[0, 1], certainty[1, 1] = 1, 1  # One for, one unseen, one against: a tie.
    present[[0, 3], 4] = 1  # It would be a tie if the test image voted.
    shares = np.zeros((2, 312))
    shares[0, 0], shares[1, 1:3] = 50, (49.9, 80)
    answers = [
        f"{n + 1} {k + 1} {present[n, k]} {certainty[n, k]} {'0  ' * (k == 9)}1.5\n"
        for n in range(6)
        for k in range(312)
    ]
    names = "".join(f"{k + 1} has_part{k // 10}::v{k}\n" for k in range(312))
    write(study.folder, {"attributes.txt": names})
    write(
        study.folder / "CUB_200_2011",
        {
            "classes.txt": "1 001.Gull\n2 002.Wren\n",
            "images.txt": "".join(f"{n + 1} {bird}/{n}.jpg\n" for n, bird in enumerate(species)),
            "image_class_labels.txt": "1 1\n2 1\n3 1\n4 1\n5 2\n6 2\n",
            "train_test_split.txt": "1 1\n2 1\n3 1\n4 0\n5 1\n6 0\n",
            "attributes/image_attribute_labels.txt": "".join(answers),
        },
    )
    np.savetxt(
        study.folder / "CUB_200_2011/attributes/class_attribute_labels_continuous.txt", shares
    )
    for n, bird in enumerate(species):
        study.image(f"CUB_200_2011/images/{bird}/{n}.jpg", shape=(12, 12) if n else (12, 12, 3))
        study.save(f"segmentations/{bird}/{n}.png", Image.fromarray(np.tri(12, dtype=bool)))
    return study.folder


def test_cub_with_312_concepts(birds):
    data = load("cub", birds)
    assert data.concepts.shape == (6, 312) and data.labels.tolist() == [0, 0, 0, 1, 0, 1]
    assert [np.flatnonzero(row).tolist() for row in data.concepts[2:4]] == [[0], [2]]
    assert data.schema.concepts[11].group == "has_part1"
    assert np.argwhere(data.certainties != 1).tolist() == [[1, 1]] and data.certainties[1, 1] == 0
    assert not data.preparation.cut and (data.masks(12) == np.tri(12)).all()
    assert load("cub", birds / "CUB_200_2011").fingerprint == data.fingerprint


def test_cub_with_112_concepts_votes_among_training_images(birds):
    data = load("cub", birds, concept_set=112)
    assert len(set(cub.KOH_112)) == data.certainties.shape[1] == 112
    assert data.schema.columns[:2] == ("has_part0::v1", "has_part0::v4")
    assert np.argwhere(data.concepts).tolist() == [[0, 0], [1, 0], [2, 0], [4, 0]]


@pytest.mark.parametrize(
    "name", ["train_test_split.txt", "classes.txt", "attributes/image_attribute_labels.txt"]
)
@pytest.mark.parametrize("lines_lost", [0, 1])
def test_a_file_cut_short_is_named(birds, name, lines_lost):
    path = birds / "CUB_200_2011" / name
    lines = path.read_text().splitlines()
    path.write_text("\n".join(lines[:-1] + ([] if lines_lost else [lines[-1][:1]])))
    with pytest.raises(UserError, match="Download it again"):
        load("cub", birds)


def test_awa2(study):
    root = "Animals_with_Attributes2"
    files = {
        "classes.txt": "     1\tzebra\n     2\tgiant+panda\n",
        "predicates.txt": "     1\tblack\n     2\tstripes\n",
        "predicate-matrix-binary.txt": "1 1\n1 0\n",
    }
    write(study.folder / root, files)
    for name in ("zebra/zebra_1", "giant+panda/giant+panda_1", "giant+panda/giant+panda_2"):
        study.image(f"{root}/JPEGImages/{name}.jpg")
    data = load("awa2", study.folder)
    assert (data.schema.classes, data.labels.tolist()) == (("zebra", "giant panda"), [0, 1, 1])
    assert data.concepts.tolist() == [[1, 1], [1, 0], [1, 0]]


@pytest.mark.parametrize("kaggle", [False, True])
def test_celeba(study, kaggle):
    if kaggle:
        files = {
            "list_attr_celeba.csv": "image_id,Bald,Male\n1.jpg,-1,1\n2.jpg,1,-1\n3.jpg,1,1\n",
            "list_eval_partition.csv": "image_id,partition\n1.jpg,0\n2.jpg,1\n3.jpg,2\n",
        }
    else:
        files = {
            "Anno/list_attr_celeba.txt": "3\r\nBald Male \r\n"
            "1.jpg -1  1\r\n2.jpg  1 -1\r\n3.jpg  1  1\r\n",
            "Eval/list_eval_partition.txt": "1.jpg 0\n2.jpg 1\n3.jpg 2\n",
            "Anno/identity_CelebA.txt": "1.jpg 7\n2.jpg 7\n3.jpg 8\n",
        }
    write(study.folder, files)
    for number in (1, 2, 3):
        study.image(f"{'img_align_celeba/' * (1 + kaggle)}{number}.jpg")
    data = load("celeba", study.folder, label="male")
    assert (data.schema.columns, data.split_names) == (("Bald",), ("train", "val", "test"))
    assert (data.labels.tolist(), data.concepts[:, 0].tolist()) == ([1, 0, 1], [0, 1, 1])
    assert len(set(data.groups)) == 2 + kaggle
    with pytest.raises(UserError, match="needs --label"):
        load("celeba", study.folder)
