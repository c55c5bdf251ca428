"""DICOM files, classic and enhanced."""

from collections.abc import Iterator, Sequence
from typing import Any, BinaryIO

import numpy as np
from PIL import Image

from cbmtune.cluster.errors import UserError
from cbmtune.datasets.images.frames import check_size
from cbmtune.datasets.images.readers.base import EIGHT_BIT, ImageReader, Values, Window

try:
    from pydicom import Dataset, dcmread
    from pydicom.pixels import processing, utils
except ImportError:
    raise UserError("DICOM files need an extra: pip install '.[dicom]'") from None

_SPACINGS = ("PixelSpacing", "ImagerPixelSpacing", "NominalScannedPixelSpacing", "PixelAspectRatio")
_AIR = -1024


class Dicom(ImageReader):
    def __init__(self, stream: BinaryIO) -> None:
        self.stream = stream
        self.header = header = dcmread(stream, stop_before_pixels=True)
        if "Rows" not in header:
            raise ValueError("a DICOM file that holds no image")
        check_size(header.Columns, header.Rows)
        self.total = int(header.get("NumberOfFrames") or 1)
        self.patient = str(header.get("PatientID") or "")
        self.colours = header.PhotometricInterpretation
        self.inverted = self.colours == "MONOCHROME1"
        measures = self._group("PixelMeasuresSequence", 0)
        spacings = (_numbers(where, name) for where in (measures, header) for name in _SPACINGS)
        tall, wide = next((each for each in spacings if len(each) == 2 and min(each) > 0), (1, 1))
        self.aspect = tall / wide

        rescale = self._rescale(0)
        is_deep = header.BitsAllocated > 8
        if not self.colours.startswith("MONOCHROME"):
            self.kind = "deep colour" if is_deep and self.colours != "PALETTE COLOR" else ""
        elif is_deep or header.get("PixelRepresentation") or rescale != (1, 0):
            self.kind = str(header.get("Modality") or "DICOM")
        elif self.window(0) or self.inverted or abs(self.aspect - 1) > 0.01:
            self.kind = EIGHT_BIT

    def frames(self, indices: Sequence[int]) -> Iterator[Image.Image | Values]:
        for index, values in zip(indices, self.labels(indices), strict=True):
            if self.colours == "PALETTE COLOR":
                shown = processing.apply_color_lut(values, self.header)[..., :3]
                yield Image.fromarray((shown >> 8 * (shown.max() > 255)).astype(np.uint8))
            elif not self.kind:
                yield Image.fromarray(values)
            elif self.header.get("ModalityLUTSequence"):
                yield processing.apply_modality_lut(values, self.header)
            else:
                slope, intercept = self._rescale(index)
                values = values.astype(np.float32) * slope + intercept
                # Scanners pad outside their field of view with values far below that of air.
                yield np.maximum(values, _AIR) if self.kind == "CT" else values

    def labels(self, indices: Sequence[int]) -> Iterator[Values]:
        self.stream.seek(0)
        is_deflated = self.header.file_meta.TransferSyntaxUID.is_deflated
        source = dcmread(self.stream) if is_deflated else self.stream
        return iter(utils.iter_pixels(source, indices=indices))

    def window(self, index: int) -> Window | None:
        where = self._group("FrameVOILUTSequence", index)
        centres, widths = _numbers(where, "WindowCenter"), _numbers(where, "WindowWidth")
        if tables := where.get("VOILUTSequence"):
            entries, first, bits = tables[0].LUTDescriptor
            last = first + (entries or 2**16) - 1

            def looked_up(values: Values) -> Values:
                levels = processing.apply_voi(values.round().astype(int), where)
                return np.asarray(levels / (2.0**bits - 1))

            return Window(first, last, looked_up)
        if not (centres and widths and widths[0] > 0):
            return None
        centre, width, function = centres[0], widths[0], where.get("VOILUTFunction")
        if function not in ("SIGMOID", "LINEAR_EXACT"):
            return Window.around(centre, width)

        def sigmoid(values: Values) -> Values:
            return np.asarray(0.5 + np.tanh(2 * (values - centre) / width) / 2)

        curve = sigmoid if function == "SIGMOID" else None
        return Window(centre - width / 2, centre + width / 2, curve)

    def _rescale(self, index: int) -> tuple[float, float]:
        where = self._group("PixelValueTransformationSequence", index)
        slope = _numbers(where, "RescaleSlope") or _numbers(where, "DoseGridScaling") or [1]
        return slope[0] or 1, (_numbers(where, "RescaleIntercept") or [0])[0]

    def _group(self, name: str, index: int) -> Any:
        """Enhanced DICOM keeps a frame's attributes in functional groups (PS3.3 C.7.6.16)."""
        own = list(self.header.get("PerFrameFunctionalGroupsSequence") or ())[index : index + 1]
        shared = self.header.get("SharedFunctionalGroupsSequence") or ()
        return next((each.get(name)[0] for each in (*own, *shared) if each.get(name)), self.header)


def _numbers(where: Dataset, name: str) -> list[float]:
    value = where.get(name)
    return [] if value in (None, "") else [float(each) for each in np.ravel(value)]
