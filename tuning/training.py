"""`train`: from a run's winner, or a configuration file, to a saved model."""

from pathlib import Path
from typing import TYPE_CHECKING, Any

from cbmtune.cbm.config import Config, complete
from cbmtune.cbm.plugins import require_consent
from cbmtune.cbm.pretrained import find_for
from cbmtune.cluster.documents import validate
from cbmtune.cluster.errors import UserError
from cbmtune.cluster.paths import resolve_output
from cbmtune.cluster.storage import open_store
from cbmtune.datasets.dataset import open_dataset
from cbmtune.datasets.shifts import Shift, shifted
from cbmtune.tuning.progress import progress
from cbmtune.tuning.run import read_run
from cbmtune.tuning.spec import read_yaml
from cbmtune.tuning.summary import Best, best

if TYPE_CHECKING:
    from cbmtune.cbm.model import Model


def train(
    source: str | Path,
    out: str | Path,
    overwrite: bool = False,
    trust: bool = False,
    **overrides: Any,
) -> "Model":
    """Refit on all development subjects and save the model.

    `source` is a run, or a YAML file as `best` prints it. Keywords override `data`, `seed` or any
    setting. `trust` lets a run import the code that it names.
    """
    run = None if Path(source).suffix in (".yaml", ".yml") else read_run(source)
    chosen = best(source) if run else validate(Best, read_yaml(source), str(source))
    overrides = {key.removeprefix("space."): value for key, value in overrides.items()}
    own: dict[str, Any] = {key: overrides.pop(key) for key in ("data", "seed") if key in overrides}
    if "data" in own:
        own |= {"data": str(own["data"]), "fingerprint": None}
    if "seed" in own and chosen.shift:  # The seed draws the shift.
        own["fingerprint"] = None
    chosen = validate(Best, chosen.model_dump() | own, "train")
    given = validate(Config, chosen.settings | overrides, str(source))

    store = open_store(resolve_output(str(out)))
    if not overwrite and store.exists("model.json"):
        raise UserError(f"{store.uri} already holds a model. Choose another, or pass --overwrite.")
    dataset = shifted(
        open_dataset(chosen.data), validate(Shift, chosen.shift, str(source)), chosen.seed
    )
    if chosen.fingerprint not in (None, dataset.fingerprint):
        raise UserError(
            f"{dataset.uri} has changed since the sweep. "
            f"To train on it as it is, add data={dataset.uri}"
        )
    checked = given.model_dump(by_alias=True)
    config = complete(
        {n: checked[n] for n in chosen.settings | overrides}, len(dataset.schema.classes)
    )
    staged = run is not None and not overrides.keys() & {"model", "encoder"}
    pretrained = run.pretrained(config) if run and staged else find_for(config)
    if run:
        require_consent([config.model, pretrained.architecture], trust, str(source))

    from cbmtune.cbm.refit import refit

    total = config.epochs + config.concept_epochs * (config.stages[0] == "concepts")
    with progress("epochs") as update:
        done = iter(range(1, total + 1))
        update(0, total, "")
        model = refit(
            config, dataset, pretrained, chosen.seed, lambda: update(next(done), total, "")
        )
    model.save(store)
    return model
