from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from PIL import Image

import cbmtune
from cbmtune.cbm.config import complete
from cbmtune.cbm.encoders.pretrained import Pretrained
from cbmtune.cbm.training.batches import Member
from cbmtune.cbm.training.features import FeatureCache
from cbmtune.cbm.training.stack import Stack
from cbmtune.datasets.dataset import BUILTIN, open_dataset
from cbmtune.datasets.schema import Concept

TINY = Pretrained(architecture="tiny")


@pytest.fixture(scope="session")
def digits():
    torch.set_num_threads(1)
    return open_dataset(BUILTIN)


@pytest.fixture(scope="session")
def measured_digits(digits):
    """The built-in data with a continuous concept: a subject's ink, in units far from 0 and 1."""
    ink = np.add.reduceat(digits.pixels(8).mean((1, 2, 3)), digits.offsets[:-1])
    ink = 1000 + 10 * ink / np.diff(digits.offsets)
    ink[::17] = np.nan
    concepts = (*digits.schema.concepts, Concept(name="ink", kind="continuous"))
    return replace(
        digits,
        schema=digits.schema.model_copy(update={"concepts": concepts}),
        concepts=np.column_stack([digits.concepts, ink]).astype(np.float32),
    )


@pytest.fixture(scope="session")
def clinical_digits(digits):
    """The built-in data with labels that follow an age in days, beside a site that says nothing."""
    random = np.random.default_rng(0)
    age = random.uniform(7000, 30000, len(digits))
    variables = np.column_stack([age, np.eye(4)[random.integers(3, size=len(digits))]])
    variables[::19, 0] = variables[5::23, 1:] = np.nan
    named = Concept(name="age", kind="continuous")
    site = Concept(name="site", kind="categorical", values=tuple("ABCD"))
    return replace(
        digits,
        schema=digits.schema.model_copy(update={"variables": (named, site)}),
        labels=(age + random.normal(0, 2000, len(digits)) > 18000).astype(int),
        variables=variables.astype(np.float32),
    )


@pytest.fixture(scope="session")
def lopsided_digits(digits):
    """The built-in data with two views to a subject, except for two with 70 and one with 20."""
    counts = np.full(len(digits), 2)
    counts[[3, 50, 9]] = 70, 70, 20
    counts[-1] += digits.offsets[-1] - counts.sum()
    return replace(digits, offsets=np.cumsum([0, *counts]))


@pytest.fixture(scope="session")
def configure():
    small = {"encoder": "tiny", "size": 8, "concept_layers": "32", "lr": 3e-3, "concept_lr": 3e-3}
    return lambda **settings: complete(small | settings, 2)


@pytest.fixture
def stack_of(digits):
    """A stack from (configuration, number of training subjects) pairs."""

    def build(*pairs, dataset=digits, precision="float32", device="cpu", pretrained=TINY):
        members = [Member(config, np.arange(count), (0, count)) for config, count in pairs]
        inputs = FeatureCache(dataset, precision, torch.device(device))
        return Stack.on_views(members, members[0].config.stages[0], inputs, pretrained)

    return build


COLOURS = {"red": (255, 0, 0), "green": (0, 255, 0)}


def paint(path, size, side, seed=0, **centres):
    """Grey noise, with a square of each named colour about its (x, y)."""
    pixels = np.random.default_rng(seed).normal(110, 8, (size[1], size[0], 1)).repeat(3, 2)
    for name, (x, y) in centres.items():
        pixels[y - side // 2 : y + side // 2, x - side // 2 : x + side // 2] = COLOURS[name]
    Image.fromarray(pixels.astype(np.uint8)).save(path)
    return path


@pytest.fixture(scope="session")
def drawn(tmp_path_factory):
    """Subjects of two views. Either view may have a red and a green square; the red is masked."""
    folder, random = tmp_path_factory.mktemp("drawn"), np.random.default_rng(0)
    lines, places = ["case,label,red,green"], []
    for n in range(120):
        cells = random.permutation(32)[:2]
        has = {"red": n % 2, "green": n // 2 % 2}
        own = {
            name: (cell // 16, 7 + 6 * (cell % 4), 7 + 6 * (cell // 4 % 4))
            for name, cell in zip(has, cells, strict=True)
            if has[name]
        }
        for view in range(2):
            centres = {name: (x, y) for name, (at, x, y) in own.items() if at == view}
            path = paint(folder / f"s{n}_{view}.png", (32, 32), 6, 2 * n + view, **centres)
            red = (np.asarray(Image.open(path)) == COLOURS["red"]).all(2)
            Image.fromarray(red).save(folder / f"mask-s{n}_{view}.png")
        lines.append(f"s{n},{('no', 'yes')[n % 2]},{has['red']},{has['green']}")
        places.append(own)
    (folder / "table.csv").write_text("\n".join(lines))
    options = {"id": "case", "label": "label", "concepts": list(COLOURS), "size": 32}
    patterns = {"images": "{case}_*.png", "mask": "mask-{case}_*.png", "cut": False}
    uri = cbmtune.import_data(folder / "table.csv", out=folder / "data", **options | patterns).uri
    dataset = open_dataset(uri)
    places = [places[int(name[1:])] for name in dataset.ids]
    return SimpleNamespace(dataset=dataset, places=places, folder=folder, paint=paint)
