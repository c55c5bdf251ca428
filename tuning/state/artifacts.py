"""A run's large files outside the ledger: weights, wide predictions and checkpoints.

This module names them, and decides how long each is needed.
"""

from collections.abc import Collection, Iterable

from cbmtune.cbm.config import digest
from cbmtune.cbm.evaluation.scoring import Prediction
from cbmtune.datasets.dataset import Dataset
from cbmtune.tuning.spec.space import Range
from cbmtune.tuning.state.leaderboard import LEADERS, Leaderboard, TrialResult
from cbmtune.tuning.state.ledger import DamagedError, Ledger, at_once, unpack
from cbmtune.tuning.state.run import Run

FOLDER = "leaders"
WIDE, _MOST_PREDICTIONS = 64, 500_000
"""Predictions stay out of the ledger with more classes and concept columns, or values in all."""


def is_wide(dataset: Dataset) -> bool:
    columns = len(dataset.schema.classes) + len(dataset.schema.columns)
    return columns > WIDE or columns * len(dataset) > _MOST_PREDICTIONS


def weights_name(key: str, epoch: int) -> str:
    return f"{FOLDER}/{key}.{epoch}.safetensors"


def predictions_name(key: str, epoch: int) -> str:
    return f"{FOLDER}/{key}.{epoch}.npz"


def checkpoint_name(keys: Iterable[str]) -> str:
    """A checkpoint is named after the fits still in its stack, which a later task will ask for."""
    return f"checkpoints/{digest(list(keys))}.npz"


def weight_names(result: TrialResult, fold: int) -> list[str]:
    """The files that make up one fold's model."""
    concepts = result.concept_keys[fold : fold + 1]
    names = [weights_name(key, result.config.concept_epochs) for key in concepts]
    return [*names, weights_name(result.keys[fold], result.epoch)]


def weight_files(result: TrialResult) -> dict[str, int]:
    """The files that make up all its fold models, each with its fold."""
    return {name: fold for fold in range(len(result.keys)) for name in weight_names(result, fold)}


def missing(run: Run, names: Collection[str]) -> set[str]:
    return set(names) - set(run.store.list(f"{FOLDER}/")) if names else set()


def read(run: Run, name: str) -> bytes:
    try:
        return run.store.read(name)
    except FileNotFoundError:
        raise DamagedError(f"{run.spec.out}/{name} is missing. Use a model from `train`.") from None


def read_predictions(run: Run, leader: TrialResult, redo: bool = False) -> list[Prediction]:
    """A leader's out-of-fold predictions at its chosen epoch, by fold.

    `redo` is for the sweep that holds the run: a fit that lacks them is then taken off the ledger.
    """
    ledger, epoch = Ledger(run.store), leader.epoch
    names = f"classes.{epoch}", f"concepts.{epoch}"

    def one(key: str) -> Prediction:
        try:
            arrays = ledger.arrays(key, names.__contains__)
            arrays = arrays or unpack(run.store, predictions_name(key, epoch))[1]
        except (FileNotFoundError, DamagedError):
            if redo:
                ledger.forget(key)
            raise DamagedError(
                f"{run.spec.out}/{predictions_name(key, epoch)} is missing or damaged. "
                "Run the sweep again to redo it."
            ) from None
        return Prediction(*(arrays[name] for name in names))

    return at_once(run.store, one, leader.keys)


def keep_threshold(leaderboard: Leaderboard) -> float:
    """The merit that a configuration must reach for its weights to be worth storing."""
    keepers = _keepers(leaderboard)
    if len(keepers) < LEADERS or all(result.may_go_on for result in keepers):
        return float("-inf")
    return keepers[-1].merit


def tidy(leaderboard: Leaderboard) -> None:
    """Delete the files that neither a leader nor any fit still to be made can need.

    The leaderboard may be an earlier snapshot, so the weights of fits unknown to it are left.
    """
    run, results = leaderboard.run, leaderboard.all.values()
    failed = {key for key, fit in leaderboard.fits.items() if fit.unfinished}
    unfinished = [r for r in results if r.may_go_on or failed.intersection(_keys([r]))]
    ended = _keys(results) - _keys(unfinished)
    reusable = {key for r in results if _may_recur(run, r) for key in r.concept_keys}
    wanted: set[str] = set()
    for leader in _keepers(leaderboard):
        wanted.update(predictions_name(key, leader.epoch) for key in leader.keys)
        wanted.update(weight_files(leader))
    spent = []
    for name in set(run.store.list(f"{FOLDER}/")) - wanted:
        key = name.partition("/")[2].partition(".")[0]
        if key in ended and not (key in reusable and name.endswith(".safetensors")):
            spent.append(name)
    checkpoints = set(run.store.list("checkpoints/"))
    if any(result.config.finetune == "none" for result in leaderboard.open.values()):
        # Any checkpoint of several fits may be in use: its name does not tell whose it is.
        checkpoints &= {checkpoint_name([key]) for key in ended}
    checkpoints -= {checkpoint_name([key]) for key in _keys(unfinished)}
    at_once(run.store, run.store.delete, [*spent, *checkpoints])


def _keys(results: Iterable[TrialResult]) -> set[str]:
    return {key for result in results for key in (*result.keys, *result.concept_keys)}


def _keepers(leaderboard: Leaderboard) -> list[TrialResult]:
    """The leaders. If all may yet train on to a worse score, also the best that will not."""
    leaders = leaderboard.leaders
    if not all(leader.may_go_on for leader in leaders):
        return leaders
    return leaders + [r for r in leaderboard.ranked() if r.ranks and not r.may_go_on][:1]


def _may_recur(run: Run, result: TrialResult) -> bool:
    """Whether the sampler could propose its concept stage again, now or with more `trials`."""
    if run.spec.sampler == "grid" or not result.concept_keys:
        return False
    settings = result.config.settings("concepts")
    dimensions = (run.spaces[""].dimension(name, settings) for name in settings)
    return not any(isinstance(each, Range) and isinstance(each.low, float) for each in dimensions)
