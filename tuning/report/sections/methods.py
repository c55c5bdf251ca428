"""A methods paragraph, from what the run stored and not from what was asked for."""

from collections import Counter
from collections.abc import Iterator

import numpy as np

from cbmtune.cbm.registry import EMBEDDINGS, Settings
from cbmtune.tuning.outputs.text import counted
from cbmtune.tuning.report.blocks import Block, Cell, Section, Table, Text
from cbmtune.tuning.report.sections.history import objective_text, rule_text
from cbmtune.tuning.report.source import Source
from cbmtune.tuning.report.words import listing, metric_name, value_text
from cbmtune.tuning.spec.space import Choice, Dimension
from cbmtune.tuning.state.leaderboard import STATUSES
from cbmtune.tuning.stats.bootstrap import ROUNDS

_SAMPLERS = {
    "tpe": "Optuna's tree-structured Parzen estimator",
    "gp": "Optuna's Gaussian-process sampler",
    "random": "random search",
    "grid": "a grid",
}
_MODELS = {
    "mvcbm": "the multiview CBM (Klimiene et al., 2022)",
    "coop": "coop-CBM (Sheth and Ebrahimi Kahou, 2023)",
    "ridge": "a CBM with ridge regression to the concepts and logistic regression to the label",
    "cbm": "the plain CBM",
    "single-cbm": "a CBM of the first view",
    "cem": "the concept embedding model (Espinosa Zarlenga et al., 2022)",
    "cbm-ar": "the autoregressive CBM (Havasi et al., 2022)",
    "pcbm": "the post-hoc CBM (Yuksekgonul et al., 2022)",
    "pcbm-h": "the hybrid post-hoc CBM (Yuksekgonul et al., 2022)",
    "label-free": "the label-free CBM (Oikarinen et al., 2023)",
    "ssmvcbm": "the semi-supervised multiview CBM (Marcinkevičs et al., 2024)",
}
_CLASSES_NAMED = 10


def section(source: Source) -> Section:
    parts = (_data, _folds, _search, _result, _software)
    paragraph = " ".join(sentence for part in parts for sentence in part(source))
    blocks: list[Block] = [Text(paragraph, style="quote")]
    if source.winner:
        searched, settings = source.searched.dimensions, source.winner.settings
        rows: list[dict[str, Cell]] = [
            {
                "setting": name,
                "winner": settings.get(name),
                "searched": _dimension(searched[name]) if name in searched else "",
            }
            for name in dict.fromkeys((*settings, *searched))
        ]
        blocks.append(
            Table(
                "settings", "The winner's settings, and the ranges of the search.", rows, shown=40
            )
        )
    return Section("methods", "Methods", blocks)


def _data(source: Source) -> Iterator[str]:
    summary, dataset = source.summary, source.dataset
    details = ""
    if dataset:
        classes, groups = dataset.schema.classes, len(np.unique(dataset.groups))
        sizes = zip(classes, np.bincount(dataset.labels, minlength=len(classes)), strict=True)
        named = listing(f"“{name}” (n = {size:,})" for name, size in sizes)
        view = "precomputed embedding" if dataset.preparation.embedding else "image"
        details = (
            f" in {counted(groups, 'group')}" * (groups < len(dataset))
            + f", with {counted(int(dataset.offsets[-1]), view)}, "
            + f"{counted(len(dataset.schema.concepts), 'concept')} and "
            + (
                f"the classes {named}"
                if len(classes) <= _CLASSES_NAMED
                else f"{len(classes)} classes"
            )
        )
    yield f"The development data were {counted(summary.counts['subjects'], 'subject')}{details}."
    if dataset and (names := listing(own.name for own in dataset.schema.variables)):
        yield (
            f"Beside the concepts, the target head read {names}, scaled and imputed by the mean "
            "on each fold's training subjects."
        )
    if summary.left_out:
        left_out = counted(len(summary.left_out), "further subject")
        yield f"We left out {left_out} that shared an image or a group with a test subject."
    if shift := source.run.spec.shift.model_dump(exclude_defaults=True):
        yield f"The data were altered on purpose ({_pairs(shift)})."


def _folds(source: Source) -> Iterator[str]:
    spec, folds = source.run.spec, source.run.folds
    design = f"{folds // spec.repeats}-fold cross-validation"
    design += f", repeated {spec.repeats} times" * (spec.repeats > 1)
    if spec.holdout:
        design = (
            f"{folds} random splits that each held out about {spec.holdout:.0%} of the subjects"
        )
    if folds == 1:
        design = "a single split into training and validation subjects"
    kind = "The splits"
    if source.dataset:
        given = source.dataset.given_folds is not None or (folds == 1 and not spec.holdout)
        kind += " came with the data and" if given else " were stratified by class and"
    yield f"Models were scored by {design}."
    yield f"{kind} kept each subject and group on one side."


def _search(source: Source) -> Iterator[str]:
    spec, leaderboard = source.run.spec, source.leaderboard
    tally = listing(f"{n:,} {status}" for status in STATUSES if (n := leaderboard.count(status)))
    references = sum(not s.config.kind.competes for s in source.ranked)
    roles = Counter[str](s.proposal.role for s in source.ranked)
    models = dict.fromkeys(s.config.model for s in source.tried)
    compared = listing(_MODELS.get(model, model) for model in models)
    if compared:
        yield f"We trained concept bottleneck models (Koh et al., 2020): {compared}."
    yield (
        f"We tried {counted(len(source.ranked), 'configuration')} ({tally or 'none'}) with seed "
        f"{spec.seed}, maximising the fold mean of {objective_text(source)}."
    )
    if source.run.checks_corrections:
        yield rule_text()
    searches = source.run.searches.values()
    samplers = listing(dict.fromkeys(_SAMPLERS[each.spec.sampler] for each in searches))
    sources = {
        "closed-form": "were solved in closed form",
        "named": "were set by hand",
        "inherited": "were among the best of an earlier search",
        "paper": "started from the published settings, which may lie outside the search's ranges",
        "sampled": f"came from {samplers}",
    }
    if told := [f"{roles[role]:,} {words}" for role, words in sources.items() if roles[role]]:
        yield f"Of these, {', and '.join(told)}."
    if len(searches) > 1:
        yield f"They were tried in {len(searches)} searches in turn, all on the same folds."
    if metrics := {each.metric for each in source.run.scorings} - {spec.metric}:
        yield f"We had also ranked them by {listing(map(metric_name, sorted(metrics)))}."
    if origin := source.run.origin:
        yield f"An earlier search on other data had seen {origin.shared:,} of these subjects."
    if references:
        yield f"That count includes {counted(references, 'reference model')} that could not win."
    if finalists := sum(s.finalist for s in source.ranked):
        yield (
            f"It includes {counted(finalists, 'finalist')} that took the best settings found with "
            "a frozen encoder, and trained the encoder too."
        )
    if searched := source.searched.dimensions:
        yield f"The search covered {counted(len(searched), 'setting')}, within the table's ranges."
    if leaderboard.count("pruned"):
        yield "Pruning stopped configurations that trailed in their first epochs or folds."
    if source.summary.state != "finished":
        yield "The search had not finished."


def _result(source: Source) -> Iterator[str]:
    summary, name = source.summary, metric_name(source.summary.metric)
    if not (winner := source.winner):
        return
    encoder = winner.settings.get("encoder")
    trained = "frozen" if winner.config.finetune == "none" else "fine-tuned"
    on = f" on a {trained} {encoder} encoder" if encoder not in (None, EMBEDDINGS) else ""
    yield f"The selected configuration was {winner.name}{on}, with the settings in the table."
    if len(winner.listed) > 1:
        counts = listing(map(str, winner.listed))
        yield f"Its epoch count was chosen among {counts} on the fold mean, the same for all folds."
    raw = winner.scores(summary.metric).mean()
    yield f"Its fold mean {name}, which selection flatters, was {raw:.3f}."
    if summary.corrected is not None and summary.interval:
        yield (
            f"After bootstrap bias correction (Tsamardinos et al., 2018; {ROUNDS:,} resamples of "
            "the groups, with a Wilson-type interval on Student's t), "
            f"{name} was {summary.corrected:.3f} ({_interval(summary.interval)})."
        )
    if summary.no_score:
        yield "The data were too few to estimate its performance on new subjects."
    if nested := summary.nested:
        yield (
            f"Nested cross-validation with {len(nested.folds)} outer folds gave "
            f"{nested.score:.3f} ({_interval(nested.interval)})."
        )
    if len(summary.variants) > 1:
        test = "the corrected paired t-test (Nadeau and Bengio, 2003)"
        test = test if source.run.folds > 1 else "a paired t-test over the validation subjects"
        budget = "" if source.run.spec.sampler == "grid" else " at an equal budget"
        yield f"Variants were compared{budget} by {test}, with Holm's correction."


def _software(source: Source) -> Iterator[str]:
    versions = listing(f"{name} {version}" for name, version in source.summary.versions.items())
    encodes = not (source.dataset and source.dataset.preparation.embedding)
    yield f"We used {versions}{f', with the encoder in {source.summary.precision}' * encodes}."


def _interval(ends: tuple[float, float]) -> str:
    return f"95% interval {ends[0]:.3f} to {ends[1]:.3f}"


def _pairs(settings: Settings) -> str:
    return ", ".join(f"{name} = {value_text(value)}" for name, value in settings.items())


def _dimension(dimension: Dimension) -> str:
    if isinstance(dimension, Choice):
        return listing(map(value_text, dimension.values), "or")
    return f"{dimension.low:g} to {dimension.high:g}" + " on a log scale" * dimension.log
