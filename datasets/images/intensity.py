"""From values of more than 8 bits to grey levels, on one scale for a whole data set."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np
from PIL import Image

from cbmtune.datasets.images.frames import evenly_spaced
from cbmtune.datasets.images.readers.base import EIGHT_BIT, VOLUME, ImageReader, Values, Window

Scale = tuple[float, float]
"""The values that become black and white."""
Scales = Mapping[str, Scale | None]
"""The scale of each kind of file, or None where each file is scaled by itself."""
WindowOption = tuple[float, float] | Literal["image", "dataset"] | None

_NO_ABSOLUTE_SCALE = frozenset(
    {"MR", "US", "IVUS", "NM", "CR", "DX", "MG", "IO", "PX", "XA", "RF", "OPT", EIGHT_BIT}
)
"""DICOM modalities whose values follow the machine's gain or the exposure."""
_GAINS_DIFFER = 3


@dataclass(frozen=True, slots=True)
class Reading:
    """What one file says about the scale: the window that it asks for, and the values in it."""

    kind: str
    window: Scale | None = None
    extremes: Scale | None = None
    bulk: Scale | None = None
    """The range without the brightest and darkest thousandth, which may be faulty pixels."""


def take_reading(scan: ImageReader, frames: int, option: WindowOption) -> Reading:
    if scan.kind == EIGHT_BIT or (option != "dataset" and (option or _scaled_alone(scan.kind))):
        return Reading(scan.kind)
    if option != "dataset" and (window := scan.window(scan.total // 2)):
        return Reading(scan.kind, window=(window.low, window.high))
    values = _finite(list(scan.frames(evenly_spaced(range(scan.total), frames))))
    low, high = np.quantile(values[:: 1 + len(values) // 100_000], [0.001, 0.999]).tolist()
    return Reading(scan.kind, None, (float(values.min()), float(values.max())), (low, high))


def choose_scale(readings: Sequence[Reading], option: WindowOption) -> tuple[Scale | None, str]:
    """The scale for files of one kind, and where it comes from."""
    kind = readings[0].kind
    if kind == EIGHT_BIT or option == "image" or (not option and _scaled_alone(kind)):
        return None, "each file by its own window or range"
    if isinstance(option, tuple):
        window = Window.around(*option)
        return (window.low, window.high), "--window"
    if windows := Counter(each.window for each in readings if each.window):
        commonest, count = windows.most_common(1)[0]
        if len(windows) == 1:
            return commonest, "the files' window"
        if count > windows.total() / 2:
            return commonest, f"the commonest of {len(windows):,} windows"
        lows, highs = np.array(list(windows.elements())).T
        return _span(lows, highs, lows, highs), f"the span of {len(windows):,} windows"
    least, most = np.array([each.extremes for each in readings]).T
    lows, highs = np.array([each.bulk for each in readings]).T
    # NIfTI names no modality. MR is never negative, and its gain differs from scan to scan.
    faint, bright = np.quantile(highs, [0.1, 0.9])
    starts_at_zero = least.min() >= 0 and (lows <= highs / 20).all()
    if kind == VOLUME and not option and starts_at_zero and bright > _GAINS_DIFFER * faint:
        return None, "each volume by its own range, since their gains differ as in MR"
    return _span(least, most, lows, highs), "the range of the values"


def scale_of(kind: str, scales: Scales, option: WindowOption, has_window: bool) -> Scale | None:
    """The scale for a file, which may be of a kind that the training data did not have."""
    if kind in scales:
        return scales[kind]
    if isinstance(option, tuple) and kind != EIGHT_BIT:
        return choose_scale([Reading(kind)], option)[0]
    is_alone = option == "image" or has_window or _scaled_alone(kind)
    if kind in ("", EIGHT_BIT) or (is_alone and not any(scales.values())):
        return None
    raise ValueError(
        f"a {kind} image, and the training images were {' and '.join(scales) or '8-bit'}, so "
        "its values have no known brightness. Save it in the way that they were saved"
    )


def own_range(frames: Sequence[Image.Image | Values]) -> Window:
    values = _finite(frames)
    return Window(float(values.min()), float(values.max()))


def grey_levels(values: Values, window: Window, inverted: bool) -> Image.Image:
    """Values that are not numbers turn black."""
    values = np.nan_to_num(values.astype(np.float32), nan=window.low)
    if window.curve:
        shares = window.curve(values)
    else:
        shares = (values.clip(window.low, window.high) - window.low) / (
            window.high - window.low or 1
        )
    levels = (255 * shares.clip(0, 1)).round().astype(np.uint8)
    return Image.fromarray(255 - levels if inverted else levels)


def _scaled_alone(kind: str) -> bool:
    return kind in _NO_ABSOLUTE_SCALE


def _finite(frames: Sequence[Image.Image | Values]) -> Values:
    values = np.concatenate([np.asarray(frame).ravel() for frame in frames])
    values = values[np.isfinite(values)]
    return values if len(values) else np.zeros(1)


def _span(least: Values, most: Values, lows: Values, highs: Values) -> Scale:
    """The files' whole range, less any extreme that would squeeze all the others together."""
    odd = len(lows) // 50 + (len(lows) >= 8)
    low, high = np.sort(lows)[odd], np.sort(highs)[-1 - odd]
    reach = (high - low) or np.inf
    ends = np.concatenate([least, most, lows, highs])
    usual = ends[(ends >= low - reach) & (ends <= high + reach)]
    return float(usual.min()), float(usual.max())
