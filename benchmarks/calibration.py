"""Does the corrected score hold? Searches on small samples, against a truth that is known.

    CBM_TUNE_DATA=... python benchmarks/calibration.py [--samples 40] [--trials 64]

Each sample of WBCAtt is searched with TPE and pruning. Its winner is refitted, and scored on all
the other subjects. With the sample's labels shuffled, the truth is 0.5. The search is the product's
own, with a loop in the place of Ray.
"""

import argparse
import json
import os
import sys
import tempfile
import time
from collections import deque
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
from cbmtune.cbm.encoders.pretrained import find_for
from cbmtune.cbm.evaluation.metrics import METRICS
from cbmtune.cbm.saved.refit import refit
from cbmtune.cbm.training.batches import Member
from cbmtune.cbm.training.features import FeatureCache
from cbmtune.cbm.training.stack import Stack
from cbmtune.cluster.runtime.connect import Cluster
from cbmtune.datasets.dataset import Dataset, open_dataset
from cbmtune.tuning.api.preflight import check
from cbmtune.tuning.outputs.publisher import Publisher
from cbmtune.tuning.search.scheduler import Search
from cbmtune.tuning.spec.sweep_spec import Spec
from cbmtune.tuning.state.summary import Summary
from cbmtune.tuning.worker.run_task import run_task

LABEL = "cell_shape"
SPACE = {"model": ["mvcbm", "coop"], "encoder": "resnet18.tv_in1k", "size": 48, "zoom": 2}
SPACE |= {"batch": 64, "concept_layers": "none"}
TWO_SLOTS = Cluster(cpus=2, gpus=0, nodes=1, private=True)


class Result(NamedTuple):
    truth: float
    raw: float
    corrected: float
    low: float
    high: float


class Verdict(NamedTuple):
    truth: float
    raw_error: float
    error: float
    standard_error: float
    covered: int
    width: float

    @classmethod
    def of(cls, results: list[Result]) -> "Verdict":
        truth, raw, corrected, low, high = np.array(results).T
        errors = corrected - truth
        return cls(
            *(truth.mean(), (raw - truth).mean(), errors.mean()),
            errors.std(ddof=1) / len(errors) ** 0.5,
            int(((low <= truth) & (truth <= high)).sum()),
            (high - low).mean(),
        )

    @property
    def is_centred(self) -> bool:
        return abs(self.error) <= 0.02 + 2 * self.standard_error


@cache
def population(data: str) -> FeatureCache:
    return FeatureCache(open_dataset(data, "all"), "float32", torch.device("cpu"))


def search(spec: Spec, sample: Dataset) -> Summary:
    with patch.object(Spec, "dataset", lambda _: sample):
        searching = Search(check(spec, sample).start(TWO_SLOTS, "float32"), time.monotonic())
        flying = deque()
        while searching.left:
            while len(flying) < TWO_SLOTS.cpus and (task := searching.next_task(TWO_SLOTS)):
                flying.append(task)
            if flying:
                searching.finished(flying[0], run_task(flying.popleft()), TWO_SLOTS)
    Publisher(searching.leaderboard, sample, time.monotonic()).publish("finished", spec.budget)
    return cbmtune.status(spec.out).summary


def trial(data: str, subjects: int, spec: dict[str, Any], shuffled: bool, seed: int) -> Result:
    inputs, random = population(data), np.random.default_rng([seed, shuffled])
    whole = inputs.dataset
    drawn = random.permutation(len(whole)) < subjects
    sample = replace(whole.where(drawn), fingerprint=digest([whole.fingerprint, subjects, seed]))
    if shuffled:
        labels, name = random.permutation(sample.labels), digest([sample.fingerprint, "shuffled"])
        sample = replace(sample, labels=labels, fingerprint=name)
    with tempfile.TemporaryDirectory() as out:
        summary = search(Spec(**spec, data=data, out=out, seed=seed, folds=5), sample)
    if shuffled:
        return Result(0.5, summary.raw, summary.corrected, *summary.interval)
    config = Config.model_validate(summary.best)
    others, pretrained = np.flatnonzero(~drawn), find_for(config)
    stack = Stack.on_views(
        [Member(config, np.flatnonzero(drawn), (0,))], "joint", inputs, pretrained
    )
    stack.load(0, refit(config, sample, pretrained, seed).members[0].heads.state_dict())
    truth = METRICS["auroc"](whole.labels[others], stack.predict([others])[0].classes).value
    return Result(float(truth), summary.raw, summary.corrected, *summary.interval)


def main() -> None:
    from workloads import recipe

    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--samples", type=int, default=40)
    parser.add_argument("--trials", type=int, default=64)
    parser.add_argument("--processes", type=int, default=os.cpu_count())
    options, cells = parser.parse_args(), recipe("cells")
    tables = {n: cells["table"].replace("_val.", f"_{n}.") for n in ("train", "val", "test")}
    concepts = [name for name in cells["concepts"] if name != LABEL]
    cells |= {"table": tables, "label": LABEL, "classes": ["round", "irregular"]}
    spec = {"trials": options.trials, "space": SPACE}
    with (
        tempfile.TemporaryDirectory() as scratch,
        ProcessPoolExecutor(options.processes, get_context("spawn")) as pool,
    ):
        os.environ["CBM_TUNE_CACHE"], data = scratch, str(Path(scratch, "data"))
        Path(scratch, "recipe.yaml").write_text(json.dumps(cells | {"concepts": concepts}))
        cbmtune.import_data(Path(scratch, "recipe.yaml"), out=data)
        print("labels    truth  raw error  corrected error ± SE  covered  interval width  met")
        for name, shuffled in (("real", False), ("shuffled", True)):
            one = partial(trial, data, 250, spec, shuffled)
            results = []
            for result in pool.map(one, range(options.samples)):
                print(name, len(results), *np.round(result, 3), file=sys.stderr, flush=True)
                results.append(result)
            verdict = Verdict.of(results)
            met = verdict.is_centred and verdict.covered >= 0.85 * options.samples
            print(
                f"{name:9} {verdict.truth:.3f}  {verdict.raw_error:+9.3f}  {verdict.error:+12.3f}"
                f" ± {verdict.standard_error:.3f}  {verdict.covered:4}/{options.samples}  "
                f"{verdict.width:14.3f}  {'yes' if met else 'NO'}",
                flush=True,
            )


if __name__ == "__main__":
    main()
