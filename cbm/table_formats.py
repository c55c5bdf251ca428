"""Tables in which text stays text, whether a spreadsheet, Markdown or LaTeX reads them."""

import csv
import io
import math
import re
from collections.abc import Iterable, Mapping, Sequence

_PAGE, _CELL, _GAP = 330, 130, 12
"""In points: a line of LaTeX's article class less its indent, a wrapped cell, and a gutter."""
_LINES, _FILLED = 42, 0.7
"""The lines of a table that fit on a page, and how full a wrapped line is at least, on average."""
_WIDTHS = dict.fromkeys(" .,:;'!ijlf-", 3.4) | dict.fromkeys("rst()", 4.0)
_WIDTHS |= dict.fromkeys("0123456789acegoz", 5.0) | dict.fromkeys("bdhknpquvxy_", 5.6)
_WIDTHS |= dict.fromkeys("mM%", 9.2) | {"W": 10.3}
"""In points, of LaTeX's default font. Any other character takes up to 7.8."""
_FORMULA = re.compile(r"'*[=+\-@\t\r]")
_MARKDOWN = re.compile(r"[\\`*_\[\]<>|$~&#@]|:(?=\S)")
_LATEX = str.maketrans(
    {character: f"\\{character}" for character in "&%$#_{}"}
    # After a row's end, `[` and `*` would be read as its options.
    | {character: f"{{{character}}}" for character in "[]*"}
    | {"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}"}
    | {"<": r"\textless{}", ">": r"\textgreater{}", "|": r"\textbar{}", '"': r"\texttt{\char34}"}
    | {"`": r"\textasciigrave{}", "±": r"$\pm$", "−": "$-$", "×": r"$\times$", "–": "--"}
    | {"α": r"$\alpha$", "β": r"$\beta$", "γ": r"$\gamma$", "λ": r"$\lambda$", "μ": r"$\mu$"}
    | {"≤": r"$\leq$", "≥": r"$\geq$"}
)


def to_csv(rows: Iterable[Mapping[str, object]], columns: Sequence[str]) -> bytes:
    """A missing cell is empty, and a number that is not defined says so."""
    writer = csv.writer(text := io.StringIO(), lineterminator="\n")
    writer.writerow(map(_cell, columns))
    writer.writerows([_cell(row.get(column, "")) for column in columns] for row in rows)
    return text.getvalue().encode()


def _cell(value: object) -> object:
    if isinstance(value, float) and math.isnan(value):
        return "NaN"
    if isinstance(value, str) and _FORMULA.match(value):
        return f"'{value}"
    return value


def csv_text(cell: str) -> str:
    """The text that `to_csv` wrote as this cell."""
    return cell.removeprefix("'") if _FORMULA.match(cell) else cell


def to_markdown(rows: Sequence[Sequence[str]], numeric: Sequence[bool], note: str = "") -> bytes:
    """The first row is the header. `numeric` columns are set flush right. `note` follows."""
    cells = [list(map(_markdown, row)) for row in rows]
    cells.insert(1, ["---:" if right else "---" for right in numeric])
    table = "".join(f"| {' | '.join(row)} |\n" for row in cells)
    return (table + f"\n{_markdown(note)}\n" * bool(note)).encode()


def to_latex(rows: Sequence[Sequence[str]], numeric: Sequence[bool], note: str = "") -> bytes:
    """Likewise, as a `tabular` with the rules of the booktabs package.

    Long cells wrap. Columns or rows that would overrun a page go on in another `tabular` below.
    Each repeats the header, and the columns up to the first one of text, which name the rows.
    """
    lengths = [[_length(cell) for cell in row] for row in rows]
    widths = [min(max(column), _CELL) + _GAP for column in zip(*lengths, strict=True)]
    named = 1 if all(numeric) else list(numeric).index(False) + 1

    def tabular(part: list[int], chosen: list[int]) -> str:
        header, *body = (" & ".join(_boxed(rows[n][at]) for at in part) + r" \\" for n in chosen)
        columns = "".join("r" if numeric[at] else "l" for at in part)
        lines = [rf"\begin{{tabular}}{{{columns}}}", r"\toprule", header, r"\midrule", *body]
        return "\n".join([*lines, r"\bottomrule", r"\end{tabular}", ""])

    tables = []
    for part in _pieces(widths, named, _PAGE):
        longest = (max(row[at] for at in part) for row in lengths)
        heights = [1 if each <= _CELL else math.ceil(each / (_FILLED * _CELL)) for each in longest]
        tables += [tabular(part, chosen) for chosen in _pieces(heights, 1, _LINES)]
    notes = [rf"{{\footnotesize {_latex(note)}}}" + "\n"] if note else []
    return "\\par\\medskip\n".join([*tables, *notes]).encode()


def _pieces(sizes: Sequence[float], repeated: int, room: float) -> list[list[int]]:
    """The places of `sizes` in runs that fit `room`. Each starts with the first `repeated`."""
    pieces = [list(range(repeated))]
    for place in range(repeated, len(sizes)):
        if len(pieces[-1]) > repeated and sum(sizes[at] for at in (*pieces[-1], place)) > room:
            pieces.append(list(range(repeated)))
        pieces[-1].append(place)
    return pieces


def _length(cell: str) -> float:
    return sum(_WIDTHS.get(character, 7.8) for character in _one_line(cell))


def _boxed(cell: str) -> str:
    """A long cell as a paragraph, in which a long word such as a path may break too."""
    if _length(cell) <= _CELL:
        return _latex(cell)
    words = (re.findall(r"[^_/:=]{0,15}[_/:=]|.{1,16}", word) for word in cell.split())
    text = " ".join(r"\allowbreak{}".join(map(_latex, pieces)) for pieces in words)
    return rf"\parbox[t]{{{_CELL}pt}}{{\raggedright {text}\strut}}"


def _markdown(cell: str) -> str:
    return _MARKDOWN.sub(r"\\\g<0>", _one_line(cell))


def _latex(cell: str) -> str:
    pieces = re.split(r"(?<=-)(?=-)", _one_line(cell))  # Two hyphens would become a dash.
    return "{}".join(piece.translate(_LATEX) for piece in pieces)


def _one_line(cell: str) -> str:
    return " ".join(cell.split())
