"""Do the intervals hold? Searches on small samples, against a truth that is known.

    CBM_TUNE_DATA=... python benchmarks/calibration.py [SCENARIO ...] [--default-search]

Each run draws a sample of WBCAtt and searches it. The winner is refitted on the sample, and scored
on all the other subjects. With the sample's labels shuffled, the truth is 0.5. The search and its
statistics are the product's own, with a loop in the place of Ray and features extracted only once.
"""

import argparse
import json
import os
import sys
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from functools import cache, partial
from multiprocessing import get_context
from pathlib import Path
from typing import Any, NamedTuple
from unittest.mock import patch

import numpy as np
import torch

import cbmtune
from cbmtune.cbm.config import Config, digest
from cbmtune.cbm.encoders.encoder import Encoder
from cbmtune.cbm.encoders.pretrained import find_for
from cbmtune.cbm.evaluation.metrics import METRICS, Array
from cbmtune.cbm.stages import start_stage, target_inputs
from cbmtune.cbm.training import features
from cbmtune.cbm.training.batches import Member
from cbmtune.cbm.training.stack import Stack
from cbmtune.cluster.runtime.connect import Cluster
from cbmtune.datasets.dataset import Dataset, open_dataset
from cbmtune.tuning.api.preflight import check
from cbmtune.tuning.outputs.publisher import Publisher
from cbmtune.tuning.search.nested import NestedSearch
from cbmtune.tuning.search.scheduler import Search
from cbmtune.tuning.spec.sweep_spec import Spec
from cbmtune.tuning.state.summary import Summary
from cbmtune.tuning.worker.run_task import run_task

LABEL = "cell_shape"
SPACE = {"model": "mvcbm", "training": "joint", "encoder": "resnet18.tv_in1k", "size": 48}
SPACE |= {"zoom": 2, "concept_layers": "none", "target_layers": "none", "class_weights": True}
SPACE |= {"dropout": 0, "batch": 256, "epochs": [2, 6], "lr": {"log": [0.01, 0.3]}}
SPACE |= {"standardise": True, "alpha": {"log": [0.003, 1]}}
DEFAULT_SEARCH = {"encoder": "resnet18.tv_in1k", "size": 64}
"""All else is left to the defaults, which pool its patches."""
ONE_SLOT = Cluster(cpus=1, gpus=0, nodes=1, private=True)


class Scenario(NamedTuple):
    sizes: Callable[[np.random.Generator], list[list[int]]]
    """Gives a row for each group, with its number of subjects of each class."""
    nested: bool = False


def singles(*classes: int) -> Callable[[np.random.Generator], list[list[int]]]:
    return lambda _: np.eye(len(classes), dtype=int).repeat(classes, 0).tolist()


def uneven(random: np.random.Generator) -> list[list[int]]:
    sizes = np.ceil(random.lognormal(1, 1.4, 30)).clip(1, 100).astype(int).tolist()
    return [[size, 0] for size in sizes[:18]] + [[0, size] for size in sizes[18:]]


SCENARIOS = {
    "ordinary": Scenario(singles(140, 60)),
    "6-positives": Scenario(singles(194, 6)),
    "10-positives": Scenario(singles(190, 10)),
    "20-positives": Scenario(singles(180, 20)),
    "rare-classes": Scenario(singles(70, 50, 40, 16, 6, 6, 6, 6)),
    "12-patients": Scenario(lambda _: [[16, 0]] * 6 + [[0, 16]] * 6),
    "uneven-patients": Scenario(uneven),
    "5-sites": Scenario(lambda _: [[28, 12]] * 5),
    "nested": Scenario(singles(140, 60), nested=True),
    "nested-10-positives": Scenario(singles(190, 10), nested=True),
}


class Result(NamedTuple):
    truth: float
    raw: float
    score: float = np.nan
    low: float = np.nan
    high: float = np.nan


class Verdict(NamedTuple):
    truth: float
    raw_error: float
    error: float
    standard_error: float
    covered: int
    scored: int
    width: float

    @classmethod
    def of(cls, results: list[Result]) -> "Verdict":
        """Over the runs that gave a score."""
        truth, raw, score, low, high = np.array([r for r in results if not np.isnan(r.score)]).T
        errors = score - truth
        return cls(
            *(truth.mean(), (raw - truth).mean(), errors.mean()),
            errors.std(ddof=1) / len(errors) ** 0.5,
            int(((low <= truth) & (truth <= high)).sum()),
            len(errors),
            (high - low).mean(),
        )


class Population:
    """A data set with its features, from which samples are drawn."""

    def __init__(self, data: str, classes: int, encoder: tuple[tuple[str, Any], ...]) -> None:
        self.dataset = whole = open_dataset(data, "all")
        if classes > 2:  # Cell type and shape together, from the commonest pair down.
            pairs = np.unique(whole.kept["label"], return_inverse=True)[1] * 2 + whole.labels
            labels = np.argsort(np.argsort(-np.bincount(pairs))).clip(0, classes - 1)[pairs]
            schema = whole.schema.model_copy(update={"classes": tuple(map(str, range(classes)))})
            self.dataset = replace(whole, labels=labels, schema=schema)
        config = Config.model_validate(dict(encoder))
        self.pretrained = find_for(config)
        self.inputs = features.FeatureCache(self.dataset, "float32", torch.device("cpu"))
        self.rows = np.array(features._Extraction(self.inputs, config, self.pretrained).cached())
        self.encoder = cache(partial(Encoder, precision="float32"))
        scaled = (self.rows[whole.offsets[:-1]] - self.rows.mean(0)) / (self.rows.std(0) + 1e-6)
        self.directions = scaled / np.linalg.norm(scaled, axis=1, keepdims=True)

    def draw(self, sizes: list[list[int]], random: np.random.Generator) -> Array:
        """Each subject's group, or -1. A group is a random subject and those most like it."""
        labels, groups = self.dataset.labels, np.full(len(self.dataset), -1)
        for group, counts in enumerate(sizes):
            first = random.choice(np.flatnonzero((groups < 0) & (labels == np.argmax(counts))))
            if sum(counts) == 1:
                groups[first] = group
                continue
            nearest = np.argsort(-self.directions @ self.directions[first])
            for label, count in enumerate(counts):
                groups[nearest[((groups < 0) & (labels == label))[nearest]][:count]] = group
        return groups

    def truth(self, config: Config, drawn: Array, seed: int) -> float:
        """The AUROC on all the other subjects of a model that is trained on those drawn."""
        member, others = Member(config, np.flatnonzero(drawn), (seed,)), np.flatnonzero(~drawn)
        stacks: list[Stack] = []
        for stage in config.stages:
            below = partial(target_inputs, *stacks[:1])
            stacks.append(
                stack := start_stage([member], stage, self.inputs, self.pretrained, below)
            )
            stack.train(config.concept_epochs if stage == "concepts" else config.epochs)
        said = stack.predict([others])[0].classes
        return float(METRICS["auroc"](self.dataset.labels[others], said).value)


population = cache(Population)


def shuffle(labels: Array, groups: Array, random: np.random.Generator) -> Array:
    """Among the groups if each has one label, and else within each group."""
    firsts, group_of = np.unique(groups, return_index=True, return_inverse=True)[1:]
    if (labels == labels[firsts][group_of]).all():
        return random.permutation(labels[firsts])[group_of]
    shuffled = np.empty_like(labels)
    shuffled[np.argsort(groups)] = labels[np.lexsort((random.random(len(groups)), groups))]
    return shuffled


def search(spec: Spec, sample: Dataset) -> Summary:
    run, now = check(spec, sample).start(1, 0, "float32"), time.monotonic()
    searching = NestedSearch(run, now, sample) if spec.nested else Search(run, now)
    while searching.left:
        if task := searching.next_task(ONE_SLOT):
            searching.finished(task, run_task(task), ONE_SLOT)
    nested = searching.result() if spec.nested else None
    Publisher(searching.leaderboard, sample, now).publish("finished", spec.budget, nested)
    return cbmtune.status(spec.out).summary


def trial(data: str, scenario: Scenario, spec: dict[str, Any], shuffled: bool, seed: int) -> Result:
    random = np.random.default_rng([seed, shuffled])
    sizes, space = scenario.sizes(random), spec["space"]
    encoder = {n: space[n] for n in ("encoder", "size", "zoom") if n in space}
    encoder |= {} if "standardise" in space else {"depths": 4}
    whole = population(data, len(sizes[0]), tuple(encoder.items()))
    groups = whole.draw(sizes, random)
    sample = whole.dataset.where(drawn := groups >= 0)
    labels = shuffle(sample.labels, groups[drawn], random) if shuffled else sample.labels
    name = digest([groups.tolist(), labels.tolist()])
    sample = replace(sample, labels=labels, groups=groups[drawn].astype(str), fingerprint=name)
    views = drawn.repeat(np.diff(whole.dataset.offsets))
    with (
        tempfile.TemporaryDirectory() as out,
        patch.object(Spec, "dataset", lambda _: sample),
        patch("cbmtune.tuning.api.preflight.find_pretrained", lambda _: whole.pretrained),
        patch.object(features._Extraction, "cached", lambda _: whole.rows[views]),
        patch.object(features, "Encoder", lambda config, own, _: whole.encoder(config, own)),
    ):
        given = Spec(**spec, data=data, out=out, seed=seed, folds=5, nested=scenario.nested)
        summary = search(given, sample)
    truth = 0.5 if shuffled else whole.truth(Config.model_validate(summary.best), drawn, seed)
    if summary.no_score:
        return Result(truth, summary.raw)
    if summary.nested:
        return Result(truth, summary.raw, summary.nested.score, *summary.nested.interval)
    return Result(truth, summary.raw, summary.corrected, *summary.interval)


def named_trial(data: str, name: str, default: bool, shuffled: bool, seed: int) -> Result:
    spec = {"space": DEFAULT_SEARCH} if default else {"trials": 6, "space": SPACE}
    return trial(data, SCENARIOS[name], spec | {"references": False}, shuffled, seed)


def import_cells(folder: Path) -> str:
    from workloads import recipe

    cells, data = recipe("cells"), folder / "data"
    cells |= {
        "table": {name: cells["table"].replace("_val.", f"_{name}.") for name in ("train", "val")},
        "concepts": [name for name in cells["concepts"] if name != LABEL],
        **{"label": LABEL, "classes": ["round", "irregular"], "keep": ["label"], "size": 96},
    }
    if not data.exists():
        (folder / "recipe.yaml").write_text(json.dumps(cells))
        cbmtune.import_data(folder / "recipe.yaml", out=data)
    return str(data)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("scenarios", nargs="*", default=list(SCENARIOS))
    parser.add_argument("--runs", type=int, default=100)
    parser.add_argument("--default-search", action="store_true", help="and not a small one")
    parser.add_argument("--processes", type=int, default=os.cpu_count())
    parser.add_argument("--keep", type=Path, help="a folder that keeps the imported data")
    options = parser.parse_args()
    with (
        tempfile.TemporaryDirectory() as scratch,
        ProcessPoolExecutor(options.processes, get_context("spawn")) as pool,
    ):
        (folder := options.keep or Path(scratch)).mkdir(exist_ok=True)
        os.environ["CBM_TUNE_CACHE"] = str(folder / "cache")
        data = import_cells(folder)
        print("scenario labels truth raw-error error±SE covered no-score width met")
        for name, shuffled in ((n, s) for n in options.scenarios for s in (False, True)):
            one = partial(named_trial, data, name, options.default_search, shuffled)
            results = []
            for result in pool.map(one, range(options.runs)):
                print(name, shuffled, *np.round(result, 3), file=sys.stderr, flush=True)
                results.append(result)
            found = Verdict.of(results)
            print(
                f"{name:20} {'shuffled' if shuffled else 'real':9} {found.truth:.3f}  "
                f"{found.raw_error:+.3f}  {found.error:+.3f} ± {found.standard_error:.3f}  "
                f"{found.covered:3}/{found.scored}  {options.runs - found.scored:3}  "
                f"{found.width:.3f}  {'yes' if found.covered >= 0.9 * found.scored else 'NO'}",
                flush=True,
            )


if __name__ == "__main__":
    main()
