"""The ultrasound preparation of the MVCBM paper, with OpenCV's inpainting for DeepFill."""

import numpy as np
from PIL import Image

from cbmtune.cluster.errors import UserError

try:
    import cv2
except ImportError:
    raise UserError("--ultrasound needs an extra: pip install '.[ultrasound]'") from None

SIDE = 400
_DARK = 6
_COLOURED = 40
_GLARING = 230
_STANDS_OUT = 90


def clean(image: Image.Image) -> tuple[Image.Image, tuple[int, int, int, int]]:
    """The scan in grey with its marks inpainted and its surround black, and the box around it."""
    colour = np.asarray(image.convert("RGB"))
    grey = np.asarray(image.convert("L"))
    left, top, right, bottom = _scan_box(grey)
    inside = np.s_[top:bottom, left:right]

    coloured = np.ptp(colour[inside], axis=2) > _COLOURED
    # A tinted scan is coloured all over, and is no mark.
    coloured &= coloured.mean() < 0.25
    contrast = cv2.morphologyEx(grey[inside], cv2.MORPH_TOPHAT, np.ones((5, 5), np.uint8))
    lettering = (grey[inside] > _GLARING) & (contrast > _STANDS_OUT)
    marks = cv2.dilate((coloured | lettering).astype(np.uint8), np.ones((5, 5), np.uint8))

    cleaned = np.zeros_like(grey)
    cleaned[inside] = cv2.inpaint(grey[inside], marks, 3, cv2.INPAINT_TELEA)
    x, y = (left + right - SIDE) // 2, (top + bottom - SIDE) // 2
    return Image.fromarray(cleaned), (x, y, x + SIDE, y + SIDE)


def equalise(image: Image.Image) -> Image.Image:
    clahe = cv2.createCLAHE(clipLimit=2.0, tileGridSize=(16, 16))
    return Image.fromarray(clahe.apply(np.asarray(image)))


def _scan_box(grey: np.ndarray) -> tuple[int, int, int, int]:
    """The box around the large lit regions. Text and rulers are too thin or small to count."""
    lit = (grey > _DARK).astype(np.uint8)
    solid = cv2.morphologyEx(lit, cv2.MORPH_OPEN, np.ones((9, 9), np.uint8))
    regions = cv2.connectedComponentsWithStats(solid)[2][1:]
    if not len(regions):
        return 0, 0, grey.shape[1], grey.shape[0]
    areas = regions[:, cv2.CC_STAT_AREA]
    x, y, width, height = regions[areas >= areas.max() / 4, :4].T
    return int(x.min()), int(y.min()), int((x + width).max()), int((y + height).max())
