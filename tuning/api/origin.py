"""`from=RUN`: what a search takes from an earlier run on other data."""

import json
from contextlib import suppress
from typing import Any

import numpy as np

from cbmtune.cbm.config import SCOPES
from cbmtune.cbm.plugins import is_import_path
from cbmtune.cbm.suitability import require_suited
from cbmtune.cluster.errors import UserError
from cbmtune.cluster.storage.paths import resolve_output
from cbmtune.datasets.copies import blank_views, copies_of, signatures
from cbmtune.datasets.dataset import Dataset
from cbmtune.tuning.spec.space import Choice, Dimension
from cbmtune.tuning.spec.sweep_spec import Spec
from cbmtune.tuning.state.leaderboard import read_leaderboard
from cbmtune.tuning.state.run import FOLDS, Run, read_run
from cbmtune.tuning.state.searches import Origin

INHERITED = 5
"""How many of the earlier run's configurations go first."""
FEATURES = [name for name, scope in SCOPES.items() if scope.cache and scope.follows_search]
FEATURES += ["pooling", "projection"]


def read_origin(spec: Spec, dataset: Dataset) -> tuple[Origin, dict[str, Any]]:
    """The run that `from` names, and how it read its images, unless the new run reads otherwise."""
    earlier = read_run(resolve_output(str(spec.from_)))
    if earlier.spec.out == spec.out:
        raise UserError(f"from and out are both {spec.out}. To go on with it, leave `from` out.")
    ranked = [s for s in read_leaderboard(earlier).ranked() if s.ranks and not s.finalist]
    if not ranked:
        raise UserError(f"from is {earlier.spec.out}, which has no complete concept model.")
    space = earlier.space(ranked[0].proposal.search, ranked[0].proposal.row)
    features = {name: each for name, each in space.dimensions.items() if name in FEATURES}
    chosen = spec.space.keys() & {"encoder", "size", "finetune"}
    if (
        chosen
        or spec.sampler == "grid"
        or not all(_suits(name, each, dataset) for name, each in features.items())
    ):
        features = {}
    # The best epoch count depends on the number of subjects.
    dropped = {"epochs", *(() if features else FEATURES)}
    settings = (result.config.settings().items() for result in ranked[:INHERITED])
    best = [
        {n: v for n, v in own if n not in dropped and _suits(n, Choice((v,)), dataset)}
        for own in settings
    ]
    best = [own for own in best if "model" in own]
    code = [settings.get(name) for settings in best for name in ("model", "encoder")]
    code += space.listed("encoder") if features else ()
    for path in (str(each) for each in code if is_import_path(str(each))):
        if not spec.names(path):
            raise UserError(f"{earlier.spec.out} runs the code '{path}'. Name it in `space` too.")
    origin = Origin(run=str(earlier.spec.out), best=best, shared=_shared(earlier, dataset))
    return origin, {name: each.written() for name, each in features.items()}


def _suits(name: str, values: Dimension, dataset: Dataset) -> bool:
    """Whether the new data allows these values. It may lack masks, named views or pixels."""
    listed = values.values if isinstance(values, Choice) else (values.low, values.high)
    with suppress(UserError):
        require_suited({name: listed}, dataset)
        return True
    return False


def _shared(earlier: Run, dataset: Dataset) -> int:
    """Subjects with an image that the earlier run had. If its data is gone, their ids tell."""
    with suppress(UserError):
        then = earlier.dataset()
        views = np.isin(dataset.view_hashes, then.view_hashes) & ~blank_views(dataset)
        views |= copies_of(signatures(then), dataset)
        return int(np.logical_or.reduceat(views, dataset.offsets[:-1]).sum())
    return int(np.isin(dataset.ids, json.loads(earlier.store.read(FOLDS))["id"]).sum())
