"""What `compare` finds, and its text."""

import math
from dataclasses import dataclass

from cbmtune.cbm.evaluation.scoring import sign_of
from cbmtune.datasets.words import printable
from cbmtune.tuning.outputs.text import counted, score_text, text_table


@dataclass(frozen=True)
class Difference:
    a: float
    b: float
    interval: tuple[float, float] = (math.nan, math.nan)
    """The paired 95% interval of `difference`, or NaN where the data cannot support one."""

    @property
    def difference(self) -> float:
        return self.b - self.a


@dataclass(frozen=True)
class Compared:
    a: str
    b: str
    subjects: int
    scores: dict[str, Difference]
    """By metric. For two runs the first is `corrected_<metric>`, and the rest are fold means."""
    notes: list[str]

    def __str__(self) -> str:
        rows = [["", "A", "B", "B - A", "95% interval", ""]]
        for name, own in self.scores.items():
            low, high = own.interval
            lower_wins = sign_of(name.removeprefix("corrected_").removeprefix("intervened_")) < 0
            better = "" if not (low > 0 or high < 0) else "AB"[(low > 0) != lower_wins]
            rows.append(
                [
                    *(name, score_text(own.a), score_text(own.b)),
                    "-" if math.isnan(own.difference) else f"{own.difference:+.3f}",
                    "-" if math.isnan(low) else f"{low:+.3f} to {high:+.3f}",
                    better and f"{better} is better",
                ]
            )
        head = f"A is {self.a}, and B is {self.b}, on the same {counted(self.subjects, 'subject')}."
        return "\n".join([head, "", text_table(rows), "", *map(printable, self.notes)])
