"""How long WBCAtt takes to import, and how time and memory grow with ten times the images.

    CBM_TUNE_DATA=FOLDER python benchmarks/importing.py

FOLDER holds `wbcatt/`, with its training and validation tables and the images that they name. Each
import is timed as a whole command. The larger set is made of shifted copies, so that no two images
are identical.

Each size is imported in every form: a table for each split, two tables with lists of the splits,
two named views for each subject, and an embedding of 2,048 random numbers for each image.
"""

import argparse
import csv
import os
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import psutil
import pyarrow as pa
from PIL import Image, ImageChops
from pyarrow.parquet import write_table

SPLITS = ("train", "val")
WIDTH = 2048
COMMAND = "from cbmtune.tuning.cli.data import import_command; import_command()"
ROOT = Path(__file__).resolve().parents[1]

Row = dict[str, str]


@dataclass(frozen=True)
class Measurement:
    form: str
    images: int
    seconds: float
    peak_bytes: int

    def __str__(self) -> str:
        taken = f"{self.seconds:7.1f} s {self.peak_bytes / 1e6:7,.0f} MB"
        return f"{self.form:22}{self.images:>9,} views {taken}"


def read_tables(source: Path, most: int | None) -> dict[str, list[Row]]:
    tables = {}
    for split in SPLITS:
        with (source / f"pbc_attr_v1_{split}.csv").open(newline="") as file:
            rows = list(csv.DictReader(file))[:most]
        tables[split] = [row | {"path": str(source / row["path"])} for row in rows]
    return tables


def multiplied(rows: list[Row], times: int, folder: Path) -> list[Row]:
    def copies(row: Row) -> list[Row]:
        paths = [folder / f"{shift}_{row['img_name']}" for shift in range(times)]
        with Image.open(row["path"]) as image:
            for shift, path in enumerate(paths):
                ImageChops.offset(image, shift).save(path, quality=80)
        return [row | {"path": str(path)} for path in paths]

    with ThreadPoolExecutor(os.cpu_count()) as pool:
        return [copy for each in pool.map(copies, rows) for copy in each]


def written(path: Path, rows: list[Row]) -> str:
    with path.open("w", newline="") as file:
        writer = csv.DictWriter(file, list(rows[0]))
        writer.writeheader()
        writer.writerows(rows)
    return str(path)


def forms(tables: dict[str, list[Row]], folder: Path) -> Iterator[tuple[str, list[str]]]:
    """Each form of import, with the arguments that name its files."""
    rows, images = [row for own in tables.values() for row in own], ["--images", "{path}"]
    named = [f"{split}={written(folder / f'{split}.csv', own)}" for split, own in tables.items()]
    yield "a table for each split", [*named, *images]

    lists = []
    for split, own in tables.items():
        (folder / f"{split}.txt").write_text("\n".join(row["path"] for row in own))
        lists += ["--split-list", f"{split}={folder / split}.txt"]
    halves = [written(folder / f"half{at}.csv", rows[at::2]) for at in (0, 1)]
    yield "two tables and lists", [*halves, *lists, *images]

    pairs = [a | {"second": b["path"]} for a, b in zip(rows[::2], rows[1::2], strict=False)]
    views = ["--images", "first={path}", "--images", "second={second}"]
    yield "named views", [written(folder / "pairs.csv", pairs), *views]

    whole = [written(folder / "whole.csv", rows), "--id", "path", "--embeddings"]
    vectors = np.random.default_rng(0).standard_normal((len(rows), WIDTH), np.float32)
    np.save(folder / "embeddings.npy", vectors)
    yield "embeddings, .npy", [*whole, str(folder / "embeddings.npy")]

    column = pa.FixedSizeListArray.from_arrays(vectors.ravel(), WIDTH)
    table = pa.table({"path": [row["path"] for row in rows], "embedding": column})
    write_table(table, folder / "embeddings.parquet")
    yield "embeddings, Parquet", [*whole, str(folder / "embeddings.parquet")]


def measure_forms(tables: dict[str, list[Row]], folder: Path) -> list[Measurement]:
    folder.mkdir()
    concepts = (name for name in tables["train"][0] if name not in ("img_name", "label", "path"))
    common = ["--label", "label", "--concepts", ",".join(concepts), "--out", str(folder / "data")]
    found = []
    for form, arguments in forms(tables, folder):
        found.append(measure(form, sum(map(len, tables.values())), [*arguments, *common]))
        print(found[-1], flush=True)
        shutil.rmtree(folder / "data")
    return found


def measure(form: str, images: int, arguments: list[str]) -> Measurement:
    """Run the import, sampling the resident memory of it and of all that it starts."""
    start, peak = time.perf_counter(), 0
    process = psutil.Popen(
        [sys.executable, "-c", COMMAND, *arguments], cwd=ROOT, stdout=subprocess.DEVNULL
    )
    while process.poll() is None:
        with suppress(psutil.NoSuchProcess):
            family = [process, *process.children(recursive=True)]
            peak = max(peak, sum(member.memory_info().rss for member in family))
        time.sleep(0.05)
    if process.returncode:
        sys.exit("The import failed.")
    return Measurement(form, images, time.perf_counter() - start, peak)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--times", type=int, default=10, help="how many times larger to go")
    parser.add_argument("--rows", type=int, help="use only this many rows of each table")
    arguments = parser.parse_args()
    if not (data := os.environ.get("CBM_TUNE_DATA")):
        parser.error("set CBM_TUNE_DATA to the folder that holds wbcatt/")

    tables = read_tables(Path(data).resolve() / "wbcatt", arguments.rows)
    with tempfile.TemporaryDirectory() as name:
        scratch = Path(name)
        small = measure_forms(tables, scratch / "small")
        larger = {key: multiplied(rows, arguments.times, scratch) for key, rows in tables.items()}
        large = measure_forms(larger, scratch / "large")
    for one, other in zip(small, large, strict=True):
        ratio = other.seconds / one.seconds
        print(f"{one.form}: {arguments.times} times the views took {ratio:.1f} times as long.")


if __name__ == "__main__":
    main()
