"""CelebA: one attribute is the label and the other 39 are concepts."""

from collections.abc import Sequence
from pathlib import Path

from cbmtune.cluster.errors import UserError, nearest
from cbmtune.datasets.importing.recipe import Recipe
from cbmtune.datasets.public.files import check_width, find, locate, look_up, pairs, records
from cbmtune.datasets.spreadsheet.tables import Table
from cbmtune.datasets.words import normalise

_SPLITS = {"0": "train", "1": "val", "2": "test"}


def load(folder: Path, given: Recipe) -> tuple[Table, Recipe]:
    path = locate(folder, "list_attr_celeba.txt", "list_attr_celeba.csv")
    # The text file opens with a count; Kaggle's CSV does not, and names the first column.
    lines = [line for line in records(path) if len(line) > 1]
    if len(lines) < 2:
        raise UserError(f"{path} lists no images. Download it again.")
    names, rows = [name for name in lines[0] if normalise(name) != "image_id"], lines[1:]
    if normalise(given.label) not in map(normalise, names):
        advice = nearest(given.label, names)
        raise UserError(f"CelebA needs --label, one of its attributes. {advice}")
    check_width(path, rows, 1 + len(names))
    columns: dict[str, Sequence[str]] = dict(
        zip(["file", *names], zip(*rows, strict=True), strict=True)
    )
    files = columns["file"]

    partition = locate(folder, "list_eval_partition.txt", "list_eval_partition.csv")
    splits = look_up(look_up(files, pairs(partition), partition), _SPLITS, partition)
    if identities := find(folder, "identity_CelebA.txt"):
        columns["identity"] = look_up(files, pairs(identities), identities)

    pictures = locate(folder, "img_align_celeba")
    pictures = pictures / pictures.name if (pictures / pictures.name).is_dir() else pictures
    recipe = given.with_defaults(
        images=f"{pictures.relative_to(folder)}/{{file}}",
        group="identity" if identities else None,
        concepts=[name for name in names if normalise(name) != normalise(given.label)],
    )
    return Table(columns, files, [folder] * len(files), splits), recipe
