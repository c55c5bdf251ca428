"""Fold weights and whole predictions, which only the leaders keep."""

from cbmtune.cbm.evaluation.scoring import Prediction
from cbmtune.tuning.state.leaderboard import Leaderboard, TrialResult
from cbmtune.tuning.state.ledger import DamagedError, Ledger, at_once, unpack
from cbmtune.tuning.state.run import Run

FOLDER = "leaders"
WIDE = 64
"""With more classes and concept columns than this, predictions stay out of the ledger."""


def weights_name(key: str, epoch: int) -> str:
    return f"{FOLDER}/{key}.{epoch}.safetensors"


def predictions_name(key: str, epoch: int) -> str:
    return f"{FOLDER}/{key}.{epoch}.npz"


def weight_names(leader: TrialResult, fold: int) -> list[str]:
    """The files that make up one fold's model."""
    concept_keys = (
        [weights_name(leader.concept_keys[fold], leader.config.concept_epochs)]
        if leader.concept_keys
        else []
    )
    return [*concept_keys, weights_name(leader.keys[fold], leader.epoch)]


def read(run: Run, name: str) -> bytes:
    try:
        return run.store.read(name)
    except FileNotFoundError:
        raise DamagedError(f"{run.spec.out}/{name} is missing. Use a model from `train`.") from None


def read_predictions(run: Run, leader: TrialResult, redo: bool = False) -> list[Prediction]:
    """A leader's out-of-fold predictions at its chosen epoch, by fold.

    With `redo`, which is only for the sweep that holds the run, a fit that lacks them is reopened.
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


def tidy(leaderboard: Leaderboard) -> None:
    """Delete what was kept for configurations that have ended and do not lead."""
    running = {
        key for s in leaderboard.all.values() if s.may_go_on for key in (*s.keys, *s.concept_keys)
    }
    store, folds = leaderboard.run.store, range(leaderboard.run.folds)
    wanted = {name for s in leaderboard.leaders for fold in folds for name in weight_names(s, fold)}
    wanted |= {predictions_name(key, s.epoch) for s in leaderboard.leaders for key in s.keys}
    idle = (n for n in store.list(f"{FOLDER}/") if n.partition("/")[2].split(".")[0] not in running)
    at_once(store, store.delete, [name for name in idle if name not in wanted])
