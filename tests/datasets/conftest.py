import csv
import io
import itertools

import numpy as np
import pytest
from hypothesis import HealthCheck, settings
from PIL import Image

from cbmtune.datasets.api import import_data
from cbmtune.datasets.dataset import open_dataset

settings.register_profile(
    "datasets", derandomize=True, deadline=None, database=None, suppress_health_check=HealthCheck
)


@pytest.fixture(autouse=True)
def own_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("CBM_TUNE_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"


class Study:
    """A folder in which a test lays out images and tables, and imports them."""

    def __init__(self, folder):
        self.folder = folder
        self.numbers = itertools.count()

    def image(self, name, seed=None, shape=(12, 12, 3)):
        """Write noise, the same for the same seed, and return its pixels."""
        seed = 10_000 + next(self.numbers) if seed is None else seed
        pixels = np.random.default_rng(seed).integers(0, 256, shape, np.uint8)
        self.save(name, Image.fromarray(pixels))
        return pixels

    def save(self, name, image, **options):
        path = self.folder / name
        path.parent.mkdir(parents=True, exist_ok=True)
        image.save(path, **options)
        return path

    def dicom(self, name, pixels, colours="MONOCHROME2", syntax=None, **header):
        from pydicom import Dataset, FileMetaDataset, uid

        file = Dataset()
        file.file_meta = FileMetaDataset()
        file.SOPClassUID, file.SOPInstanceUID = uid.SecondaryCaptureImageStorage, "1.2.3"
        file.PatientName = "Doe^Jane"
        file.set_pixel_data(pixels, colours, 8 * pixels.itemsize)
        file.update(header)
        file.file_meta.TransferSyntaxUID = syntax or file.file_meta.TransferSyntaxUID
        file.save_as(self.folder / name, enforce_file_format=True)
        return self.folder / name

    def files(self, write, count=2, **options):
        """Import subjects 0, 1 and so on, whose files `write(name, number)` makes."""
        self.table([["id", "y", "c"], *([n, n % 2, n % 2] for n in range(count))])
        for number in range(count):
            write(f"{number}.img", number)
        return self.load(**{"images": "{id}.img"} | options)

    def table(self, rows, name="table.csv", **dialect):
        csv.writer(text := io.StringIO(), **dialect).writerows(rows)
        (self.folder / name).write_text(text.getvalue(), newline="")
        return self.folder / name

    def columns(self, **columns):
        """A table with these columns, and defaults for id, y and c, with an image per id."""
        count = len(next(iter(columns.values())))
        alternating = [("no", "yes")[row % 2] for row in range(count)]
        columns = {"id": range(1, count + 1), "y": alternating, "c": alternating} | columns
        for name in columns["id"]:
            if name != "" and not (self.folder / f"{name}.png").exists():
                self.image(f"{name}.png")
        return self.table([list(columns), *zip(*columns.values(), strict=True)])

    def run(self, source=None, **options):
        defaults = {"images": "{id}.png", "id": "id", "label": "y", "concepts": ["c"]}
        defaults["out"] = self.folder.parent / f"data{next(self.numbers)}"
        return import_data(source or self.folder / "table.csv", **defaults | options)

    def load(self, source=None, **options):
        return open_dataset(self.run(source, **options).uri, "all")

    def findings(self, source=None, **options):
        return {each.kind: each.cases for each in self.run(source, **options).audit.findings}


@pytest.fixture
def study(tmp_path):
    (tmp_path / "study").mkdir()
    return Study(tmp_path / "study")
