"""Finding an encoder's pretrained weights. A name that is cached needs no torch and no network."""

import hashlib
import json
from importlib.util import find_spec
from pathlib import Path

from pydantic import BaseModel, ConfigDict

from cbmtune.cbm.config import Config
from cbmtune.cbm.plugins import code_digest, is_import_path
from cbmtune.cluster.errors import UserError, nearest

TINY, RADIOMICS, CLIP = "tiny", "radiomics", "clip"
_CLIP_REPOSITORY = "timm/vit_base_patch32_clip_224.openai"
_FILE = "model.safetensors"


class Pretrained(BaseModel):
    """An architecture, and the weights that it starts from."""

    model_config = ConfigDict(frozen=True)

    architecture: str
    digest: str = ""
    """Of the weights file; empty for seeded random weights. Of the code, for an import path."""
    location: str = ""
    """Where this process finds the file: a path or a URI."""
    clip: "Pretrained | None" = None
    """What teaches a label-free model its concepts."""

    @property
    def has_file(self) -> bool:
        return bool(self.digest) and not is_import_path(self.architecture)


def find_for(config: Config) -> Pretrained:
    clip = find_clip() if config.recipe.solver == "label-free" else None
    return find_pretrained(config.encoder).model_copy(update={"clip": clip})


def find_pretrained(encoder: str) -> Pretrained:
    """Resolve the `encoder` setting, downloading a timm model's weights if need be."""
    if encoder == RADIOMICS:
        _require("skimage", "radiomics")
    if encoder in (TINY, RADIOMICS):
        return Pretrained(architecture=encoder)
    if is_import_path(encoder):
        return Pretrained(architecture=encoder, digest=code_digest(encoder))
    if "/" in encoder or Path(encoder).suffix in (".safetensors", ".pt", ".pth", ".bin", ".ckpt"):
        path = Path(encoder).expanduser().absolute()
        architecture = _architecture_of(path)
    else:
        architecture, path = _from_hub(encoder)
    return _of_file(architecture, path)


def find_clip() -> Pretrained:
    _require("open_clip", "clip")
    return _of_file(
        "ViT-B-32-quickgelu", _download(_CLIP_REPOSITORY, "open_clip_model.safetensors")
    )


def _require(module: str, extra: str) -> None:
    if find_spec(module) is None:
        raise UserError(f"This model needs an extra. In the checkout: pip install '.[{extra}]'")


def _of_file(architecture: str, path: Path) -> Pretrained:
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
    from huggingface_hub import try_to_load_from_cache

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
    path = _download(repository, filename.replace("pytorch_model", "model"))
    return f"{source.architecture}.{source.tag}", path


def _download(repository: str, filename: str) -> Path:
    from huggingface_hub import hf_hub_download, try_to_load_from_cache

    try:
        cached = try_to_load_from_cache(repository, filename)
        return Path(cached if isinstance(cached, str) else hf_hub_download(repository, filename))
    except Exception as error:
        raise UserError(
            f"Could not download {filename} from huggingface.co/{repository} "
            f"({type(error).__name__}). Fetch it on a connected machine, and copy HF_HOME here."
        ) from error
