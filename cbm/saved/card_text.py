"""The model card: a `Card` as Markdown. Users' text stands only in tables, which escape it."""

from collections.abc import Iterable, Iterator, Sequence

from cbmtune.cbm.interventions.effects import EXPLANATION, Effect
from cbmtune.cbm.registry import INPUTS_ONLY
from cbmtune.cbm.saved.card import Card
from cbmtune.cbm.table_formats import to_markdown


def markdown(card: Card) -> str:
    sections = {
        "Purpose": _purpose(card),
        "Training data": _data(card),
        "Score": _score(card),
        "Probabilities and labels": decision_text(card),
        "Concepts": _concepts(card),
        **({"Clinical variables": _variables(card)} if card.meaning.variables else {}),
        "Configuration": [_table(("Setting", "Value"), card.config.settings().items())],
        "Limits": ["\n".join(f"- {limit}" for limit in _limits(card))],
    }
    parts = ["\n\n".join([f"## {title}", *own]) for title, own in sections.items()]
    return "\n\n".join(["# Model card", *parts]) + "\n"


def decision_text(card: Card) -> Iterator[str]:
    """How probabilities and labels come about, in paragraphs."""
    decision, evidence = card.decision, card.evidence
    if evidence is None:
        yield (
            f"The model has no out-of-fold predictions, because {card.untested}. Its "
            "probabilities are not calibrated, and its label is the likeliest class."
        )
        return
    before, after = evidence.log_loss
    yield (
        "Probabilities are calibrated on the run's out-of-fold predictions, whose log loss went "
        f"from {before:.3f} to {after:.3f}."
    )
    if decision.threshold is None:
        yield "The label is the likeliest class."
        return
    aim = decision.aim
    reason = "is that class's share, and so weighs sensitivity and specificity equally"
    reason = f"was set for a {aim.rate} of {aim.value:g}" if aim else reason
    rates = " and ".join(f"{name} was {value:.3f}" for name, value in evidence.rates.items())
    yield (
        "The positive class is called from a probability of "
        f"{decision.threshold:.3f} up. This threshold {reason}. On the predictions that it was "
        f"fitted to, {rates}."
    )


def _purpose(card: Card) -> Iterator[str]:
    kind = card.config.kind
    source = "recorded concepts" if kind.oracle else card.preparation.kind
    if card.meaning.views and not kind.oracle:
        source += f" ({', '.join(card.meaning.views)})"
    if card.meaning.variables:
        source = f"{source} and " * (card.config.model != INPUTS_ONLY) + "clinical variables"
    way = " It first predicts the concepts below, which you can correct." if kind.competes else ""
    yield f"From one subject's {source}, this model chooses one of these classes.{way}"
    names = list(card.meaning.classes)
    names[-1] += " (positive)" if len(names) == 2 else ""
    yield _table(("Class", "Training subjects"), zip(names, card.data.classes, strict=True))
    made = "was trained on all of those subjects"
    if card.ensemble:
        made = f"is the mean of the {len(card.scales)} fold model(s) of a run"
    yield f"It {made}. It was made with cbm-tune {card.version}."


def _data(card: Card) -> Iterator[str]:
    data = card.data
    steps = ", ".join(f"{step}={how}" for step, how in card.preparation.model_dump().items() if how)
    steps = "none" if card.preparation.embedding else steps
    yield f"{sum(data.classes):,} subjects in {data.groups:,} groups, with {data.views:,} views."
    yield _table(("Data", "Fingerprint", "Preparation"), [(data.uri, data.fingerprint, steps)])


def _score(card: Card) -> Iterator[str]:
    if (found := card.evidence) is None:
        yield "None. Measure it on new subjects with `cbm-tune evaluate`."
        return
    if found.corrected is not None and found.interval:
        low, high = found.interval
        yield (
            f"**{found.metric} {found.corrected:.3f}** (95% interval {low:.3f} to {high:.3f}), "
            "corrected for the choice of the winner."
        )
    elif found.no_score:
        yield f"{found.no_score} Measure the model on new subjects with `cbm-tune evaluate`."
        return
    else:
        yield "It has no corrected score: only the winner of a search that has ended has one."
    mean = "undefined" if found.raw is None else f"{found.raw:.3f}"
    yield (
        f"Its mean {found.metric} over {found.folds} fold(s) was {mean}, which is optimistic "
        "because the same folds chose it. "
        "Scores are those of single fold models, before calibration and at the likeliest class."
    )
    yield _table(("Run", "Configuration", "Out of"), [(found.run, found.id, found.tried)])


def _concepts(card: Card) -> Iterator[str]:
    if not card.config.kind.has_concepts:
        yield "None: this model is a black box."
        return
    rows = ((c.name, ", ".join(c.values) or "a number") for c in card.meaning.concepts)
    yield _table(("Concept", "Values"), rows)
    if card.effects:
        yield f"### What it has learnt\n\n{EXPLANATION}"
        header = "Concept", "Change", "Class", "Effect", "Standard deviation over folds"
        yield _table(header, map(_effect, card.effects))


def _variables(card: Card) -> Iterator[str]:
    yield (
        "These must be given with each subject. A missing value, or a category that no training "
        "subject had, counts as the training average. A number is held within its training range."
    )
    rows, slices = [], card.meaning.of_variables.slices
    for variable, columns in zip(card.meaning.variables, slices, strict=True):
        low, high = card.data.variable_ranges[columns.start]
        numbers = "none recorded" if low is None else f"from {low:g} to {high:g}"
        rows.append((variable.name, ", ".join(variable.values) or numbers))
    yield _table(("Variable", "Values"), rows)


def _effect(effect: Effect) -> list[str]:
    spread = "not known" if effect.spread is None else f"{effect.spread:.2f}"
    return [effect.concept, effect.change, effect.towards, f"{effect.log_odds:+.2f}", spread]


def _limits(card: Card) -> Iterator[str]:
    config = card.config
    yield (
        "Nothing here was measured on a test split. Other sites, scanners or populations may score "
        "lower: check with `cbm-tune evaluate --by`."
    )
    yield "It answers for any image, including one unlike its training data."
    if card.evidence:
        yield "The calibration holds where the classes are as common as in the training data."
    if config.kind.competes:
        yield (
            "Concept probabilities are not calibrated. "
            * (config.model != "ridge")
            + "The label's calibration and threshold are not fitted to corrected concepts: see "
            "their effect with `cbm-tune interventions`."
        )
        if config.training == "joint" or config.bottleneck != "hard":
            yield "A concept's score can carry other signs too, and the label may rest on those."
    yield "It is for research, and has not been validated for clinical use."


def _table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    cells = [header, *([str(cell) for cell in row] for row in rows)]
    return to_markdown(cells, [False] * len(header)).decode().rstrip()
