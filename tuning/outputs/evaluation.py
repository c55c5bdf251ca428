"""A saved model's scores on a data set, and what a reader must know beside them."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Protocol

if TYPE_CHECKING:  # The command line imports this module, and must start without NumPy.
    from cbmtune.tuning.stats.intervals import Estimate

MAPS_NOTE = (
    "How often a concept's map peaks in the mask, among subjects that have the concept. “Area” is "
    "the mask's share of the views, and “swapped” is how often another subject's peak lies in it. "
    "A map finds the masked region only as far as it beats both."
)


@dataclass(frozen=True)
class MapScore:
    """`MAPS_NOTE` explains the fields."""

    subjects: int
    peak_in_mask: "Estimate"
    area: float
    swapped: float


@dataclass(frozen=True)
class Scores:
    """With 95% intervals that allow for groups. What is undefined is NaN."""

    subjects: int
    scores: dict[str, "Estimate"]
    rates: dict[str, dict[str, "Estimate"]]
    """Sensitivity and the like, of each class against the rest. Of two, only the positive one."""


@dataclass(frozen=True)
class Evaluation(Scores):
    split: str
    calibrated: bool
    threshold: float | None
    specificity: float
    """The one of `sensitivity_at_specificity`."""
    concepts: dict[str, dict[str, "Estimate"]]
    """The concepts that vary among these subjects."""
    by: dict[str, dict[str, Scores]]
    """For each value of a kept column; "" stands for a missing one."""
    unmatched: list[str]
    """A sentence on each class, concept or value that the model and the data do not share."""
    seen: int
    """The split's subjects with a view that the model was trained on, or a near copy of one."""
    seen_left_out: bool
    """Whether the scores are without those subjects."""
    same_group: int | None
    """Other subjects of a training subject's group. None if the training data is not at hand."""
    unlike: int
    """The subjects that are scored, though `predict` would refuse their masks or views."""
    impurity: float | None
    maps: dict[str, MapScore] = field(default_factory=dict)
    """By concept, if the data has masks."""
    others: dict[str, "Evaluation"] = field(default_factory=dict)
    """The scores of each further sealed split."""


class Compared(Protocol):
    """Any result on data that was compared with the model's own."""

    @property
    def seen(self) -> int: ...
    @property
    def seen_left_out(self) -> bool: ...
    @property
    def unmatched(self) -> list[str]: ...


def rule_text(evaluation: Evaluation) -> str:
    rule = "Labels are the likeliest class."
    if evaluation.threshold is not None:
        rule = f"Labels are called at the model's threshold of {evaluation.threshold:.3f}."
    return rule + ("" if evaluation.calibrated else " Probabilities are not calibrated.")


def caveats(found: Compared) -> Iterator[str]:
    """What a reader must know before the scores."""
    if found.seen and found.seen_left_out:
        yield f"{found.seen} more are left out, because the model was trained on their images."
    elif found.seen:
        yield (
            f"The model was trained on images of {found.seen} of these subjects, "
            "so these scores are too good."
        )
    if found.unmatched:
        yield "\n- ".join(["What did not match the model:", *found.unmatched])


def remarks(evaluation: Evaluation) -> Iterator[str]:
    if evaluation.unlike:
        yield (
            f"{evaluation.unlike} subjects have masks or views unlike the training data's. "
            "They are scored here, and `predict` gives them no answer."
        )
    if evaluation.same_group is None:
        yield "The training data is not at hand, so groups were not compared with its own."
    elif evaluation.same_group:
        yield (
            f"{evaluation.same_group} subjects with new images have a group, such as a patient, "
            "named like one in the training data. If it is the same, these scores are too good."
        )


def main_scores(own: Scores) -> dict[str, "Estimate"]:
    """What of one part of the subjects fits on a line."""
    if len(own.rates) > 1:
        return {name: own.scores[name] for name in ("auroc", "accuracy", "balanced_accuracy")}
    [rates] = own.rates.values()
    return {"auroc": own.scores["auroc"]} | {n: rates[n] for n in ("sensitivity", "specificity")}
