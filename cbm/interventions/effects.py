"""What a model has learnt about a concept, as plain data that needs no torch to be read."""

from collections.abc import Sequence

import numpy as np

from cbmtune.cbm.evaluation.metrics import Array
from cbmtune.datasets.schema import Frozen, Schema

EXPLANATION = (
    "An effect is the change in the calibrated log-odds of a class when one concept is changed and "
    "the others are left as predicted. It describes the model, and is no causal claim about the "
    "disease: concepts that go together can share or swap their effects."
)


class Effect(Frozen):
    concept: str
    """Its name, or that of a clinical variable."""
    change: str
    """What is compared, such as "yes against no"."""
    towards: str
    """The positive class of two. Of more, the class that the change favours most."""
    log_odds: float
    folds: tuple[float, ...] = ()
    """The same effect in each fold's model, where there are several."""

    @property
    def spread(self) -> float | None:
        return float(np.std(self.folds, ddof=1)) if self.folds else None


def list_effects(schema: Schema, effects: Array, folds: Sequence[Array]) -> list[Effect]:
    """From the model's effects [K + T, C] and those of the folds' models, the largest first."""
    changes = []
    for concept in (*schema.concepts, *schema.variables):
        if concept.kind == "categorical":
            changes += [(concept, f"{value} against the other values") for value in concept.values]
        elif concept.kind == "binary":
            changes.append((concept, " against ".join(reversed(concept.values))))
        else:
            changes.append((concept, "one standard deviation more"))
    classes = effects.argmax(1) if len(schema.classes) > 2 else [1] * len(effects)
    listed = (
        Effect(
            concept=concept.name,
            change=change,
            towards=schema.classes[at],
            log_odds=effects[column, at],
            folds=tuple(own[column, at] for own in folds if len(folds) > 1),
        )
        for column, ((concept, change), at) in enumerate(zip(changes, classes, strict=True))
    )
    return sorted(listed, key=lambda effect: -abs(effect.log_odds))
