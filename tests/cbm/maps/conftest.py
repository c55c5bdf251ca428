"""Drawn images whose findings lie in known places."""

from types import SimpleNamespace

import numpy as np
import pytest
from PIL import Image
from torch import nn

import cbmtune
from cbmtune.cbm.encoders.pretrained import Pretrained
from cbmtune.cbm.saved.refit import refit
from cbmtune.datasets.dataset import open_dataset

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


@pytest.fixture(scope="session")
def fit(configure, drawn):
    def train(encoder="tiny", **settings):
        usual = {"size": 32, "epochs": 15, "batch": 16, "lr": 1e-2, "alpha": 10, "fusion": "mean"}
        config = configure(**usual | {"concept_layers": "none"} | settings)
        return refit(
            config, drawn.dataset, Pretrained(architecture=encoder), 0, precision="float32"
        )

    return train


class Colours(nn.Module):
    """A user's own encoder, which turns its input and is blind to grey and to black padding."""

    def forward(self, views):
        return (views - views.mean(1, keepdim=True)).rot90(1, (2, 3)).relu().mean((2, 3))


@pytest.fixture(scope="session")
def fit_colours(fit):
    def train(**settings):
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr("cbmtune.cbm.encoders.backbones.build_encoder", lambda _: Colours())
            return fit("lab:colours", standardise=True, **settings)

    return train
