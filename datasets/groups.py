"""Groups of subjects: joining them, and counting what they hold."""

from collections.abc import Hashable, Iterable, Sequence

import numpy as np
from numpy.typing import NDArray

Indices = NDArray[np.int64]

USUAL_FOLDS = 5


def tied_pairs(ties: Iterable[Iterable[Hashable]]) -> Indices:
    """[pairs, 2]: each item, paired with the first item that shares one of its keys."""
    first: dict[Hashable, int] = {}
    pairs = ((first.setdefault(tie, item), item) for item, own in enumerate(ties) for tie in own)
    return np.array([pair for pair in pairs if pair[0] != pair[1]], np.int64).reshape(-1, 2)


def connected(count: int, *pairs: Indices) -> Indices:
    """[count]: each item's connected component in the graph of these pairs, by its first item."""
    edges = np.concatenate(pairs)
    if not len(edges):  # Importing SciPy takes longer than a small import does.
        return np.arange(count)
    from scipy.sparse import coo_array, csgraph

    graph = coo_array((np.ones(len(edges), bool), edges.T), (count, count))
    components = csgraph.connected_components(graph, directed=False)[1]
    return np.asarray(np.unique(components, return_index=True)[1][components])


def classes_by_group(labels: Indices, groups: Indices, classes: int) -> NDArray[np.bool_]:
    """[groups, classes]: whether the group has a subject of that class."""
    holds = np.zeros((groups.max() + 1, classes), bool)
    holds[groups, labels] = True
    return holds


def rarest_class(holds: NDArray[np.bool_]) -> Indices:
    """Each group's stratum: of the classes it holds, the one that the fewest groups hold."""
    by_rarity = np.argsort(holds.sum(axis=0), kind="stable")
    return np.asarray(by_rarity[holds[:, by_rarity].argmax(axis=1)])


def straddling(groups: Sequence[Hashable], folds: Sequence[int]) -> list[tuple[int, int]]:
    """Pairs of subjects that are in one group but in two folds."""
    pairs = tied_pairs([group] for group in groups).tolist()
    return [(one, other) for one, other in pairs if folds[one] != folds[other]]
