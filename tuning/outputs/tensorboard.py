"""TensorBoard: one run per configuration, with fold-mean curves and its settings."""

import io
import time
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

from cbmtune.cbm.config import SETTINGS, VARIANT, Config
from cbmtune.cbm.evaluation.scoring import CORRECTION_GAP, INTERVENTION_AREA, SCORES
from cbmtune.cluster.storage.uris import Store
from cbmtune.tuning.spec.space import Range
from cbmtune.tuning.state.leaderboard import TrialResult
from cbmtune.tuning.state.run import Run

_CURVES = "across_folds"
"""Sorts before `best`, so that TensorBoard opens on the curves."""
_SHOWN = 5
"""HParams starts with so many settings, those marked as differing, and as many metrics."""


def write_columns(run: Run) -> None:
    """Name the columns of HParams. Left alone, it shows the first few in alphabetical order."""
    from tensorboard.plugins.hparams import api_pb2, metadata, plugin_data_pb2

    spec, defaults = run.spec, Config().model_dump(by_alias=True)
    kinds = {str: api_pb2.DATA_TYPE_STRING, bool: api_pb2.DATA_TYPE_BOOL}
    experiment, (shown, others) = api_pb2.Experiment(), _settings(run)
    for name in dict.fromkeys((*shown, *others)):
        kind = kinds.get(type(defaults.get(name, "")), api_pb2.DATA_TYPE_FLOAT64)
        column = experiment.hparam_infos.add(name=name, type=kind, differs=name in shown)
        if name == "status":
            column.domain_discrete.extend(["complete", "reference", "pruned", "failed"])
    intervenes = spec.interventions or INTERVENTION_AREA in spec.aims
    scores = (name for name in SCORES if intervenes or not name.startswith("interven"))
    scores = (name for name in scores if run.checks_corrections or name != CORRECTION_GAP)
    for name in dict.fromkeys(("objective", *spec.aims, *scores)):
        experiment.metric_infos.add(name={"tag": f"best/{name}"}, display_name=name)
    for tag in (f"{_CURVES}/objective", "training/loss"):
        experiment.metric_infos.add(name={"tag": tag})
    content = plugin_data_pb2.HParamsPluginData(experiment=experiment)
    value = {"tag": metadata.EXPERIMENT_TAG, "tensor": metadata.NULL_TENSOR}
    value["metadata"] = metadata.create_summary_metadata(content)
    _write(run.store, "tensorboard", [(0, {"value": [value]})])


def _settings(run: Run) -> tuple[list[str], list[str]]:
    """The columns to start with, and all settings that the run's variants read.

    The first are ones that every concept model has, because the parallel coordinates view leaves
    out a configuration that lacks a shown column.
    """
    spaces = run.spaces.values()
    configs = [space.paper(point) for space in spaces for point in space.points(VARIANT)]
    read = [config.settings() for config in configs if config.kind.competes]
    dimensions = (item for space in spaces for item in space.dimensions.items())
    searched = [n for n, each in dimensions if isinstance(each, Range) or each.values[1:]]
    wanted = dict.fromkeys(("lr", *(n for n in searched if n not in VARIANT), "fusion", "model"))
    common = (name for name in wanted if all(name in settings for settings in read))
    shown = [*(["row"] if run.spec.rows else []), "variant", "status", *common][:_SHOWN]
    named = {name for config in configs for name in config.settings()}
    named |= {name for space in spaces for name in space.dimensions}
    return shown, [name for name in SETTINGS if name in named]


def write_board(run: Store, result: TrialResult) -> None:
    """Write a configuration that has ended. Only a complete one has the `best/` scores."""
    from tensorboard.plugins.hparams.summary_v2 import hparams_pb

    proposal, config = result.proposal, result.config
    status = "reference" if result.status == "complete" and not result.ranks else result.status
    settings = result.settings | {"status": status, "variant": config.variant}
    settings |= {"row": proposal.row} if proposal.row else {}
    scalars = (
        (epoch, {"value": [{"tag": tag, "simple_value": value} for tag, value in values.items()]})
        for epoch, values in _curves(result)
    )
    folder = f"tensorboard/{proposal.number:04}-{config.variant}-{proposal.id}"
    _write(run, folder, [(0, hparams_pb(settings, trial_id=proposal.id)), *scalars])


def _curves(result: TrialResult) -> Iterator[tuple[int, dict[str, float]]]:
    fits = () if result.cause else result.fits
    for epoch, losses in enumerate(zip(*(fit.losses for fit in fits), strict=False), 1):
        yield epoch, {"training/loss": float(np.mean(losses))}
    for epoch in result.scored if fits else ():
        means = {name: result.scores(name, epoch).mean() for name in fits[0].scores}
        means["objective"] = result.objectives(epoch).mean()
        yield epoch, {f"{_CURVES}/{name}": mean for name, mean in means.items()}
        if result.status == "complete" and epoch == result.epoch:
            yield epoch, {f"best/{name}": mean for name, mean in means.items()}


def _write(run: Store, folder: str, summaries: Iterable[tuple[int, Any]]) -> None:
    """`summaries` are steps, each with a `Summary` message or its fields."""
    from tensorboard.compat.proto.event_pb2 import Event
    from tensorboard.summary.writer.record_writer import RecordWriter

    now, file = time.time(), io.BytesIO()
    writer = RecordWriter(file)
    writer.write(Event(wall_time=now, file_version="brain.Event:2").SerializeToString())
    for step, summary in summaries:
        writer.write(Event(wall_time=now, step=step, summary=summary).SerializeToString())
    run.write(f"{folder}/events.out.tfevents.0", file.getvalue())
