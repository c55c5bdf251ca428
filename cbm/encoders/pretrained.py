"""Finding an encoder's pretrained weights. A name that is cached needs no torch and no network."""

import hashlib
import re
from importlib.util import find_spec
from pathlib import Path

from pydantic import BaseModel, ConfigDict

from cbmtune.cbm.config import Config
from cbmtune.cbm.encoders.timm_config import FILE as CONFIG_FILE
from cbmtune.cbm.encoders.timm_config import TimmConfig, read_timm_config
from cbmtune.cbm.plugins import build_encoder, code_digest, is_import_path, network_digest
from cbmtune.cbm.registry import EMBEDDINGS
from cbmtune.cluster.errors import UserError, nearest

TINY, RADIOMICS, CLIP = "tiny", "radiomics", "clip"
_CLIP_REPOSITORY = "timm/vit_base_patch32_clip_224.openai"
_FILE = "model.safetensors"
_FOLDER_PREFIX = "local-dir:"


class Pretrained(BaseModel):
    """An architecture, and the weights that it starts from."""

    model_config = ConfigDict(frozen=True)

    architecture: str
    digest: str = ""
    """A hash of the weights file and any `timm_config`; empty for seeded random weights.

    For an import path it is that of the code, and for an encoder also "-" and that of the network
    which the code builds. Runs of version 0.1 lack the second part.
    """
    timm_config: TimmConfig = TimmConfig()
    location: str = ""
    """Where this process finds the file: a path or a URI."""
    clip: "Pretrained | None" = None
    """The CLIP model that scores the concepts for a label-free CBM."""

    @property
    def has_file(self) -> bool:
        return bool(self.digest) and not is_import_path(self.architecture)


def find_for(config: Config) -> Pretrained:
    clip = find_clip() if config.kind.solver == "label-free" else None
    return find_pretrained(config.encoder).model_copy(update={"clip": clip})


def find_pretrained(encoder: str) -> Pretrained:
    """Resolve the `encoder` setting, downloading a timm model's weights if need be."""
    if encoder == RADIOMICS:
        _require("skimage", "radiomics")
    if encoder in (TINY, RADIOMICS, EMBEDDINGS):
        return Pretrained(architecture=encoder)
    if hub := re.fullmatch(r"hf[-_]hub:([^@]*)(?:@(.+))?", encoder):
        described = _download(hub[1], CONFIG_FILE, hub[2])
        return _checked(_download(hub[1], _FILE, hub[2]), *read_timm_config(described))
    if is_import_path(encoder):
        digest = f"{code_digest(encoder)}-{network_digest(build_encoder(encoder))}"
        return Pretrained(architecture=encoder, digest=digest)
    local = "/" in encoder or encoder.startswith(_FOLDER_PREFIX)
    if local or Path(encoder).suffix in (".safetensors", ".pt", ".pth", ".bin", ".ckpt"):
        path = Path(encoder.removeprefix(_FOLDER_PREFIX)).expanduser().absolute()
        path = path / _FILE if path.is_dir() else path
        return _checked(path, *_description_of(path))
    return _of_file(*_from_hub(encoder))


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


def _checked(path: Path, architecture: str, config: TimmConfig) -> Pretrained:
    """Weights from outside timm's own list, which may not be those of their architecture."""
    from cbmtune.cbm.encoders.timm_networks import require_fit

    require_fit(architecture, config, str(path))
    found = _of_file(architecture, path)
    if config == TimmConfig():
        return found
    digest = hashlib.sha256(f"{found.digest}{config.model_dump_json()}".encode()).hexdigest()[:20]
    return found.model_copy(update={"digest": digest, "timm_config": config})


def _description_of(path: Path) -> tuple[str, TimmConfig]:
    """A file's architecture, from the `config.json` beside it or else from its name."""
    if path.suffix != ".safetensors" or not path.is_file():
        raise UserError(
            f"encoder: '{path}' is not a .safetensors file that exists. Give one, a timm name "
            "such as resnet18.tv_in1k, or hf-hub:OWNER/NAME."
        )
    import timm

    described, name = path.with_name(CONFIG_FILE), path.name.partition(".")[0]
    named = timm.is_model(name)
    # Beside a file that is named after its architecture, config.json may be about something else.
    if described.exists() and (not named or f'"{name}"'.encode() in described.read_bytes()):
        return read_timm_config(described)
    if not named:
        raise UserError(
            f"encoder: '{path}' does not say which architecture it holds. Name it after a timm "
            "model, as in resnet18.mine.safetensors, or keep timm's config.json beside it."
        )
    return path.stem if path.stem in timm.list_pretrained(f"{name}.*") else name, TimmConfig()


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


def _download(repository: str, filename: str, revision: str | None = None) -> Path:
    from huggingface_hub import hf_hub_download, try_to_load_from_cache

    try:
        cached = try_to_load_from_cache(repository, filename, revision=revision)
        if isinstance(cached, str):
            return Path(cached)
        return Path(hf_hub_download(repository, filename, revision=revision))
    except Exception as error:
        raise UserError(
            f"Could not download {filename} from huggingface.co/{repository} "
            f"({type(error).__name__}). Check the name, or fetch it on a connected machine and "
            "copy HF_HOME here."
        ) from error
