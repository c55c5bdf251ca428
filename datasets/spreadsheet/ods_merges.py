"""The merged cells of an OpenDocument spreadsheet, which the workbook reader does not report."""

import io
import zipfile
from xml.etree import ElementTree

Merge = tuple[tuple[int, int], tuple[int, int]]
"""The row and column of its first cell, and of its last."""

_TABLE = "{urn:oasis:names:tc:opendocument:xmlns:table:1.0}"


def ods_merges(content: bytes) -> dict[str, list[Merge]]:
    """The cells that are merged over several rows, in each sheet."""
    with zipfile.ZipFile(io.BytesIO(content)) as archive:
        document = archive.read("content.xml")
    if b"number-rows-spanned" not in document:
        return {}
    merges: dict[str, list[Merge]] = {}
    for sheet in ElementTree.fromstring(document).iter(f"{_TABLE}table"):
        own, top = merges.setdefault(sheet.get(f"{_TABLE}name", ""), []), 0
        for row in sheet.iter(f"{_TABLE}table-row"):
            column = 0
            for cell in row:
                if (rows := _count(cell, "rows-spanned")) > 1:
                    own.append(((top, column), (top + rows - 1, column)))
                column += _count(cell, "columns-repeated")
            top += _count(row, "rows-repeated")
    return merges


def _count(element: ElementTree.Element, what: str) -> int:
    return int(element.get(f"{_TABLE}number-{what}", 1))
