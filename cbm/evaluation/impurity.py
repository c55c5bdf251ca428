"""The oracle impurity score: what learnt concepts reveal of each other, beyond the true ones."""

import numpy as np
import torch
from torch.nn import functional

from cbmtune.cbm.evaluation.auroc_aupr import Ranking
from cbmtune.cbm.evaluation.metrics import Array
from cbmtune.cbm.layers import Linear, perceptron

_STEPS, _BATCH, _HIDDEN = 150, 128, 16
_PROBES_AT_ONCE = 4096


def oracle_impurity(learnt: Array, truth: Array, groups: Array) -> float:
    """2 ‖P − O‖ / K, for learnt concepts and binary true ones [n, K].

    P_ij is the AUROC of a probe that predicts true concept j from learnt concept i, on a third of
    the groups that it did not train on. O_ij is the same from true concept i.
    """
    group_of = np.unique(groups, return_inverse=True)[1]
    held = np.random.default_rng(0).permutation(group_of.max() + 1)[group_of] % 3 == 0
    gaps = _probe(learnt, truth, held) - _probe(np.nan_to_num(truth, nan=0.5), truth, held)
    return float(2 * np.sqrt(np.nanmean(gaps**2)))


def _probe(inputs: Array, truth: Array, held: Array) -> Array:
    """[K × K] held-out AUROCs. The probes train as one stack, or a few if there are very many."""
    x = torch.tensor(((inputs - inputs.mean(0)) / (inputs.std(0) + 1e-6)).T, dtype=torch.float32)
    y, count = torch.tensor(truth.T), truth.shape[1]
    train, test = (torch.tensor(np.flatnonzero(part)) for part in (~held, held))
    scores = []
    for pairs in torch.arange(count * count).split(_PROBES_AT_ONCE):
        source, target, seeds = pairs[:, None] // count, pairs[:, None] % count, [(0,)] * len(pairs)
        probes = perceptron(seeds, "probe", (1, _HIDDEN)).append(Linear(seeds, "out", _HIDDEN, 1))
        optimiser, random = torch.optim.Adam(probes.parameters(), 0.03), np.random.default_rng(0)
        for _ in range(_STEPS):
            batch = train[random.integers(len(train), size=_BATCH)]
            logits, values = probes(x[source, batch, None])[..., 0], y[target, batch]
            optimiser.zero_grad()
            functional.binary_cross_entropy_with_logits(
                logits, values.nan_to_num(), (~values.isnan()).float(), reduction="sum"
            ).backward()
            optimiser.step()
        with torch.no_grad():
            answers = torch.cat([probes(x[source, part, None]) for part in test.split(_BATCH)], 1)
        known = y[target, test].numpy()
        scores.append(Ranking(known == 1, known == 0, answers[..., 0].numpy()).auroc)
    return np.concatenate(scores)
