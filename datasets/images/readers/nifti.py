"""NIfTI volumes, as slices that lie the way a radiologist sees them."""

import gzip
import math
from collections.abc import Iterator, Sequence
from typing import Any, BinaryIO

import numpy as np
from PIL import Image, UnidentifiedImageError

from cbmtune.cluster.errors import UserError
from cbmtune.datasets.images.frames import check_size
from cbmtune.datasets.images.readers.base import VOLUME, ImageReader, Values

try:
    import nibabel
except ImportError:
    raise UserError("NIfTI files need an extra: pip install '.[nifti]'") from None

MAX_VOXELS = 1_000_000_000
_THICK = 1.25


class Nifti(ImageReader):
    """The slices are axial, unless the volume was clearly acquired in another plane."""

    def __init__(self, stream: BinaryIO) -> None:
        is_zipped = stream.read(2) == b"\x1f\x8b"
        stream.seek(0)
        plain: Any = gzip.GzipFile(fileobj=stream) if is_zipped else stream
        start = plain.read(348)
        plain.seek(0)
        if start[344:347] != b"n+1" and start[4:7] != b"n+2":
            raise UnidentifiedImageError
        version: Any = nibabel.Nifti2Image if start[4:7] == b"n+2" else nibabel.Nifti1Image
        self.volume = volume = version.from_stream(plain)
        if (count := math.prod(volume.shape[3:])) > 1:
            raise ValueError(f"{count} volumes in one file. Save each as a file of its own")
        if math.prod(volume.shape) > MAX_VOXELS:
            raise ValueError(f"larger than the limit of {MAX_VOXELS:,} voxels")
        self.shape = (*volume.shape, 1, 1)[:3]
        self.turn = nibabel.io_orientation(volume.affine)
        order = np.argsort(self.turn[:, 0])  # The file's axes that run right, forwards and up.
        sides = np.take(self.shape, order)
        spacings = np.take((*volume.header.get_zooms(), 1, 1)[:3], order)
        thickness = np.where(sides == 1, np.inf, spacings) * (1, 1, _THICK)
        self.axis = int(thickness.argmax())
        check_size(*np.delete(sides, self.axis).tolist())
        wide, tall = np.delete(spacings, self.axis).tolist()
        self.total, self.aspect = int(sides[self.axis]), tall / wide if wide * tall > 0 else 1
        is_scaled = (volume.dataobj.slope, volume.dataobj.inter) != (1, 0)
        self.kind = VOLUME if is_scaled or volume.get_data_dtype() != np.uint8 else ""

    def frames(self, indices: Sequence[int]) -> Iterator[Image.Image | Values]:
        voxels = np.asanyarray(self.volume.dataobj).reshape(self.shape)
        slices = np.moveaxis(nibabel.apply_orientation(voxels, self.turn), self.axis, 0)
        for index in indices:
            values = np.ascontiguousarray(slices[index].T[::-1, ::-1])
            yield values if self.kind else Image.fromarray(values)
