"""How long WBCAtt takes to import, and how time and memory grow with ten times the images.

    CBM_TUNE_DATA=FOLDER python benchmarks/importing.py

FOLDER holds `wbcatt/`, with its three tables and the images that they name. Each import is timed
as a whole command. The larger set is made of shifted copies, so that no two images are identical.
"""

import argparse
import csv
import os
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import psutil
from PIL import Image, ImageChops

SPLITS = ("train", "val", "test")
COMMAND = "from cbmtune.tuning.cli.data import import_command; import_command()"
ROOT = Path(__file__).resolve().parents[1]

Row = dict[str, str]


@dataclass(frozen=True)
class Measurement:
    images: int
    seconds: float
    peak_bytes: int

    def __str__(self) -> str:
        return f"{self.images:>9,} images {self.seconds:7.1f} s {self.peak_bytes / 1e6:7,.0f} MB"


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


def measure(tables: dict[str, list[Row]], folder: Path) -> Measurement:
    """Run the import, sampling the resident memory of it and of all that it starts."""
    folder.mkdir()
    columns = list(tables["train"][0])
    for split, rows in tables.items():
        with (folder / f"{split}.csv").open("w", newline="") as file:
            writer = csv.DictWriter(file, columns)
            writer.writeheader()
            writer.writerows(rows)
    concepts = ",".join(name for name in columns if name not in ("img_name", "label", "path"))
    arguments = [
        *(f"{split}={folder / split}.csv" for split in tables),
        *("--images", "{path}", "--label", "label", "--concepts", concepts),
        *("--out", str(folder / "data")),
    ]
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
    return Measurement(sum(map(len, tables.values())), time.perf_counter() - start, peak)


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
        print(small := measure(tables, scratch / "small"), flush=True)
        larger = {key: multiplied(rows, arguments.times, scratch) for key, rows in tables.items()}
        print(large := measure(larger, scratch / "large"))
    ratio = large.seconds / small.seconds
    print(f"{arguments.times} times the images took {ratio:.1f} times as long.")


if __name__ == "__main__":
    main()
