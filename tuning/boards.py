"""TensorBoard: one run per configuration, with fold-mean curves and its settings."""

import io
import time

import numpy as np

from cbmtune.cluster.storage import Store
from cbmtune.tuning.results import settings_of
from cbmtune.tuning.standings import Standing


def write_board(run: Store, standing: Standing) -> None:
    """Write a configuration that has ended. Only a complete one has the `best/` scores."""
    from tensorboard.compat.proto.event_pb2 import Event
    from tensorboard.compat.proto.summary_pb2 import Summary
    from tensorboard.plugins.hparams.summary_v2 import hparams_pb
    from tensorboard.summary.writer.record_writer import RecordWriter

    now, file = time.time(), io.BytesIO()
    writer = RecordWriter(file)

    def add(step: int, values: dict[str, float]) -> None:
        summary = Summary(value=[Summary.Value(tag=t, simple_value=v) for t, v in values.items()])
        writer.write(Event(wall_time=now, step=step, summary=summary).SerializeToString())

    writer.write(Event(wall_time=now, file_version="brain.Event:2").SerializeToString())
    settings = settings_of(standing) | {"status": standing.status}
    writer.write(Event(wall_time=now, summary=hparams_pb(settings)).SerializeToString())
    fits = () if standing.cause else standing.fits
    for epoch, losses in enumerate(zip(*(fit.losses for fit in fits), strict=False), 1):
        add(epoch, {"training/loss": float(np.mean(losses))})
        if epoch in standing.scored:
            means = {name: standing.scores(name, epoch).mean() for name in fits[0].scores}
            means["objective"] = standing.objectives(epoch).mean()
            add(epoch, {f"validation/{name}": mean for name, mean in means.items()})
            if standing.status == "complete" and epoch == standing.epoch:
                add(epoch, {f"best/{name}": mean for name, mean in means.items()})
    name = f"{standing.proposal.number:04}-{standing.config.variant}-{standing.proposal.id}"
    run.write(f"tensorboard/{name}/events.out.tfevents.0", file.getvalue())
