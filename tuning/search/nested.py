"""Nested cross-validation: the search is repeated without each fold, and its winner scored on it.

Those searches, and their winners' refits, are runs inside the run. They are on the same data set,
so all read the same cached features, and their tasks share the same actors.
"""

from collections.abc import Iterator

from cbmtune.cbm.config import Config
from cbmtune.cluster.errors import UserError
from cbmtune.cluster.runtime.connect import Cluster
from cbmtune.datasets.dataset import Dataset
from cbmtune.datasets.folds import Folds
from cbmtune.datasets.groups import USUAL_FOLDS
from cbmtune.tuning.outputs.corrected_scores import nested
from cbmtune.tuning.search.scheduler import Search
from cbmtune.tuning.search.tasks import Outcome, Task
from cbmtune.tuning.state import artifacts
from cbmtune.tuning.state.run import Run
from cbmtune.tuning.state.summary import Nested


class NestedSearch(Search):
    def __init__(self, run: Run, started: float, dataset: Dataset) -> None:
        self.inner: list[Search] = []
        self.refits: dict[int, Search] = {}
        turns = run.folds + 2  # Its own, each inner search's, and the refits'.
        super().__init__(run, started, (0, 1 / turns))
        self.started, self.dataset, self.folds = started, dataset, run.read_split()
        for fold in range(run.folds):
            folds = self.folds.inner(dataset, fold, run.spec.folds or USUAL_FOLDS, run.spec.seed)
            turn = (fold + 1) / turns, (fold + 2) / turns
            self.inner.append(self._within(f"nested/{fold}", folds, None, turn))
        self.allocation.tasks = max(self.allocation.tasks, self.left)
        self._start_refits()

    @property
    def left(self) -> int:
        unstarted = len(self.inner) - len(self.refits)
        return super().left + unstarted + sum(search.left for search in self._subsearches())

    @property
    def may_go_on(self) -> bool:
        return super().may_go_on or any(search.may_go_on for search in self._subsearches())

    def next_task(self, cluster: Cluster) -> Task | None:
        task = super().next_task(cluster)
        for search in self._subsearches():
            task = task or search.next_task(cluster)
            self._start_refits()
        return task

    def finished(self, task: Task, outcome: Outcome, cluster: Cluster) -> None:
        Search.finished(self._search_of(task), task, outcome, cluster)
        self._start_refits()

    def lost(self, task: Task, cause: str) -> None:
        Search.lost(self._search_of(task), task, cause)
        self._start_refits()

    def result(self) -> Nested | None:
        """The nested score, once every outer fold has one, if the data can support it."""
        refits = [self.refits[fold].leaderboard for fold in sorted(self.refits)]
        if len(refits) < len(self.inner) or not all(refit.leaders for refit in refits):
            return None
        return nested(self.run, self.dataset, refits)

    def _subsearches(self) -> Iterator[Search]:
        yield from self.inner
        yield from list(self.refits.values())

    def _search_of(self, task: Task) -> Search:
        return next(s for s in (self, *self._subsearches()) if s.run.spec.out == task.run.spec.out)

    def _within(
        self, name: str, folds: Folds, only: Config | None, turn: tuple[float, float] = (0, 1)
    ) -> Search:
        search = Search(self.run.within(name, self.dataset, folds, only), self.started, turn)
        search.allocation = self.allocation
        return search

    def _start_refits(self) -> None:
        for fold, search in enumerate(self.inner):
            if fold in self.refits or search.left:
                continue
            if not search.leaderboard.leaders:
                raise UserError(f"The search without fold {fold} found no concept model.")
            artifacts.tidy(search.leaderboard)
            winner = search.leaderboard.leaders[0]
            self.refits[fold] = self._within(
                f"nested/{fold}/refit-{winner.proposal.id}-{winner.epoch}",
                self.folds.only(fold),
                winner.config.model_copy(update={"epochs": winner.epoch}),
            )
