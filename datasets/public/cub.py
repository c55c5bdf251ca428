"""CUB-200-2011, with concepts per class: coop-CBM's 312, or the 112 of Koh et al."""

import os
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from cbmtune.cluster.errors import UserError
from cbmtune.datasets.importing.recipe import Recipe
from cbmtune.datasets.public.files import find, locate, look_up, pairs
from cbmtune.datasets.spreadsheet.tables import Table

# Positions from 0 in attributes.txt. The vote that chose them cannot be repeated exactly.
KOH_112 = (
    *(1, 4, 6, 7, 10, 14, 15, 20, 21, 23, 25, 29, 30, 35, 36, 38, 40, 44, 45, 50, 51, 53, 54, 56),
    *(57, 59, 63, 64, 69, 70, 72, 75, 80, 84, 90, 91, 93, 99, 101, 106, 110, 111, 116, 117, 119),
    *(125, 126, 131, 132, 134, 145, 149, 151, 152, 153, 157, 158, 163, 164, 168, 172, 178, 179),
    *(181, 183, 187, 188, 193, 194, 196, 198, 202, 203, 208, 209, 211, 212, 213, 218, 220, 221),
    *(225, 235, 236, 238, 239, 240, 242, 243, 244, 249, 253, 254, 259, 260, 262, 268, 274, 277),
    *(283, 289, 292, 293, 294, 298, 299, 304, 305, 308, 309, 310, 311),
)
_SPLITS = {"1": "train", "0": "test"}
_NOT_VISIBLE = 1


def load(folder: Path, given: Recipe) -> tuple[Table, Recipe]:
    root = locate(folder, "image_class_labels.txt").parent
    files = pairs(root / "images.txt")
    species = pairs(root / "classes.txt")
    names = list(
        pairs(find(root, "attributes.txt") or locate(root.parent, "attributes.txt")).values()
    )

    def per_image(name: str, meaning: dict[str, str]) -> list[str]:
        return look_up(look_up(list(files), pairs(root / name), root / name), meaning, root / name)

    splits = per_image("train_test_split.txt", _SPLITS)
    birds = per_image("image_class_labels.txt", species)
    position = {name: at for at, name in enumerate(species.values())}
    labels = np.array([position[bird] for bird in birds])

    answers_path = root / "attributes" / "image_attribute_labels.txt"
    certainties = {}
    if answers_path.exists() or given.concept_set == 112:
        present, certainty = _answers(answers_path, list(files), len(names))
        certainties = dict(zip(names, ((certainty.T - 1) / 3).astype(np.float32), strict=True))
    if given.concept_set == 112:
        voters = np.array(splits) == "train"
        by_class = _vote(present[voters], certainty[voters], labels[voters], len(species))
        chosen = [at for at in KOH_112 if at < len(names)]
    else:
        path = root / "attributes" / "class_attribute_labels_continuous.txt"
        by_class = _numbers(path, float) >= 50
        if by_class.shape != (len(species), len(names)):
            raise UserError(f"{path} is not {len(species)} × {len(names)}. Download it again.")
        chosen = list(range(len(names)))

    columns = {
        "file": [file.removesuffix(".jpg") for file in files.values()],
        "species": birds,
        **{names[at]: np.where(by_class[labels, at], "1", "0").tolist() for at in chosen},
    }
    masks = find(root, "segmentations") or next(root.parent.glob("segmentations"), None)
    recipe = given.with_defaults(
        images="images/{file}.jpg",
        mask=masks and f"{os.path.relpath(masks, root)}/{{file}}.png",
        cut=False,
        label="species",
        classes={name: [name] for name in species.values()},
        concepts=[names[at] for at in chosen],
        columns={names[at]: {"group": names[at].partition("::")[0]} for at in chosen},
    )
    return Table(columns, list(files.values()), [root] * len(files), splits, certainties), recipe


def _numbers(path: Path, dtype: type, columns: range | None = None) -> np.ndarray:
    try:
        return np.loadtxt(path, dtype, usecols=columns, ndmin=2)
    except FileNotFoundError:
        raise UserError(f"{path} is missing. Unpack the whole download.") from None
    except (OSError, ValueError) as error:
        raise UserError(f"{path} is damaged: {error} Download it again.") from None


def _answers(
    path: Path, images: list[str], attributes: int
) -> tuple[NDArray[np.bool_], NDArray[np.int32]]:
    """Whether each attribute was seen in each image, and how certainly (1 to 4): both [N, K]."""
    # Only four fields are read, because some lines have a stray sixth.
    lines = _numbers(path, np.int32, range(4))
    lines = lines[np.lexsort((lines[:, 1], lines[:, 0]))]
    numbers = np.array(images, np.int32)
    expected = np.repeat(np.sort(numbers), attributes)
    if not np.array_equal(lines[:, 0], expected):
        raise UserError(f"{path} lacks a line for each image and attribute. Download it again.")
    grid = lines.reshape(len(images), attributes, 4)[np.argsort(np.argsort(numbers))]
    return grid[..., 2] == 1, grid[..., 3]


def _vote(
    present: NDArray[np.bool_],
    certainty: NDArray[np.int32],
    labels: NDArray[np.int64],
    classes: int,
) -> NDArray[np.bool_]:
    """[classes, K] by majority. A tie is present, and "absent and not visible" has no vote."""
    lead = np.zeros((classes, present.shape[1]), int)
    np.add.at(lead, labels, np.where(present, 1, np.where(certainty == _NOT_VISIBLE, 0, -1)))
    return lead >= 0
