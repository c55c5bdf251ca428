"""The real search, on invented scores, through any order of events that a cluster can bring."""

import itertools
import random
import shutil
import tempfile
from types import SimpleNamespace

import numpy as np
import pytest
from hypothesis import HealthCheck, Phase, settings
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    initialize,
    invariant,
    precondition,
    rule,
    run_state_machine_as_test,
)

from cbmtune.cluster.runtime.connect import Cluster
from cbmtune.tuning.api.preflight import check
from cbmtune.tuning.search import scheduler
from cbmtune.tuning.search.tasks import FitTask, InterventionTask, Outcome
from cbmtune.tuning.spec.sweep_spec import load_spec
from cbmtune.tuning.state import artifacts
from cbmtune.tuning.state.leaderboard import read_leaderboard
from cbmtune.tuning.state.ledger import Fit, Ledger

FOLDS = 3
RATES = [1e-4, 1e-3, 2e-3, 3e-3, 1e-2]
BOTH = {"model": "mvcbm", "fusion": "mean", "dropout": 0, "alpha": 1, "lr": RATES}
BOTH |= {"training": ["sequential", "joint"], "concept_epochs": [1, 2], "epochs": [4, 8]}
SPECS = {
    "defaults": {"finalists": 1, "space": {"epochs": [4, 8]}},
    "finalists": {"sampler": "random", "finalists": 4, "space": {"model": "coop", "epochs": 4}},
    "finite": {
        "sampler": "random",
        "space": BOTH | {"training": "sequential", "concept_lr": RATES[:4]},
    },
    "fine-tuned": {"sampler": "grid", "space": BOTH | {"finetune": "all", "concept_epochs": 1}},
}


class Machines:
    """All that this test knows of resources."""

    def __init__(self, slots):
        self.cluster = Cluster(cpus=slots, gpus=slots // 7, nodes=1, private=True)

    def next_task(self, search):
        return search.next_task(self.cluster)

    def finished(self, search, task, outcome):
        search.finished(task, outcome, self.cluster)

    measured = Outcome(parameters=100)


class Actor:
    """Writes what a trial actor would for a task, with scores that depend only on the fit."""

    def __init__(self, seed):
        self.seed, self.finished, self.clock = seed, set(), itertools.count()

    def score(self, request, epoch):
        quality = random.Random(f"{self.seed} {request.config_id}").random()
        noise = random.Random(f"{self.seed} {request.key} {epoch}").random()
        return quality + noise + (request.config.finetune != "none")

    def is_broken(self, task, request):
        return task.stage != "concepts" and int(request.key, 16) % 23 == self.seed

    def work(self, task, until=None, entries=None):
        """Train `until` an epoch, or to the end, and write so many `entries`, or all."""
        store, last = task.run.store, min(until or task.epochs[-1], task.epochs[-1])
        checkpoint = artifacts.checkpoint_name(request.key for request in task.requests)
        store.write(checkpoint, b"")
        folds, curves, fits = {}, {}, []
        for request in task.requests:
            folds.setdefault(request.config_id, []).append(request)
            if request.concept_key:
                needed = artifacts.weights_name(request.concept_key, request.config.concept_epochs)
                assert store.exists(needed)
        stopped = task.time_limited and last < task.epochs[-1]
        listed = {epoch for epoch in task.epochs if epoch <= last} | ({last} if stopped else set())
        epochs = sorted(listed | {rung for rung in task.rungs.earlier if rung <= last})
        for id_, own in folds.items():
            if len(own) == FOLDS and task.stage != "concepts":
                curves[id_] = {e: np.mean([self.score(r, e) for r in own]) for e in epochs}
        for epoch in epochs:
            for id_ in sorted(task.rungs.losers(epoch, curves, task.epochs)):
                del curves[id_]
                fits += [self.fit(task, r, epochs, epoch, "pruned") for r in folds.pop(id_)]
            for id_, own in folds.items() if epoch in listed else ():
                if id_ not in curves or curves[id_][epoch] >= task.keep_threshold:
                    for request in own:
                        store.write(artifacts.weights_name(request.key, epoch), b"")
        if stopped or last == task.epochs[-1]:
            status = "stopped" if stopped else "done"
            fits += [self.fit(task, r, epochs, last, status) for own in folds.values() for r in own]
        for fit in fits[:entries]:
            Ledger(store).enter(fit, {})
            if fit.status != "stopped":
                self.finished.add(fit.key)
        if entries is None and last == task.epochs[-1]:
            store.delete(checkpoint)

    def fit(self, task, request, epochs, last, status):
        epochs = [epoch for epoch in epochs if epoch <= last]
        objective = [self.score(request, epoch) for epoch in epochs]
        place = {"key": request.key, "stage": task.stage, "fold": request.fold}
        place["seconds"] = next(self.clock)
        return Fit(**place, status=status, epochs=epochs, objective=objective)


class AnyOrder(RuleBasedStateMachine):
    def __init__(self, run, folder, clock):
        super().__init__()
        self.run, self.out, self.clock = run, tempfile.mkdtemp(dir=folder), clock
        shutil.copy(f"{run.spec.out}/folds.json", self.out)
        self.search, self.damaged = None, False

    @initialize(
        seed=st.integers(0, 22), trials=st.integers(1, 10), slots=st.sampled_from([1, 3, 15])
    )
    def start(self, seed, trials, slots):
        self.actor, self.trials, self.machines = Actor(seed), trials, Machines(slots)
        self.run_command()

    def run_command(self):
        spec = self.run.spec.model_copy(update={"out": self.out, "trials": self.trials})
        self.run = self.run.model_copy(update={"spec": spec})
        stored = read_leaderboard(self.run).all.values()
        assert all(np.isfinite(r.objective) for r in stored if r.status in ("complete", "pruned"))
        self.search, self.tasks = scheduler.Search(self.run, self.clock.now), []
        unfinished = {r.proposal.id for r in stored if r.may_go_on and not r.cause}
        assert unfinished <= self.search.leaderboard.open.keys()
        complete = {r.proposal.id: r.objective for r in stored if r.ranks}
        now = read_leaderboard(self.run).all
        assert self.damaged or complete == {id_: now[id_].objective for id_ in complete}
        self.snapshot = self.search.leaderboard.snapshot()
        self.fill_slots()

    def fill_slots(self):
        search = self.search
        while task := self.machines.next_task(search):
            if isinstance(task, InterventionTask):
                assert artifacts.missing(self.run, self.winners_files()) == set()
            if not isinstance(task, FitTask):
                self.machines.finished(search, task, Outcome(row_size=8, columns=2))
                continue
            assert len(task.keys) == len(task.requests)
            assert all(task.keys.isdisjoint(other.keys) for other in self.tasks)
            # Damage can cost weights, and the fits that made them then train again.
            entered = {fit.key for fit in Ledger(self.run.store).fits(task.keys)}
            excused = self.damaged and entered <= search.leaderboard.due
            assert excused or task.keys.isdisjoint(self.actor.finished)
            self.actor.finished -= task.keys
            self.tasks.append(task)

    def end_task(self, place, until=None):
        task, outcome = self.tasks.pop(place % len(self.tasks)), self.machines.measured
        if any(self.actor.is_broken(task, request) for request in task.requests):
            outcome = Outcome(error="broken")
        else:
            self.actor.work(task, until)
        self.machines.finished(self.search, task, outcome)
        self.fill_slots()

    @precondition(lambda self: self.tasks)
    @rule(places=st.lists(st.integers(0, 14), min_size=1, max_size=12))
    def tasks_finish(self, places):
        for place in places:
            if self.tasks:
                self.end_task(place)

    @precondition(lambda self: self.tasks)
    @rule(place=st.integers(0, 14), until=st.integers(1, 3))
    def a_task_runs_out_of_time(self, place, until):
        self.end_task(place, until)

    @rule(until=st.sampled_from([None, 1, 3]), place=st.sampled_from([0, -1]))
    def the_search_runs_on(self, until, place):
        """To its end, with finalists stopped at an epoch if one is given."""
        for _ in range(1000):
            if not self.tasks:
                return
            self.end_task(place, until if self.tasks[place].time_limited else None)
        pytest.fail("The search does not end.")

    @precondition(lambda self: self.tasks)
    @rule(place=st.integers(0, 14), entries=st.integers(0, 4), times=st.sampled_from([1, 4]))
    def actors_are_lost(self, place, entries, times):
        for _ in range(times):
            if self.tasks:
                task = self.tasks.pop(place % len(self.tasks) if times == 1 else -1)
                if not any(self.actor.is_broken(task, request) for request in task.requests):
                    self.actor.work(task, entries=entries)
                self.search.lost(task, "killed")
                self.fill_slots()

    @rule(seconds=st.sampled_from([800, 3600]))
    def time_passes(self, seconds):
        self.clock.now += seconds

    @rule()
    def results_are_published(self):
        """A publication works on a snapshot, and the search may have gone on since."""
        artifacts.tidy(self.snapshot)
        self.snapshot = self.search.leaderboard.snapshot()

    @rule(more=st.integers(0, 5), slots=st.sampled_from([1, 3, 15]), written=st.integers(0, 3))
    def the_run_is_resumed(self, more, slots, written):
        """Some tasks had `written` their fits when the driver stopped, and were not counted."""
        artifacts.tidy(self.search.leaderboard)
        for task in self.tasks[:written]:
            if not any(self.actor.is_broken(task, request) for request in task.requests):
                self.actor.work(task)
        self.trials, self.machines = min(self.trials + more, 16), Machines(slots)
        self.run_command()

    @precondition(lambda self: self.actor.seed % 2)
    @rule(
        folder=st.sampled_from(["ledger/fits/", "ledger/configurations/", "leaders/"]),
        every=st.sampled_from([1, 2, 7]),
    )
    def the_run_is_resumed_after_damage(self, folder, every):
        store = self.run.store
        artifacts.tidy(self.search.leaderboard)
        for name in store.list(folder)[::every]:
            if folder == "leaders/":
                store.delete(name)
            else:
                store.write(name, store.read(name)[:-30])
            if folder == "ledger/fits/":
                self.actor.finished.discard(name.split("/")[-1].removesuffix(".npz"))
        self.damaged = True
        self.run_command()

    @rule()
    def the_run_is_resumed_with_late_folds(self):
        """The first release raced configurations out while their other folds were in training."""
        for result in self.search.leaderboard.all.values():
            if result.ranks:
                Ledger(self.run.store).propose(
                    result.proposal.model_copy(update={"raced_out": True})
                )
        self.run_command()

    @invariant()
    def no_fit_in_training_is_given_up(self):
        training = {key for task in self.tasks for key in task.keys}
        for result in self.search.leaderboard.all.values():
            assert not result.proposal.raced_out or training.isdisjoint(result.keys)

    @invariant()
    def the_best_with_all_its_folds_leads(self):
        leaderboard, scores = self.search.leaderboard, []
        for result in leaderboard.all.values():
            if [fit.status in ("done", "stopped") for fit in result.fits] == [True] * FOLDS:
                assert result.status == "complete" or result.cause
                scores += [result.objective] * result.ranks
        assert [leader.objective for leader in leaderboard.leaders] == sorted(scores)[::-1][:3]

    @invariant()
    def only_a_broken_configuration_fails(self):
        for result in self.search.leaderboard.all.values():
            if result.cause.endswith("broken"):
                assert any(int(key, 16) % 23 == self.actor.seed for key in result.keys)

    @invariant()
    def the_winner_has_its_weights(self):
        """While damaged fits are made again, one may lead that was never among the leaders."""
        if not (self.damaged and self.search.left):
            assert artifacts.missing(self.run, self.winners_files()) == set()

    def winners_files(self):
        return [n for w in self.search.leaderboard.leaders[:1] for n in artifacts.weight_files(w)]

    def teardown(self):
        """With time enough, any run finishes, and leaves no checkpoint and no stopped fit."""
        if self.search is None:
            return
        self.the_run_is_resumed(6, 3, 0)
        self.the_search_runs_on(None, 0)
        leaderboard = self.search.leaderboard
        artifacts.tidy(leaderboard)
        assert not self.search.left
        self.the_best_with_all_its_folds_leads()
        self.the_winner_has_its_weights()
        sound = (fit for result in leaderboard.ranked() if not result.cause for fit in result.fits)
        assert all(fit.status != "stopped" for fit in sound)
        if not leaderboard.count("failed"):
            assert self.run.store.list("checkpoints/") == []
        stored = read_leaderboard(self.run).ranked()
        assert [(r.proposal, r.status) for r in stored] == [
            (r.proposal, r.status) for r in leaderboard.ranked()
        ]


@pytest.fixture
def machine(name, tmp_path, monkeypatch):
    clock = SimpleNamespace(now=0, monotonic=lambda: clock.now)
    monkeypatch.setattr(scheduler, "time", clock)
    monkeypatch.setattr(scheduler, "_HOPELESS", 100)
    for slow in (
        "os.fsync",
        f"{scheduler.__name__}.write_board",
        f"{scheduler.__name__}.write_columns",
    ):
        monkeypatch.setattr(slow, lambda *_: None)
    spec = load_spec(SPECS[name], {"out": str(tmp_path / "first"), "folds": FOLDS, "hours": 1})
    run = check(spec, spec.dataset()).start(1, 0, "float32")
    return lambda: AnyOrder(run, tmp_path, clock)


@pytest.mark.parametrize("name", ["finalists"])
def test_a_winner_remains_while_all_leaders_train_on(machine):
    state = machine()
    state.start(seed=0, trials=6, slots=15)
    state.the_search_runs_on(until=1, place=0)
    assert [leader.may_go_on for leader in state.search.leaderboard.leaders] == [True] * 3
    leaders = [(s.proposal.id, s.objective) for s in state.search.leaderboard.leaders]
    state.the_run_is_resumed(more=0, slots=1, written=0)
    assert [(s.proposal.id, s.objective) for s in state.search.leaderboard.leaders] == leaders
    assert state.winners_files()
    state.the_winner_has_its_weights()


@pytest.mark.parametrize("name", SPECS)
def test_the_search_is_right_in_any_order(machine):
    run_state_machine_as_test(
        machine,
        settings=settings(
            max_examples=25,
            stateful_step_count=12,
            derandomize=True,
            database=None,
            deadline=None,
            phases=[Phase.generate],
            suppress_health_check=list(HealthCheck),
        ),
    )
