"""Tables in which text stays text, whether a spreadsheet, Markdown or LaTeX reads them."""

import csv
import io
import math
import re
from collections.abc import Iterable, Mapping, Sequence

_PAGE, _CHARACTER, _GAP = 330, 5, 12
"""In points: a line of LaTeX's article class less its indent, a digit, and between two columns."""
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

    Columns that would overrun a page go on in another below. Each repeats the columns up to the
    first one of text, which name the rows.
    """
    widths = [_CHARACTER * max(map(len, column)) + _GAP for column in zip(*rows, strict=True)]
    named = list(range(1 if all(numeric) else list(numeric).index(False) + 1))
    parts = [named.copy()]
    for column in range(len(named), len(widths)):
        if parts[-1] != named and sum(widths[at] for at in (*parts[-1], column)) > _PAGE:
            parts.append(named.copy())
        parts[-1].append(column)

    def tabular(part: list[int]) -> str:
        header, *body = (" & ".join(_latex(row[at]) for at in part) + r" \\" for row in rows)
        columns = "".join("r" if numeric[at] else "l" for at in part)
        lines = [rf"\begin{{tabular}}{{{columns}}}", r"\toprule", header, r"\midrule", *body]
        return "\n".join([*lines, r"\bottomrule", r"\end{tabular}", ""])

    notes = [rf"{{\footnotesize {_latex(note)}}}" + "\n"] if note else []
    return "\\par\\medskip\n".join([*map(tabular, parts), *notes]).encode()


def _markdown(cell: str) -> str:
    return _MARKDOWN.sub(r"\\\g<0>", _one_line(cell))


def _latex(cell: str) -> str:
    pieces = re.split(r"(?<=-)(?=-)", _one_line(cell))  # Two hyphens would become a dash.
    return "{}".join(piece.translate(_LATEX) for piece in pieces)


def _one_line(cell: str) -> str:
    return " ".join(cell.split())
