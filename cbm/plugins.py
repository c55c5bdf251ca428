"""A user's own encoder or model, named by an import path such as `lab.nets:create`."""

import hashlib
import importlib
import importlib.util
import re
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Any

from cbmtune.cluster.errors import UserError

if TYPE_CHECKING:
    from torch import nn

_LIBRARIES = ("torch", "torchvision", "timm", "transformers")
"""Upgrading one of these does not make an encoder another one."""


def is_import_path(name: object) -> bool:
    return bool(re.fullmatch(r"\w+(\.\w+)*:\w+", str(name)))


def require_consent(names: list[str], trust: bool, source: str) -> None:
    """Stored runs and models come from other people too, so their code runs only when asked."""
    if not trust and (path := next(filter(is_import_path, names), None)):
        raise UserError(f"{source} would run the code '{path}'. If you trust it, pass --trust.")


def code_digest(path: str) -> str:
    """A hash of the module's file, so that edited code never reuses the fits of the old code."""
    _search_here()
    try:
        found = importlib.util.find_spec(path.partition(":")[0])
    except ModuleNotFoundError:
        found = None
    if found is None or not found.has_location:
        raise _not_found(path)
    return hashlib.sha256(Path(str(found.origin)).read_bytes()).hexdigest()[:20]


def load_plugin(path: str) -> Any:
    _search_here()
    module, _, name = path.partition(":")
    try:
        return getattr(importlib.import_module(module), name)
    except (ModuleNotFoundError, AttributeError) as error:
        raise _not_found(path) from error


def build_encoder(path: str) -> "nn.Module":
    """The user's network, with any random weights drawn from a fixed seed."""
    import torch

    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(0)
        network = load_plugin(path)()
    if not isinstance(network, torch.nn.Module):
        raise UserError(f"'{path}' gives a {type(network).__name__}. Return a torch.nn.Module.")
    if any(map(torch.nn.parameter.is_lazy, network.parameters())):
        raise UserError(f"'{path}' has a lazy layer. Give its size, or run the network once.")
    return network


def network_digest(network: "nn.Module") -> str:
    """A hash of a network's weights and of the source files of the user's own layers."""
    import torch

    digest = hashlib.sha256()
    for name, layer in network.named_modules():
        digest.update(f"{name} {type(layer).__qualname__}".encode())
    for home in sorted({type(layer).__module__ for layer in network.modules()}):
        file = getattr(sys.modules.get(home), "__file__", None)
        if file and home.partition(".")[0] not in _LIBRARIES:
            digest.update(Path(file).read_bytes())
    for tensor in (*network.parameters(), *network.buffers()):
        digest.update(tensor.detach().cpu().flatten().view(torch.uint8).numpy().data)
    return digest.hexdigest()[:20]


def _search_here() -> None:
    if (here := str(Path.cwd())) not in sys.path:
        sys.path.append(here)


def _not_found(path: str) -> UserError:
    return UserError(f"'{path}' cannot be imported. Install it, or run in the folder that has it.")
