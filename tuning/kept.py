"""Fold weights and whole predictions, which only the leaders keep."""

from cbmtune.cbm.scoring import Prediction
from cbmtune.tuning.ledger import DamagedError, Ledger, at_once, unpack
from cbmtune.tuning.run import Run
from cbmtune.tuning.standings import Standing, Standings

FOLDER = "leaders"
WIDE = 64
"""With more classes and concept columns than this, predictions stay out of the ledger."""


def weights_name(key: str, epoch: int) -> str:
    return f"{FOLDER}/{key}.{epoch}.safetensors"


def predictions_name(key: str, epoch: int) -> str:
    return f"{FOLDER}/{key}.{epoch}.npz"


def read_predictions(run: Run, leader: Standing) -> list[Prediction]:
    """A leader's out-of-fold predictions at its chosen epoch, by fold."""
    ledger, epoch = Ledger(run.store), leader.epoch
    names = f"classes.{epoch}", f"concepts.{epoch}"

    def read(key: str) -> Prediction:
        try:
            arrays = ledger.arrays(key, names.__contains__)
            arrays = arrays or unpack(run.store, predictions_name(key, epoch))[1]
        except (FileNotFoundError, DamagedError):
            ledger.store.delete(f"fits/{key}.npz")
            raise DamagedError(
                f"{run.spec.out}/{predictions_name(key, epoch)} is missing or damaged. "
                "Run the same command again to redo it."
            ) from None
        return Prediction(*(arrays[name] for name in names))

    return at_once(run.store, read, leader.keys)


def tidy(standings: Standings) -> None:
    """Delete what was kept for configurations that have ended and do not lead."""
    running = {key for s in standings.open.values() for key in (*s.keys, *s.below)}
    wanted = set()
    for leader in standings.leaders:
        wanted |= {(key, str(leader.epoch)) for key in leader.keys}
        wanted |= {(key, str(leader.config.concept_epochs)) for key in leader.below}
    store = standings.run.store.child(FOLDER)
    spent = [
        name
        for name in store.list()
        if (place := tuple(name.split(".")[:2])) not in wanted and place[0] not in running
    ]
    at_once(store, store.delete, spent)
