import numpy as np
import pytest
from scipy import stats

import cbmtune
from cbmtune.cluster.errors import UserError
from cbmtune.datasets.folds import Folds
from cbmtune.tuning.outputs.comparisons import holm, paired_test, pareto_front


def test_the_paired_test_is_students_with_a_wider_variance():
    differences = np.array([0.03, 0.01, 0.04, -0.01, 0.02])
    plain = stats.ttest_1samp(differences, 0)
    assert paired_test(differences, 0).p == pytest.approx(plain.pvalue)
    assert paired_test(differences, 0).interval == pytest.approx(plain.confidence_interval())
    # (1/5 + 1/4) / (1/5) = 1.5²
    assert paired_test(differences, 1 / 4).p == pytest.approx(2 * stats.t.sf(plain[0] / 1.5, 4))
    assert paired_test(np.zeros(5), 1 / 4).p == 1


def test_with_two_folds_an_interval_stays_within_what_the_metric_allows(local, make_data):
    space = {"model": ["mvcbm", "coop", "random"], "lr": 1e-4}
    found = local(space, data=make_data(), sampler="grid", folds=2)
    assert max(abs(end) for each in found.summary.variants[1:] for end in each.interval) == 1


def test_holm_steps_down_and_keeps_the_order():
    assert holm([0.04, 0.01, 0.03, 0.6]) == pytest.approx([0.09, 0.04, 0.09, 0.6])
    assert holm([0.9, 0.8]) == [1, 1]


def test_the_front_holds_exactly_the_unbeaten():
    points = np.unique(np.random.default_rng(0).integers(9, size=(60, 3)), axis=0)
    beaten = [((points >= point).all(1) & (points > point).any(1)).any() for point in points]
    front = pareto_front(points)
    assert sorted(front) == np.flatnonzero(~np.array(beaten)).tolist()
    assert points[front, 0].tolist() == sorted(points[front, 0], reverse=True)


def test_a_default_sweep_compares_variants_at_equal_budget_with_references(local):
    found = local({"concept_epochs": 2}, trials=18)
    summary, rows = found.summary, {row["id"]: row for row in found.leaderboard}
    rivals = [each for each in summary.variants if not each.reference]
    assert len(rivals) == 3
    [budget] = {each.tried for each in rivals}
    assert budget >= 3
    for each in rivals:
        own = sorted(
            (row for row in rows.values() if row["variant"] == each.variant),
            key=lambda row: int(row["number"]),
        )
        assert each.id == max(own[:budget], key=lambda row: float(row["objective"]))["id"]
        assert each.difference == pytest.approx(each.score - rivals[0].score)
    references = {rows[each.id]["model"]: each for each in summary.variants if each.reference}
    assert references.keys() == {"standard", "true-concepts"}
    assert not any(rows[each.id]["rank"] for each in references.values())
    assert references["true-concepts"].difference > 0
    assert summary.paper.difference == pytest.approx(summary.paper.score - summary.raw)
    assert rows[summary.paper.id]["standardise"] == "False"
    assert summary.counts["planned"] == len(rows) == 20
    local({"concept_epochs": 2}, trials=18)
    assert not local.tasks


@pytest.mark.parametrize("folds", [5, None], ids=["folds", "a validation split"])
def test_only_a_near_twin_is_tied_with_the_winner(local, folds, monkeypatch):
    if folds is None:
        monkeypatch.setattr(
            "cbmtune.tuning.api.preflight.given_validation",
            lambda data: Folds.of(600, [range(300)]),
        )
    space = {"model": "coop", "alpha": 1, "epochs": 40, "lr": [1e-8, 1e-2, 1.00001e-2]}
    found = local(space, sampler="grid", folds=folds)
    assert found.summary.counts["folds"] == (folds or 1)
    assert found.summary.tied == (found.leaderboard[1]["id"],)


def test_best_chooses_a_point_a_variant_or_an_id(local):
    objectives = ["task", "concepts", "interventions"]
    found = local({"model": ["coop", "cem"]}, trials=14, objectives=objectives, prune=True)
    summary, rows = found.summary, {row["id"]: row for row in found.leaderboard}
    assert summary.objectives == ("auroc", "concept_auroc", "intervention_area")
    assert summary.counts["complete"] == 14
    for name in summary.objectives:
        top = max(float(row[name]) for row in rows.values())
        assert top in [float(rows[id_][name]) for id_ in summary.front]
    assert cbmtune.best(local.out, point=len(summary.front)).id == summary.front[-1]
    assert cbmtune.best(local.out, id=summary.best_id[:7]) == cbmtune.best(local.out)
    winner = cbmtune.best(local.out)
    for derived in ("leaderboard.csv", "summary.json", "best.yaml"):
        (local.out / derived).unlink()
    assert cbmtune.best(local.out) == cbmtune.best(local.out, id=winner.id) == winner
    cem = cbmtune.best(local.out, variant="cem")
    assert cem.id == next(id_ for id_, row in rows.items() if row["model"] == "cem")
    assert cem.settings["alpha"] == float(rows[cem.id]["alpha"])
    for choice, message in [
        ({"point": 99}, "no point 99"),
        ({"variant": "cop"}, "Did you mean 'coop'"),
        ({"id": ""}, "14 configurations"),
        ({"id": "a", "point": 1}, "only one"),
    ]:
        with pytest.raises(UserError, match=message):
            cbmtune.best(local.out, **choice)
