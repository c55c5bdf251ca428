"""Building a timm network without its classifier, and checking that a weights file fits it."""

from typing import Any

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import nn

from cbmtune.cbm.encoders.timm_config import TimmConfig
from cbmtune.cluster.errors import UserError
from cbmtune.datasets.words import some


def create_network(architecture: str, config: TimmConfig, file: str, size: int | None) -> Any:
    """With the weights in `file`, if there is one, and for views of `size` or else its own size."""
    import timm

    if not timm.is_model(architecture):  # timm would also take a name that it has to fetch.
        raise UserError(f"encoder: timm {timm.__version__} has no '{architecture}'. Upgrade timm.")
    options: dict[str, Any] = config.model_args | {"num_classes": 0}
    if config.input_size:
        options["in_chans"] = 3
    usual = timm.models.get_pretrained_cfg(architecture)
    if size and ("img_size" in options or (usual and usual.fixed_input_size)):
        options["img_size"] = size
    try:
        # Told that the file has a classifier, timm drops any that it finds.
        weights = (
            {"state_dict": load_file(file), "custom_load": False, "num_classes": 1} if file else {}
        )
        return timm.create_model(
            architecture, bool(file), pretrained_cfg_overlay=config.overlay | weights, **options
        )
    except (RuntimeError, SafetensorError, TypeError, KeyError, AssertionError) as error:
        raise _misfit(architecture, " ".join(str(error).split())[:200]) from error


def require_fit(architecture: str, config: TimmConfig, file: str) -> None:
    """Refuse a file that lacks weights of the network, or has others besides a classifier's.

    timm renames some weights as it loads them, and only logs what is left over. A hook on each
    layer therefore collects what torch tells timm.
    """
    reports: list[Any] = []

    def watch(parent: nn.Module, *_: object) -> None:
        parent.register_load_state_dict_post_hook(lambda _, keys: reports.append(keys))  # type: ignore[no-untyped-call]

    watching = nn.modules.module.register_module_module_registration_hook(watch)
    with watching, torch.random.fork_rng(devices=[]):
        network = create_network(architecture, config, file, None)
    missing, unexpected = reports[-1]
    classifiers = network.pretrained_cfg.get("classifier") or ()
    classifiers = [classifiers] if isinstance(classifiers, str) else classifiers
    heads = {"AuxLogits", *(name.partition(".")[0] for name in classifiers)}
    extra = [name for name in unexpected if name.partition(".")[0] not in heads]
    faults = {"the file lacks": missing, "the network has no place for": extra}
    if causes := [f"{fault} {some(names, 3)}" for fault, names in faults.items() if names]:
        raise _misfit(architecture, ", and ".join(causes))


def _misfit(architecture: str, cause: str) -> UserError:
    return UserError(
        f"encoder: the weights do not fit {architecture}: {cause.rstrip('.')}. Keep the "
        "config.json that timm saved beside them, or load them in your own encoder."
    )
