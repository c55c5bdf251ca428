"""A contact sheet: some subjects of each class, with their views as a model sees them."""

from itertools import chain, zip_longest

import numpy as np
from PIL import Image, ImageDraw, ImageFont

from cbmtune.datasets.dataset import Dataset

_MOST_VIEWS = 48
_MOST_PER_SUBJECT = 4
_ACROSS = 8
_GAP = 8
_CAPTION = 32
_PAPER, _INK = "#f4f4f4", "#202020"


def contact_sheet(dataset: Dataset, size: int) -> Image.Image:
    dataset.require_images("A contact sheet")
    subjects = _pick(dataset)
    views = {
        subject: range(dataset.offsets[subject], dataset.offsets[subject + 1])
        for subject in subjects
    }
    shown = [(subject, view) for subject in subjects for view in views[subject][:_MOST_PER_SUBJECT]]
    rows = np.sort([view for _, view in shown])
    pixels = dict(zip(rows.tolist(), dataset.sample(rows, size), strict=True))

    width, height = size + _GAP, size + _CAPTION + _GAP
    down = -(-len(shown) // _ACROSS)
    sheet = Image.new("RGB", (_ACROSS * width + _GAP, down * height + _GAP), _PAPER)
    draw = ImageDraw.Draw(sheet)
    draw.font = ImageFont.load_default(12)
    for at, (subject, view) in enumerate(shown):
        x, y = _GAP + at % _ACROSS * width, _GAP + at // _ACROSS * height
        sheet.paste(Image.fromarray(pixels[view]), (x, y))
        own = views[subject]
        which = f"  {own.index(view) + 1}/{len(own)}" if len(own) > 1 else ""
        lines = dataset.schema.classes[dataset.labels[subject]], f"{dataset.ids[subject]}{which}"
        for line, text in enumerate(lines):
            draw.text((x, y + size + 2 + 14 * line), _fitted(draw, text, size), _INK)
    return sheet


def _pick(dataset: Dataset) -> list[int]:
    """Subjects from each class in turn until the sheet is full, then sorted by class."""
    shuffled = np.random.default_rng(0).permutation(len(dataset))
    by_class = (
        shuffled[dataset.labels[shuffled] == c][:_MOST_VIEWS] for c in np.unique(dataset.labels)
    )
    in_turn = [int(each) for each in chain(*zip_longest(*by_class)) if each is not None]
    tiles = np.minimum(np.diff(dataset.offsets)[in_turn], _MOST_PER_SUBJECT)
    picked = in_turn[: int((np.cumsum(tiles) <= _MOST_VIEWS).sum())]
    return sorted(picked, key=lambda subject: (dataset.labels[subject], subject))


def _fitted(draw: ImageDraw.ImageDraw, text: str, width: int) -> str:
    """As much of the text's end as fits, since paths and ids differ at their ends."""
    kept = text[-80:]
    while len(kept) > 1 and draw.textlength(kept if kept == text else f"...{kept}") > width:
        kept = kept[1:]
    return kept if kept == text else f"...{kept}"
