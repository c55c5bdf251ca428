"""Finding an encoder's pretrained weights. A name that is cached needs no torch and no network."""

import hashlib
import json
from pathlib import Path

from pydantic import BaseModel, ConfigDict

from cbmtune.cluster.errors import UserError, nearest

TINY = "tiny"
_FILE = "model.safetensors"


class Pretrained(BaseModel):
    """An architecture, and the weights that it starts from."""

    model_config = ConfigDict(frozen=True)

    architecture: str
    digest: str = ""
    """Of the weights file; empty for seeded random weights."""
    location: str = ""
    """Where this process finds the file: a path or a URI."""


def find_pretrained(encoder: str) -> Pretrained:
    """Resolve the `encoder` setting, downloading a timm model's weights if need be."""
    if encoder == TINY:
        return Pretrained(architecture=TINY)
    if "/" in encoder or Path(encoder).suffix in (".safetensors", ".pt", ".pth", ".bin", ".ckpt"):
        path = Path(encoder).expanduser().absolute()
        architecture = _architecture_of(path)
    else:
        architecture, path = _from_hub(encoder)
    with path.open("rb") as file:
        digest = hashlib.file_digest(file, "sha256").hexdigest()[:20]
    return Pretrained(architecture=architecture, digest=digest, location=str(path))


def _architecture_of(path: Path) -> str:
    if path.suffix != ".safetensors" or not path.is_file():
        raise UserError(
            f"encoder: '{path}' is not a .safetensors file that exists. "
            "Give one, or a timm name such as resnet18.tv_in1k."
        )
    import timm

    described = path.with_name("config.json")
    name = path.name.partition(".")[0]
    if path.name == _FILE and described.exists():
        description = json.loads(described.read_text())
        name = description.get("architecture", name)
        tag = description.get("pretrained_cfg", {}).get("tag")
        if tag and f"{name}.{tag}" in timm.list_pretrained(f"{name}.*"):
            return f"{name}.{tag}"
    if not timm.is_model(name):
        raise UserError(
            f"encoder: '{path}' does not say which architecture it holds. Name it after a timm "
            "model, as in resnet18.mine.safetensors, or keep timm's config.json beside it."
        )
    return path.stem if path.stem in timm.list_pretrained(f"{name}.*") else name


def _from_hub(name: str) -> tuple[str, Path]:
    from huggingface_hub import hf_hub_download, try_to_load_from_cache

    if name.replace(".", "").replace("_", "").replace("-", "").isalnum() and "." in name[1:-1]:
        cached = try_to_load_from_cache(f"timm/{name}", _FILE)
        if isinstance(cached, str):
            return name, Path(cached)
    import timm

    known = timm.list_pretrained()
    tagged = next((full for full in known if name in (full, full.partition(".")[0])), None)
    if tagged is None:
        raise UserError(
            f"encoder: timm has no pretrained model '{name}'. {nearest(name, [TINY, *known])}"
        )
    source = timm.models.get_pretrained_cfg(name)
    assert source is not None
    repository = (source.hf_hub_id or f"timm/{tagged}").partition("@")[0]
    filename = Path(source.hf_hub_filename or _FILE).with_suffix(".safetensors").name
    try:
        path = hf_hub_download(repository, filename.replace("pytorch_model", "model"))
    except Exception as error:
        raise UserError(
            f"encoder: could not download '{name}' from huggingface.co/{repository} "
            f"({type(error).__name__}). Fetch it on a connected machine and give the file's path."
        ) from error
    return f"{source.architecture}.{source.tag}", Path(path)
