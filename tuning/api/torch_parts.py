"""`torch_parts`: a configuration as a torch module, its loss and its data, for one's own loop."""

from typing import Any

from cbmtune.cbm.devices import default_device
from cbmtune.cbm.precision import native_precision
from cbmtune.cbm.saved.own_loop.torch_parts import TorchParts
from cbmtune.cbm.training.features import FeatureCache
from cbmtune.tuning.api.configuration import Source, resolve
from cbmtune.tuning.outputs.progress import phases, say


def torch_parts(
    source: Source,
    trust: bool = False,
    *,
    id: str | None = None,
    variant: str | None = None,
    point: int | None = None,
    **overrides: Any,
) -> TorchParts:
    """The parts of the configuration that `train` would take with the same arguments."""
    own, device = resolve(source, trust, id, variant, point, overrides), default_device()
    if left := [name for name in ("average", "plateau", "patience") if getattr(own.config, name)]:
        say(f"The configuration sets {' and '.join(left)}, which your loop must apply itself.")
    precision = own.run.precision if own.run else native_precision(device.type == "cuda")
    inputs = FeatureCache(own.dataset, precision, device)
    with phases() as show:
        quiet, inputs.on_progress = inputs.on_progress, show
        parts = TorchParts(own.config, inputs, own.pretrained, own.chosen.seed)
    inputs.on_progress = quiet
    return parts
