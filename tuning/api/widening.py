"""A stored run under a new command, which may change all but its data, folds and seed."""

import logging
from dataclasses import replace
from typing import Any

from cbmtune.cbm.config import ENGINE
from cbmtune.cluster.errors import UserError
from cbmtune.datasets.dataset import Dataset
from cbmtune.tuning.api.origin import read_origin
from cbmtune.tuning.api.preflight import check_search, guess_defaults
from cbmtune.tuning.outputs.progress import say
from cbmtune.tuning.spec.defaults import CORRECTABLE, Defaults
from cbmtune.tuning.spec.sweep_spec import Spec
from cbmtune.tuning.state.leaderboard import Leaderboard, read_leaderboard
from cbmtune.tuning.state.ledger import Ledger
from cbmtune.tuning.state.run import Run
from cbmtune.tuning.state.searches import Scoring
from cbmtune.tuning.state.summary import INTERVENTIONS

_FIXED = ("data", "folds", "repeats", "holdout", "seed", "shift")


def go_on(stored: Run, spec: Spec, dataset: Dataset) -> Run:
    """Store the run as this command has it. A command that is refused changes nothing."""
    changes = _changes(stored, spec, dataset)
    if refused := [changes[name] for name in _FIXED if name in changes]:
        raise UserError(
            f"{spec.out} holds a sweep on other data or folds: {'; '.join(refused)}. Its scores "
            f"would not compare. Choose another `out`, and add from={spec.out} to begin with its "
            "best configurations."
        )
    _check_engine(stored)
    spec = spec.model_copy(update={"folds": spec.folds or stored.spec.folds})
    run = stored.model_copy(update={"spec": spec, "commanded": True})
    if changes:
        run = _widened(stored, run, dataset)
        say(f"Going on with {spec.out}, where {'; '.join(changes.values())}.")
        _shelve(stored, run)
    if run.scoring != stored.scoring:
        run.store.delete(INTERVENTIONS)  # The same winner may now have another epoch count.
    run.save()
    return run


def _changes(stored: Run, spec: Spec, dataset: Dataset) -> dict[str, str]:
    before, now = stored.spec.identity(), spec.identity()
    for own in (own for own in (before, now) if "first" in own):
        own["first"] = list(own["first"])
    before["folds"] = stored.folds // stored.spec.repeats
    now["folds"] = spec.folds or before["folds"]
    before["data"], now["data"] = stored.fingerprint[:12], dataset.fingerprint[:12]
    return {
        name: f"{name.rstrip('_')} was {before.get(name, 'not set')} and is now "
        f"{now.get(name, 'not set')}"
        for name in before | now
        if before.get(name) != now.get(name)
    }


def _check_engine(stored: Run) -> None:
    if stored.engine > ENGINE:
        raise UserError(f"{stored.spec.out} was begun by a later cbm-tune. Upgrade to resume it.")
    if stored.engine < ENGINE:
        logging.getLogger(__name__).warning(
            "%s was begun by an earlier cbm-tune, which trained a little differently. Its "
            "finished fits are kept, and any others train as this version does. To have all "
            "fits from one version, choose another `out`.",
            stored.spec.out,
        )


def _widened(stored: Run, run: Run, dataset: Dataset) -> Run:
    spec, searches = run.spec, stored.searches
    number = next((n for n, each in searches.items() if each.is_of(spec)), len(searches))
    defaults = _defaults(stored, number, spec, dataset)
    origin = stored.origin
    if spec.from_ and spec.from_ != stored.spec.from_:
        origin, _ = read_origin(spec, dataset)
    weights = check_search(spec, dataset, defaults, stored.read_split(), origin, stored.encoders)
    new = {name: own for name, own in weights.items() if name not in stored.encoders}
    run.stage(new)
    update: dict[str, Any] = {
        "search": number,
        "other_searches": {n: each for n, each in searches.items() if n != number},
        "defaults": defaults.space,
        "finalists": defaults.finalists,
        "references": defaults.references,
        "origin": origin,
        "precision": stored.precision if spec.precision == "auto" else spec.precision,
        "encoders": stored.encoders
        | {name: own.model_copy(update={"location": ""}) for name, own in new.items()},
    }
    if Scoring.of(spec) != stored.scoring:
        update["scorings"] = tuple(dict.fromkeys((*stored.scorings, stored.scoring)))
    if update["precision"] != stored.precision:
        say(f"Every fit trains again, since one in {stored.precision} would not compare.")
    if spec.nested and searches.keys() - {number} and not stored.spec.nested:
        say(
            "The nested score covers only the searches that ran with nested=true. To cover the "
            "earlier ones, run their commands again with it."
        )
    return run.changed(**update)


def _defaults(stored: Run, number: int, spec: Spec, dataset: Dataset) -> Defaults:
    """The run's own defaults, but for those that the change of spec bears on.

    Another machine, time limit or version would choose others, and so other features.
    """
    then = stored.searches.get(number, stored.searches[stored.search])
    earlier = then.spec.model_copy(update={"hours": spec.hours})
    before, after = (
        guess_defaults(each, dataset, stored.began_on_gpus) for each in (earlier, spec)
    )
    if number in stored.searches:
        own = Defaults(then.defaults, then.finalists, then.references)
        asked = (
            n for n in ("finalists", "references") if getattr(spec, n) != getattr(then.spec, n)
        )
        return replace(own, **{name: getattr(after, name) for name in asked})
    kept = {n: v for n, v in then.defaults.items() if before.space.get(n) == after.space.get(n)}
    changed = {n: v for n, v in after.space.items() if before.space.get(n) != v}
    return replace(after, space=kept | changed | (CORRECTABLE if stored.checks_corrections else {}))


def _shelve(stored: Run, run: Run) -> None:
    """Set aside the unfinished configurations that the new command does not ask for."""
    if run.search == stored.search:
        return
    before, wants = read_leaderboard(stored), Leaderboard(run).wants
    for result in before.all.values():
        fits = (before.fits.get(key) for key in (*result.keys, *result.concept_keys))
        unfinished = result.status == "running" or any(fit and fit.unfinished for fit in fits)
        if unfinished and not wants(result.proposal):
            Ledger(run.store).propose(result.proposal.model_copy(update={"shelved": True}))
