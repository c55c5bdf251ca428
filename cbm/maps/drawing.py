"""Concept maps drawn on a subject's images, as files."""

import io
import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import count
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw, ImageFont

from cbmtune.cbm.evaluation.metrics import Array
from cbmtune.cbm.maps.attribution import SIZE, concept_maps, require_maps
from cbmtune.cbm.saved.card import Card
from cbmtune.cbm.saved.model import Model
from cbmtune.cbm.saved.subject_views import SubjectViews
from cbmtune.cluster.storage.paths import resolve_output
from cbmtune.cluster.storage.uris import Store, open_store
from cbmtune.datasets.images.preparation import WHOLE, Placement, Region, placements, within
from cbmtune.datasets.importing.cohort import Source
from cbmtune.datasets.schema import Concept
from cbmtune.datasets.words import is_yes_or_no, normalise

OVERVIEW = "overview"
_LONGEST_SIDE, _TILE, _TILES_ACROSS = 2048, 256, 4
_OPACITY, _SHADE = 0.7, 0.55


@dataclass(frozen=True)
class Picture:
    """An image to draw on, and where each of its views lies in it."""

    name: str
    image: Image.Image
    views: Sequence[Placement]


def maps_folder(card: Card, place: str | Path) -> Store:
    require_maps(card)
    return open_store(resolve_output(str(place)))


def original_pictures(card: Card, sources: Sequence[Source]) -> Iterator[Picture]:
    """Each frame that the model reads, upright and with square pixels. Embeddings have none."""
    for source in () if card.embeddings else sources:
        frames = list(placements(source.image, source.masks, card.preparation))
        for number, (frame, views) in enumerate(frames, 1):
            width, height = frame.image.size
            size = np.array([width * max(1, 1 / frame.aspect), height * max(1, frame.aspect)])
            size = np.ceil(size * min(1, _LONGEST_SIDE / size.max())).astype(int)
            name = source.image.path.stem + (f"-{number}" if len(frames) > 1 else "")
            yield Picture(name, frame.image.resize((size[0], size[1])), views)


def stored_pictures(views: Array) -> Iterator[Picture]:
    """For imported square views [V, S, S, 3], whose originals are not at hand."""
    for number, view in enumerate(views, 1):
        yield Picture(f"view-{number}", Image.fromarray(view), [Placement(WHOLE, WHOLE)])


@dataclass(frozen=True)
class Canvas:
    """A picture with the maps [V, K, SIZE, SIZE] of its views, which go up to 1."""

    picture: Picture
    maps: Array
    seen: Array
    """[H, W] where the model looks."""

    @cached_property
    def ground(self) -> Image.Image:
        shade = np.where(self.seen, 1, _SHADE)[..., None]
        return Image.fromarray((np.asarray(self.picture.image.convert("RGB")) * shade).astype("u1"))

    def with_map(self, column: int) -> Image.Image:
        views, drawn = zip(self.picture.views, self.maps, strict=False), self.ground.copy()
        spread = [_spread(own[column], view.square, drawn.size) for view, own in views]
        layer = heat(np.max([np.zeros(self.seen.shape), *spread], 0) * self.seen)
        drawn.paste(layer, mask=layer)
        return drawn


def canvases(
    model: Model, pixels: SubjectViews, predicted: Array, pictures: Iterable[Picture]
) -> Iterator[Canvas]:
    """A map is as strong as its `predicted` [K] probability, so an absent finding stays faint."""
    card, maps = model.card, concept_maps(model, pixels)
    weights = _weights(card, predicted)
    weights /= np.maximum((maps * np.sign(weights)[:, None, None]).max((0, 2, 3)), 1e-12)
    maps = maps[: 1 if card.config.fusion == "first" else None] * weights[:, None, None]
    rim = 0 if card.config.silhouette else (1 - 1 / card.config.zoom) / 2
    for picture in pictures:
        own, maps = maps[: len(picture.views)], maps[len(picture.views) :]
        size = picture.image.size
        seen = np.zeros(size[::-1], bool)
        for view in picture.views[: len(own)]:
            centre = within(view.square, (rim, rim, 1 - rim, 1 - rim), (1, 1))
            seen |= _inside(view.kept, size) & _inside(centre, size)
        yield Canvas(picture, own, seen)


def write_maps(
    model: Model, pixels: SubjectViews, pictures: Iterable[Picture], folder: Store, prefix: str = ""
) -> None:
    """For each picture, a folder with a file for each concept and an overview of them all."""
    ensemble = model.encode_subjects([pixels], variables=model.missing_variables)
    predicted, folders = ensemble.predict().concepts[0], FileNames()
    for canvas in canvases(model, pixels, predicted, pictures):
        place, files = prefix + folders.add(canvas.picture.name), FileNames()
        tiles, overview = [("", _tile(canvas.ground))], files.add(OVERVIEW)
        for name, caption, column in _shown(model.card, predicted):
            drawn = canvas.with_map(column)
            folder.write(f"{place}/{files.add(name)}.png", png(drawn))
            tiles.append((f"{name}\n{caption}", _tile(drawn)))
        folder.write(f"{place}/{overview}.png", png(_sheet(tiles)))


def heat(strength: Array) -> Image.Image:
    """A layer that is clear at 0, and goes through red to yellow at 1."""
    level = strength.clip(0, 1)
    colours = np.ones_like(level), level**2, np.zeros_like(level), _OPACITY * level
    return Image.fromarray((255 * np.stack(colours, -1)).astype(np.uint8))


class FileNames:
    """Gives users' words as names that are safe and distinct on any file system."""

    def __init__(self) -> None:
        self.taken: set[str] = set()

    def add(self, words: str) -> str:
        safe = re.sub(r"[^\w=+-]+", "_", words).encode()[:150].decode(errors="ignore") or "_"
        names = (f"{safe}~{number}" if number > 1 else safe for number in count(1))
        name = next(name for name in names if name.casefold() not in self.taken)
        self.taken.add(name.casefold())
        return name


def is_two_sided(concept: Concept) -> bool:
    """Whether it is binary, and each value is something to see, as with sharp and indistinct."""
    return concept.kind == "binary" and not is_yes_or_no(map(normalise, concept.values))


def _weights(card: Card, predicted: Array) -> Array:
    """[K] each value's probability, and 1 for a continuous concept.

    It is negative where a two-sided concept has its first value, whose map is the opposite one.
    """
    weights = predicted.astype(np.float32)
    for concept, columns in zip(card.meaning.concepts, card.meaning.slices, strict=True):
        if concept.kind == "continuous":
            weights[columns] = 1
        elif concept.kind == "categorical":
            weights[columns] /= max(weights[columns].sum(), 1e-30)
        elif is_two_sided(concept) and weights[columns.start] <= 0.5:
            weights[columns] -= 1
    return weights


def _shown(card: Card, predicted: Array) -> Iterator[tuple[str, str, int]]:
    """Each concept's name, caption and column."""
    weights = _weights(card, predicted)
    for concept, columns in zip(card.meaning.concepts, card.meaning.slices, strict=True):
        column = columns.start + (top := int(predicted[columns].argmax()))
        if concept.kind == "continuous":
            yield concept.name, f"{predicted[column]:.4g}", column
        else:
            word = concept.values[int(weights[column] >= 0) if concept.kind == "binary" else top]
            yield concept.name, f"p({word}) = {abs(weights[column]):.2f}", column


def _inside(region: Region, size: tuple[int, int]) -> Array:
    x, y = ((np.arange(side) + 0.5) / side for side in size)
    left, top, right, bottom = region
    return np.outer((top <= y) & (y < bottom), (left <= x) & (x < right))


def _spread(values: Array, square: Region, size: tuple[int, int]) -> Array:
    """[H, W] a map laid over its square's place in a picture of this size."""
    left, top, right, bottom = square
    whole = np.array([-left, -top, 1 - left, 1 - top]) / ([right - left, bottom - top] * 2) * SIZE
    image, bilinear = Image.fromarray(values), Image.Resampling.BILINEAR
    return np.asarray(image.transform(size, Image.Transform.EXTENT, whole.tolist(), bilinear))


def _tile(image: Image.Image) -> Image.Image:
    scale = _TILE / max(image.size)
    return image.resize((max(1, round(image.width * scale)), max(1, round(image.height * scale))))


def _sheet(tiles: Sequence[tuple[str, Image.Image]]) -> Image.Image:
    width, height = _TILE + 8, tiles[0][1].height + 48
    across = min(len(tiles), _TILES_ACROSS)
    sheet = Image.new("RGB", (across * width + 8, -(-len(tiles) // across) * height), "white")
    for at, (caption, tile) in enumerate(tiles):
        cell = Image.new("RGB", (_TILE, height), "white")
        ImageDraw.Draw(cell).text((0, 4), caption, "black", ImageFont.load_default(14))
        cell.paste(tile, (0, 42))
        sheet.paste(cell, (8 + at % across * width, at // across * height))
    return sheet


def png(image: Image.Image) -> bytes:
    image.save(file := io.BytesIO(), "PNG", compress_level=1)
    return file.getvalue()
