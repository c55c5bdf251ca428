"""From a run, a YAML file or what `best` gives, to one configuration that is ready to train."""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from cbmtune.cbm.config import Config, complete
from cbmtune.cbm.encoders.pretrained import Pretrained, find_for, find_pretrained
from cbmtune.cbm.plugins import is_import_path, require_consent
from cbmtune.cbm.registry import EMBEDDINGS
from cbmtune.cbm.suitability import require_suited
from cbmtune.cluster.documents import validate
from cbmtune.cluster.errors import UserError
from cbmtune.datasets.dataset import Dataset, open_dataset
from cbmtune.datasets.shifts.shift import Shift, shifted
from cbmtune.tuning.outputs.choice import choose
from cbmtune.tuning.spec.sweep_spec import read_yaml
from cbmtune.tuning.state.run import Run, read_run
from cbmtune.tuning.state.summary import Best, Results

Source = str | Path | Best | Results
_STAGED = ("model", "encoder")
"""While these settings stay, the weights that are staged in the run serve."""


@dataclass(frozen=True)
class Configuration:
    """A choice of settings, with the data and the encoder weights that it names."""

    chosen: Best
    config: Config
    dataset: Dataset
    pretrained: Pretrained
    run: Run | None
    """The run that it came from, if that can be read."""


def resolve(
    source: Source,
    trust: bool,
    id: str | None,
    variant: str | None,
    point: int | None,
    overrides: Mapping[str, Any],
) -> Configuration:
    """`id`, `variant` and `point` choose from a run. `overrides` has `data`, `seed` or settings."""
    source = source.out if isinstance(source, Results) else source
    if not isinstance(source, str | Path | Best):
        raise UserError(
            f"The source is a {type(source).__name__}. Give a run, a YAML file, or what `best` "
            "returns."
        )
    name = source.run or "The configuration" if isinstance(source, Best) else str(source)
    is_file = not isinstance(source, Best) and Path(source).suffix in (".yaml", ".yml")
    run, scored = None, None
    if not (is_file or isinstance(source, Best)):
        run = read_run(name)
        chosen = scored = choose(run, id, variant, point)
    elif (id, variant, point) != (None, None, None):
        given = name if is_file else "What `best` returns"
        raise UserError(f"{given} is one configuration. Give a run to choose from.")
    else:
        chosen = source if isinstance(source, Best) else validate(Best, read_yaml(name), name)
        with suppress(UserError):  # The settings stand without their run.
            run = read_run(chosen.run) if chosen.run else None
            scored = choose(run, chosen.id) if run and chosen.id and not is_file else None
    overrides = {key.removeprefix("space."): value for key, value in overrides.items()}
    asked = {key: [value] for key, value in (chosen.settings | overrides).items()}
    chosen = _overridden(chosen, overrides, name)
    dataset = _dataset(chosen, name)
    require_suited(asked, dataset)
    implied = {"encoder": EMBEDDINGS} if dataset.preparation.embedding else {}
    config = complete(chosen.settings | implied, len(dataset.schema.classes))
    if chosen.run and not is_file:
        require_consent([config.model, config.encoder], trust, name)
    same = (scored and scored.settings.get(n) == chosen.settings.get(n) for n in _STAGED)
    if not (run and all(same)):
        return Configuration(chosen, config, dataset, find_for(config), run)
    pretrained = run.pretrained(config)
    if is_import_path(code := pretrained.architecture):
        require_consent([code], trust, name)
        # A run holds no copy of the user's own encoder, which may have changed since.
        pretrained = pretrained.model_copy(update={"digest": find_pretrained(code).digest})
    return Configuration(chosen, config, dataset, pretrained, run)


def _overridden(chosen: Best, overrides: Mapping[str, Any], source: str) -> Best:
    own: dict[str, Any] = {key: overrides[key] for key in ("data", "seed") if key in overrides}
    settings = chosen.settings | {key: overrides[key] for key in overrides if key not in own}
    if "data" in own:
        own |= {"data": str(own["data"]), "fingerprint": None}
    if "seed" in own and chosen.shift:  # The seed draws the shift.
        own["fingerprint"] = None
    checked = validate(Config, settings, source).model_dump(by_alias=True)
    own["settings"] = {name: checked[name] for name in settings}
    return validate(Best, chosen.model_dump() | own, "train")


def _dataset(chosen: Best, source: str) -> Dataset:
    dataset = shifted(open_dataset(chosen.data), validate(Shift, chosen.shift, source), chosen.seed)
    if chosen.fingerprint not in (None, dataset.fingerprint):
        raise UserError(
            f"{dataset.uri} has changed since the sweep. "
            f"To train on it as it is, add data={dataset.uri}"
        )
    return dataset
