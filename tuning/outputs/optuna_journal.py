"""A run as an Optuna study in a journal file, which optuna-dashboard opens."""

import tempfile
from pathlib import Path, PurePosixPath

import optuna
from optuna.distributions import (
    BaseDistribution,
    CategoricalDistribution,
    FloatDistribution,
    IntDistribution,
)
from optuna.storages.journal import JournalFileBackend, JournalFileOpenLock, JournalStorage
from optuna.trial import FrozenTrial, TrialState

from cbmtune.tuning.outputs.searched_settings import Searched
from cbmtune.tuning.spec.space import Choice, Dimension
from cbmtune.tuning.state.leaderboard import Leaderboard, TrialResult

_STATES = {"running": TrialState.RUNNING, "failed": TrialState.FAIL}


def study_journal(leaderboard: Leaderboard) -> bytes:
    """A trial for each configuration, in the order in which they were proposed."""
    spec, searched = leaderboard.run.spec, Searched(leaderboard)
    distributions = {name: _distribution(each) for name, each in searched.dimensions.items()}
    rows = dict.fromkeys([*spec.rows, *(each.proposal.row for each in leaderboard.all.values())])
    if any(rows):
        distributions["row"] = CategoricalDistribution(list(rows))
    optuna.logging.set_verbosity(optuna.logging.ERROR)
    with tempfile.TemporaryDirectory() as folder:
        path = str(Path(folder, "journal"))
        storage = JournalStorage(JournalFileBackend(path, JournalFileOpenLock(path)))
        name = PurePosixPath(leaderboard.run.store.uri).name
        study = optuna.create_study(storage=storage, study_name=name, direction="maximize")
        study.set_user_attr("metric", spec.metric)
        study.set_user_attr("concept_weight", spec.concept_weight)
        for result in sorted(leaderboard.all.values(), key=lambda s: s.proposal.number):
            study.add_trial(_trial(result, searched, distributions))
        return Path(path).read_bytes()


def _distribution(dimension: Dimension) -> BaseDistribution:
    if isinstance(dimension, Choice):
        return CategoricalDistribution(dimension.values)
    if isinstance(dimension.low, int):
        return IntDistribution(dimension.low, int(dimension.high), log=dimension.log)
    return FloatDistribution(dimension.low, dimension.high, log=dimension.log)


def _trial(
    result: TrialResult, searched: Searched, distributions: dict[str, BaseDistribution]
) -> FrozenTrial:
    """A reference counts as pruned, so that the study's best trial is the run's winner."""
    id_, scored = result.proposal.id, result.fits and not result.cause
    params = {name: values[id_] for name, values in searched.values.items() if id_ in values}
    params |= {"row": result.proposal.row} if "row" in distributions else {}
    facts: dict[str, object] = {"id": id_, "variant": result.config.variant}
    facts |= {"status": result.status, "reference": not result.config.kind.competes}
    facts |= {"folds": len(result.fits), "settings": result.settings}
    if result.cause:
        facts["cause"] = result.cause
    elif scored:
        facts |= {name: float(result.scores(name).mean()) for name in result.fits[0].scores}
    state = _STATES.get(result.status, TrialState.PRUNED)
    return optuna.trial.create_trial(
        state=TrialState.COMPLETE if result.ranks else state,
        value=result.objective if state == TrialState.PRUNED else None,
        params=params,
        distributions={name: distributions[name] for name in params},
        user_attrs=facts,
        intermediate_values={
            epoch: float(result.objectives(epoch).mean()) for epoch in result.scored if scored
        },
    )
