"""Adding the sparse concepts' pooled scores to the fits of one configuration."""

from collections.abc import Sequence

import numpy as np

from cbmtune.cbm.evaluation.scoring import CONCEPT_AUROC
from cbmtune.cbm.evaluation.sparse_concepts import pool
from cbmtune.tuning.state.ledger import Fit


def with_pooled_concepts(fits: Sequence[Fit], concept_weight: float) -> tuple[Fit, ...]:
    """The fits with concept AUROC, concept AUPR and the objective over all scorable concepts.

    The ledger has those over the concepts that every fold can score. A sparse concept adds the same
    term to each fold. Until the folds so far hold both of its values, its AUROC counts as 0.5.
    """
    if not (fits and fits[0].sketches):
        return tuple(fits)
    weights = np.array(fits[0].sketches[0].weights)
    pooled: dict[str, dict[int, float]] = {CONCEPT_AUROC: {}, "concept_aupr": {}}
    for epoch in {epoch for fit in fits for epoch in fit.epochs}:
        ranking = pool([f.sketches[f.epochs.index(epoch)] for f in fits if epoch in f.epochs])
        pooled[CONCEPT_AUROC][epoch] = weights @ np.nan_to_num(ranking.auroc, nan=0.5)
        pooled["concept_aupr"][epoch] = weights @ ranking.average_precision

    def completed(fit: Fit) -> Fit:
        dense = {name: np.array(fit.scores.get(name, 0.0)) for name in pooled}
        whole = {
            name: (1 - weights.sum()) * dense[name] + [by_epoch[epoch] for epoch in fit.epochs]
            for name, by_epoch in pooled.items()
        }
        objective = fit.objective + concept_weight * (whole[CONCEPT_AUROC] - dense[CONCEPT_AUROC])
        scores = fit.scores | {name: tuple(values.tolist()) for name, values in whole.items()}
        return fit.model_copy(update={"objective": tuple(objective.tolist()), "scores": scores})

    return tuple(map(completed, fits))
