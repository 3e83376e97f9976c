"""What the trials cost, and whether they are the run that the user describes."""

import io
import sys
from itertools import pairwise

import pytest
import torch
from torch import nn
from torch.optim.lr_scheduler import OneCycleLR

from inertial import optim, tune
from inertial.rules import rule

from ..helpers import Bowl, call, classify, labelled, mlp, sgd, train


def test_maximize():
    model, batches = mlp(), labelled(20)
    usual = tune(model, classify, batches, sgd(model), 60)
    flipped = tune(model, lambda *both: -classify(*both), batches, sgd(model, maximize=True), 60)
    assert flipped.lr == usual.lr


@pytest.mark.parametrize(
    ("steps", "options", "most"),
    [
        (10, {}, 30),
        (77, {}, 231),
        (40, {"accumulate": 3}, 360),
        (10**6, {}, 1000),
        (10**6, {"budget": 50}, 50),
        (1, {"budget": 60}, 60),
    ],
)
@pytest.mark.parametrize("batches", [[1.0], [0.5, 1.5]], ids=["noiseless", "noisy"])
def test_cost(steps, options, most, batches):
    model, calls = Bowl(torch.logspace(-3, 0, 500)), []
    model.register_forward_hook(lambda *_: calls.append(None))
    advice = tune(model, call, batches, sgd(model), steps, **options)
    assert len(calls) == advice.passes <= most


def test_a_trial_is_the_run_that_was_described():
    def build():
        model = mlp(nn.BatchNorm1d(6), nn.ReLU(), nn.Dropout(0.2))
        groups = [{"params": model[:2].parameters(), "lr": 0.01}, {"params": model[4].parameters()}]
        optimizer = torch.optim.AdamW(groups, 0.04, weight_decay=0.1)
        train(model, classify, batches, optimizer, 3)
        return model, optimizer

    def schedule(step):
        return 5.0 * min(step + 1, 4)

    batches = labelled(7)
    model, optimizer = build()
    options = {"accumulate": 2, "max_grad_norm": 0.1, "schedule": schedule, "budget": 300}
    trial = tune(model, classify, batches, optimizer, 10, **options).trials[-1]

    losses = []
    for step in range(10):
        for group, ratio in zip(optimizer.param_groups, (0.25, 1), strict=True):
            group.update(lr=trial.lr * ratio * schedule(step) / 20, betas=(trial.momentum, 0.999))
        optimizer.zero_grad()
        loss = sum(classify(model, batches[(2 * step + i) % 7]) for i in range(2)) / 2
        loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), 0.1)
        optimizer.step()
        losses.append(loss.item())
    assert trial.losses == pytest.approx(losses, rel=1e-3)


def test_a_trial_follows_a_scheduler_that_cycles_momentum():
    model, batches = mlp(), labelled(7)
    optimizer = sgd(model)
    scheduler = OneCycleLR(optimizer, 1e-5, total_steps=20)
    advice = tune(model, classify, batches, optimizer, 20, schedule=scheduler, budget=200)
    trial, model = advice.trials[-1], mlp()
    optimizer = sgd(model)
    losses = train(model, classify, batches, optimizer, 20, OneCycleLR(optimizer, trial.lr, 20))
    assert trial.losses == pytest.approx(losses, rel=1e-3)
    assert advice.momentum == pytest.approx(0.85)


def test_a_one_shot_iterator_gives_the_same_advice_as_a_list():
    model, batches = mlp(), labelled(5)
    assert tune(model, classify, iter(batches), sgd(model), 60) == tune(
        model, classify, batches, sgd(model), 60
    )


def test_a_hard_batch_is_not_taken_for_divergence():
    model = Bowl([1, 0.1])
    advice = tune(model, lambda model, hard: model(1.0) + hard, [0, 1e4, 0], sgd(model), 200)
    assert sum(not trial.diverged for trial in advice.trials) >= 4


class Plain(optim.FusedOptimizer):
    rule = rule()(lambda weight, grad, _, options: (weight - options.lr * grad, {}))


def rates_in_trials(schedule, steps, budget):
    """By a trial's length, its rate at each step over its peak, read from a loss of slope 1."""
    model = Bowl([0], start=0.0)
    optimizer = Plain(model.parameters(), {"lr": 1.0})
    slope = lambda model, _: model.theta.sum()  # noqa: E731
    advice = tune(model, slope, [0], optimizer, steps, schedule=schedule, budget=budget)
    return {t.steps: [(a - b) / t.lr for a, b in pairwise(t.losses)] for t in advice.trials}


def test_a_trial_keeps_the_warm_up_as_long_as_it_can():
    found = rates_in_trials(lambda step: (step + 1) / 20 if step < 20 else 0.01, 200, 400)
    assert min(found) < 20 < 40 < max(found)
    for length, rates in found.items():
        assert rates.index(max(rates)) + 1 == min(20, length // 2)


@pytest.mark.parametrize("burst", [0, 50])
def test_a_schedule_that_is_mostly_zero_keeps_a_burst(burst):
    found = rates_in_trials(lambda step: float(step == burst), 100, 300)
    assert [max(rates) for rates in found.values()] == pytest.approx([1] * 3)


def test_the_progress_bar_shows_only_on_a_terminal(monkeypatch):
    def shown(is_terminal, **options):
        stream = io.StringIO()
        stream.isatty = lambda: is_terminal
        monkeypatch.setattr(sys, "stderr", stream)
        tune(model, classify, labelled(), sgd(model), 20, **options)
        return stream.getvalue()

    model = mlp()
    assert "Tuning" in shown(True)
    assert shown(False) == shown(True, progress=False) == ""
