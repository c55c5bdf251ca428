"""Every shortcut of the training loop gives what the plain path gives."""

from dataclasses import astuple, replace
from functools import partial

import numpy as np
import pytest
import torch

from cbmtune.cbm.evaluation.metrics import METRICS
from cbmtune.cbm.fusion import Lstm, Mean
from cbmtune.cbm.training import loader
from cbmtune.cbm.training.batches import Member, epoch_order
from cbmtune.cbm.training.early_stopping import EarlyStopping, inner_split
from cbmtune.cbm.training.optimiser import BroadcastOptimiser, FusedOptimiser, ParamGroup

HELD_OUT = np.arange(500, 600)
KINDS = [
    {"model": "coop", "fusion": "mean"},
    {"model": "coop", "fusion": "lstm", "augment": "paper"},
    {"model": "mvcbm", "training": "joint", "gamma": 0.5, "standardise": True},
    {"model": "mvcbm", "training": "sequential", "fusion": "lstm"},
    {"model": "cem", "fusion": "attention", "optimiser": "sgd"},
    {"model": "cbm-ar", "plateau": 1, "patience": 2},
    {"model": "ssmvcbm", "concept_noise": 0.3},
]
TRAINED = [{"finetune": "last", "augment": "flips"}, {"finetune": "all", "augment": "paper"}]
TRAINED += [{"finetune": "all", "average": True, "mirror": True, "zoom": 1.5}]


def answers(stack, member=0):
    logits = stack.predict([HELD_OUT] * len(stack.members))[member]
    return np.hstack([logits.concepts, logits.classes])


@pytest.mark.parametrize("kind", KINDS, ids=str)
def test_a_stacked_model_equals_the_same_model_alone(stack_of, configure, kind):
    """Its neighbours differ in subjects, steps an epoch, rate, schedule, dropout and weights."""
    other = {
        "lr": 1e-2,
        "concept_lr": 1e-2,
        "alpha": 3,
        "gamma": 0,
        "dropout": 0.2,
        "halve_every": 1,
    }
    pairs = [(configure(**kind), 64), (configure(**kind), 65), (configure(**kind | other), 41)]
    together = stack_of(*pairs)
    together.train(3)
    for member, pair in enumerate(pairs):
        alone = stack_of(pair)
        alone.train(3)
        np.testing.assert_allclose(answers(together, member), answers(alone), atol=1e-4)
        assert together.losses()[member] == pytest.approx(alone.losses()[0], abs=1e-5)


def test_dropping_members_leaves_the_others_on_their_course(stack_of, configure):
    pairs = [(configure(model="coop", lr=lr), 64) for lr in (1e-3, 3e-3, 1e-2)]
    whole, cut = stack_of(*pairs), stack_of(*pairs)
    whole.train(4)
    cut.train(2)
    cut = cut.only([2])
    cut.train(4)
    np.testing.assert_allclose(answers(cut), answers(whole, 2), atol=1e-4)


def test_a_diverging_member_does_not_touch_its_neighbour(stack_of, configure):
    together, alone = (
        stack_of((configure(lr=1e30), 41), (configure(), 64)),
        stack_of((configure(), 64)),
    )
    together.train(2)
    alone.train(2)
    assert not np.isfinite(together.losses()[0])
    np.testing.assert_allclose(answers(together, 1), answers(alone), atol=1e-4)


@pytest.mark.parametrize("kind", [KINDS[1], *TRAINED], ids=str)
def test_a_short_run_is_exactly_the_start_of_a_long_one(stack_of, configure, kind):
    short = stack_of((configure(**kind, epochs=2, halve_every=1), 48))
    short.train(2)
    long = stack_of((configure(**kind, epochs=9, halve_every=1), 48))
    long.train(1)
    answers(long)
    long.train(2)
    np.testing.assert_array_equal(answers(long), answers(short))


@pytest.mark.parametrize("kind", [KINDS[1], *TRAINED], ids=str)
def test_a_checkpoint_within_an_epoch_continues_exactly(stack_of, configure, kind):
    first, second = (stack_of((configure(**kind, dropout=0.3), 64)) for _ in range(2))
    first.train(1)
    next(first.steps())
    second.restore(first.state(), first.epoch, first.step)
    first.train(3)
    second.train(3)
    np.testing.assert_array_equal(answers(second), answers(first))


@pytest.mark.parametrize("kind", [*KINDS[:2], *TRAINED], ids=str)
def test_a_prediction_does_not_depend_on_its_batch(stack_of, configure, kind):
    stack = stack_of((configure(**kind), 64))
    stack.train(1)
    alone = [stack.predict([HELD_OUT[[i]]])[0].classes[0] for i in range(12)]
    np.testing.assert_allclose(alone, stack.predict([HELD_OUT])[0].classes[:12], atol=1e-5)


@pytest.mark.parametrize("start", [{}, {"target_layers": "none", "warm_start": True}], ids=str)
def test_averaging_gives_a_recent_mean_of_the_plain_runs_weights(stack_of, configure, start):
    configs = (configure(finetune="all", average=average, **start) for average in (False, True))
    plain, averaged = (stack_of((config, 64)) for config in configs)
    averaged.train(2)
    trail = []
    for _ in range(2):
        for _ in plain.steps():
            trail.append({name: value.clone() for name, value in plain.weights(0).items()})
        trail.append({name: value.clone() for name, value in plain.weights(0).items()})
    for name, found in averaged.weights(0).items():
        if found.is_floating_point():
            mean = trail[0][name]
            for done, weights in enumerate(trail[1:], 1):
                mean = mean.lerp(weights[name], 8 / (done + 8))
            torch.testing.assert_close(found, mean)


def test_features_are_standardised_on_the_training_part_alone(stack_of, configure):
    stack = stack_of(*((configure(standardise=True), count) for count in (64, 200)))
    rows = stack.heads.standardiser(torch.tensor(stack.feed.rows)[None, :, None])[:, :, 0]
    for member, count in enumerate((64, 200)):
        assert rows[member, :count].mean(0).abs().max() < 1e-4
        assert rows[member, count:].mean(0).abs().max() > 0.01
        assert rows[member, :count].std(0, correction=0).max() == pytest.approx(6 / 128**0.5, 1e-3)


def test_nothing_is_learnt_from_other_subjects(stack_of, configure, measured_digits):
    labels, concepts = measured_digits.labels.copy(), measured_digits.concepts.copy()
    labels[64:], concepts[64:] = 1, 1
    altered = replace(measured_digits, labels=labels, concepts=concepts)
    stacks = [
        stack_of((configure(gamma=1, plateau=1), 64), dataset=d) for d in (measured_digits, altered)
    ]
    for stack in stacks:
        stack.train(2)
    np.testing.assert_array_equal(*map(answers, stacks))


def test_an_epoch_has_every_subject_once_in_even_batches(configure):
    member = Member(configure(batch=16), np.arange(100, 133), (0,))
    order = epoch_order(member, 0, np.ones(133))
    assert sorted(order[order >= 0]) == list(member.subjects)
    assert (order >= 0).sum(1).tolist() == [11, 11, 11]
    assert (order != epoch_order(member, 1, np.ones(133))).any()


def test_ragged_batches_come_in_the_same_few_shapes(configure):
    counts = np.random.default_rng(0).integers(1, 5, 1000)
    member = Member(configure(batch=8), np.arange(1000), (0,))
    totals = [counts[epoch_order(member, epoch, counts)].sum(1) for epoch in range(3)]
    assert len(set(np.ravel(totals))) <= 4
    assert (np.diff(totals[0]) > 0).any(), "the batches must not come in order of size"


@pytest.mark.parametrize(
    "kind", [*KINDS[1:], {"model": "late-fusion"}, {"finetune": "all"}], ids=str
)
def test_long_subjects_pad_nobody_and_change_no_result(
    stack_of, configure, lopsided_digits, monkeypatch, kind
):
    def trained():
        config = configure(**{"fusion": "lstm", "dropout": 0.2} | kind)
        pairs = [(config, 64), (config, 41)][: 1 if "finetune" in kind else 2]
        stack = stack_of(*pairs, dataset=lopsided_digits)
        stack.train(1)
        views = stack.feed.gather(np.arange(64)[None], np.zeros((1, 1), int))
        [logits, *_] = stack.predict([np.arange(64)] * len(pairs), mc_dropout=True)
        return sum(each.present.numel() for each in views.buckets), np.hstack(astuple(logits))

    places, found = trained()
    monkeypatch.setattr(loader, "_USUAL_VIEWS", 1000)
    padded, expected = trained()
    assert places < padded / 8
    np.testing.assert_allclose(found, expected, atol=1e-4)


def test_fusions_equal_the_plain_ones():
    views, counts = torch.randn(1, 3, 4, 6), [4, 1, 2]
    present = torch.arange(4) < torch.tensor([counts])[..., None]
    ours, plain = Lstm([(0,)], 6), torch.nn.LSTM(6, 6)
    for name, layer in (("ih", ours.from_view), ("hh", ours.from_state)):
        getattr(plain, f"weight_{name}_l0").data = layer.weight[0].T.detach()
        getattr(plain, f"bias_{name}_l0").data = layer.bias[0, 0].detach()
    for subject, count in enumerate(counts):
        own = views[0, subject, :count]
        torch.testing.assert_close(ours(views, present)[0, subject], plain(own)[0][-1])
        torch.testing.assert_close(Mean()(views, present)[0, subject], own.mean(0))


@pytest.mark.parametrize(
    ("kind", "theirs"),
    [("adam", torch.optim.Adam), ("sgd", partial(torch.optim.SGD, momentum=0.9))],
)
@pytest.mark.parametrize("optimiser", [FusedOptimiser, BroadcastOptimiser])
def test_the_optimiser_is_torchs_for_each_member(optimiser, kind, theirs):
    stacked = torch.randn(2, 5, requires_grad=True)
    apart = [row.detach().clone().requires_grad_() for row in stacked]
    paces = [ParamGroup(0.1, 0.0, 0, 4), ParamGroup(0.01, 0.3, 0, 2)]
    ours = optimiser([stacked], 2, kind)
    ours.begin(paces, 0)
    for step in range(4):
        stacked.sin().sum().backward()
        ours.step(step)
    for row, own, pace in zip(stacked, apart, paces, strict=True):
        plain = theirs([own], pace.rate, weight_decay=pace.weight_decay)
        for _ in range(pace.steps):
            plain.zero_grad()
            own.sin().sum().backward()
            plain.step()
        torch.testing.assert_close(row, own)


def auroc_after_training(stack, digits):
    stack.train(8)
    classes = torch.tensor(stack.predict([HELD_OUT])[0].classes).softmax(1).numpy()
    return METRICS["auroc"](digits.labels[HELD_OUT], classes).value


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_bfloat16_stays_within_0_03_auroc_of_float32(stack_of, configure, digits, device):
    pair = configure(model="coop", finetune="all", alpha=1, batch=32), 500
    plain, quick = stack_of(pair), stack_of(pair, precision="bfloat16", device=device)
    np.testing.assert_allclose(answers(quick), answers(plain), atol=0.02)
    assert (answers(quick) != answers(plain)).any()
    expected = auroc_after_training(plain, digits)
    assert expected > 0.8
    assert auroc_after_training(quick, digits) == pytest.approx(expected, abs=0.03)


def test_a_plateau_cuts_the_rate_and_patience_runs_out_for_good():
    patience, factors = EarlyStopping(2, plateau=2, patience=3), []
    for epoch, loss in enumerate([5.0, 4, 4, 4, 4, 1]):
        patience.note(torch.tensor([loss, -epoch]))
        factors.append(patience.factors())
    assert [first for first, _ in factors] == pytest.approx([1, 1, 1, 0.1, 0, 0])
    assert all(second == 1 for _, second in factors)


def test_the_inner_split_keeps_groups_whole(configure):
    trained, watched = inner_split(
        Member(configure(), np.arange(20, 100), (0,)), np.arange(100) // 2
    )
    assert (len(trained.subjects), len(watched.subjects)) == (72, 8)
    assert set(trained.subjects // 2).isdisjoint(watched.subjects // 2)


@pytest.mark.parametrize("finetune", ["none", "all"])
def test_a_model_that_stopped_early_stays_as_it_is(stack_of, configure, finetune):
    stack = stack_of((configure(patience=1, lr=0.1, finetune=finetune), 40))
    stack.train(15)
    stopped = answers(stack)
    stack.train(17)
    np.testing.assert_array_equal(answers(stack), stopped)


def test_the_side_branch_does_not_move_the_concepts(stack_of, configure):
    stacks = [
        stack_of((configure(model=m, training="sequential"), 64)) for m in ("ssmvcbm", "mvcbm")
    ]
    for stack in stacks:
        stack.train(2)
    np.testing.assert_allclose(*map(answers, stacks), atol=1e-6)


def test_an_adversary_keeps_the_concepts_out_of_the_free_values(stack_of, configure):
    explained = []
    for strength in (0, 30):
        stack = stack_of((configure(model="ssmvcbm", adversary=strength), 500))
        stack.train(12)
        [logits] = stack.predict([np.arange(600)])
        explained.append(np.mean(np.corrcoef(logits.side.T, logits.concepts.T)[:5, 5:] ** 2))
    assert explained[1] < explained[0]
