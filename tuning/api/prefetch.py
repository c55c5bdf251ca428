"""Decoding images and extracting features on this machine while its private cluster starts.

The work goes into the node's cache, where the trial actors find it or join it. Nothing depends on
this process: whatever stops it, the actors meet again and report.
"""

import gc
import os
import subprocess
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager

from pydantic import BaseModel

from cbmtune.cbm.config import Config
from cbmtune.cbm.encoders.pretrained import TINY, Pretrained
from cbmtune.cbm.gpu_probe import has_nvidia_driver
from cbmtune.cbm.precision import Precision
from cbmtune.cluster.runtime.node import PACKAGE
from cbmtune.datasets.dataset import open_dataset
from cbmtune.tuning.api.preflight import Checked


class _Job(BaseModel):
    data: str
    config: Config
    pretrained: Pretrained
    precision: Precision


@contextmanager
def warm_cache(checked: Checked) -> Iterator[None]:
    """Prepare what the space's first configuration reads, unless a GPU or another cluster will."""
    spec, config = checked.spec, checked.first
    for_gpu = config.finetune != "all" and has_nvidia_driver() and spec.resources.gpus != 0
    if os.environ.get("RAY_ADDRESS") or config.encoder == TINY or for_gpu:
        yield
        return
    job = _Job(
        data=spec.data,
        config=config,
        pretrained=checked.weights[config.encoder],
        precision=checked.precision,
    )
    program = (
        f"import sys; sys.path.append({str(PACKAGE.parent)!r}); import {__name__} as m; m.main()"
    )
    command = [sys.executable, "-P", "-c", program, job.model_dump_json(by_alias=True)]
    # Threads that spin while they wait would take the cores from the actors' imports.
    settings = os.environ | {"OMP_WAIT_POLICY": "PASSIVE"}
    with subprocess.Popen(
        command, stdin=subprocess.PIPE, stderr=subprocess.DEVNULL, env=settings
    ) as process:
        try:
            yield
        finally:
            process.kill()


def main() -> None:
    gc.disable()  # This process is short-lived, and most of its time goes on imports.
    job = _Job.model_validate_json(sys.argv[1])
    threading.Thread(target=_end_with_driver, daemon=True).start()
    dataset = open_dataset(job.data)
    if job.config.finetune == "all":
        dataset.pixels(*job.config.framing)
    else:
        import torch

        from cbmtune.cbm.training.features import FeatureCache

        inputs = FeatureCache(dataset, job.precision, torch.device("cpu"))
        inputs.extract(job.config, job.pretrained, 0, 1)
    os._exit(0)


def _end_with_driver() -> None:
    os.read(0, 1)
    os._exit(0)
