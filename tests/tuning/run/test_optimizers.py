"""Both calls take every optimizer, ours and torch's, and lists of them."""

from dataclasses import replace
from statistics import fmean

import pytest
import torch
from torch import nn

from inertial import diagnose, optim, tune

from ..helpers import classify, labelled, mlp, sgd, train

OURS = [
    kind
    for kind in (getattr(optim, name) for name in optim.__all__)
    if isinstance(kind, type) and issubclass(kind, optim.FusedOptimizer) and hasattr(kind, "rule")
]
THEIRS = ["Adadelta", "Adafactor", "Adagrad", "Adamax", "ASGD", "Muon", "RMSprop", "Rprop"]


def matrices():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(4, 8, bias=False), nn.Tanh(), nn.Linear(8, 3, bias=False))


@pytest.mark.parametrize(
    "kind",
    OURS + [getattr(torch.optim, name) for name in THEIRS],
    ids=lambda kind: f"{kind.__module__.partition('.')[0]}.{kind.__name__}",
)
def test_every_optimizer_is_measured_and_learns_with_its_advice(kind):
    model, batches = matrices(), labelled(20, size=32)
    optimizer = kind(model.parameters())
    sharpness = diagnose(model, classify, batches[:2], sgd(model)).sharpness
    found = diagnose(model, classify, batches[:2], optimizer)
    assert found.sharpness == pytest.approx(sharpness, rel=1e-3)

    decay = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 80)
    tune(model, classify, batches, optimizer, 80, schedule=decay).apply(optimizer, decay)
    getattr(optimizer, "train", lambda: None)()
    losses = train(model, classify, batches, optimizer, 80, decay)
    assert fmean(losses[-20:]) < losses[0] / 4


@pytest.mark.parametrize("kind", [optim.LAMB, optim.Lion])
def test_steps_that_never_shrink_get_a_constant_rate_near_the_best(kind):
    def final_loss(lr):
        model = matrices()
        optimizer = kind(model.parameters())
        replace(advice, lr=lr).apply(optimizer)
        return fmean(train(model, classify, batches, optimizer, 80)[-20:])

    model, batches = matrices(), labelled(20, size=32)
    advice = tune(model, classify, batches, kind(model.parameters()), 80)
    assert final_loss(advice.lr) < 1.5 * min(final_loss(2.0**-k) for k in range(2, 8))


def test_prodigy_is_left_to_find_its_own_rate():
    model = mlp()
    optimizer = optim.Prodigy(model.parameters(), 5.0, betas=(0.8, 0.99))
    advice = tune(model, classify, labelled(), optimizer, 900)
    assert (advice.lr, advice.momentum) == (1, 0.8)
    assert "finds its own rate" in advice.evidence[0]


def test_the_muon_recipe_with_its_two_rules():
    model, batches = mlp(nn.Tanh(), nn.Linear(6, 6), nn.Tanh()), labelled(20, size=32)
    optimizer, scheduler = optim.recipes.muon(model, 80)
    assert "No stability limit is known" in diagnose(model, classify, batches, optimizer).verdict
    advice = tune(model, classify, batches, optimizer, 80, schedule=scheduler)
    advice.apply(optimizer, scheduler)
    momenta = {g["momentum"] if g["use_muon"] else g["betas"][0] for g in optimizer.param_groups}
    assert momenta == {advice.momentum}
    losses = train(model, classify, batches, optimizer, 80, scheduler)
    assert fmean(losses[-20:]) < losses[0] / 4


def test_an_optimizer_without_momentum_gets_none():
    model = mlp()
    advice = tune(model, classify, labelled(), torch.optim.Adagrad(model.parameters()), 40)
    assert advice.momentum is None
    assert "momentum" not in str(advice).partition("Trials (")[0]


def test_a_momentum_that_can_no_longer_be_switched_on_stays_off():
    model, batches = mlp(), labelled()
    optimizer = torch.optim.RMSprop(model.parameters())
    train(model, classify, batches, optimizer, 1)
    tune(model, classify, batches, optimizer, 40).apply(optimizer)
    train(model, classify, batches, optimizer, 1)
    assert optimizer.param_groups[0]["momentum"] == 0


def test_a_list_is_treated_as_the_groups_of_one_optimizer():
    model, batches = mlp(), labelled(8)
    groups = [{"params": model[0].parameters(), "lr": 0.01}, {"params": model[2].parameters()}]
    results = [
        (
            diagnose(model, classify, batches, given).max_lr,
            tune(model, classify, batches, given, 40),
        )
        for given in (
            torch.optim.SGD(groups, 0.04, 0.9),
            [sgd(model[0], 0.01), sgd(model[2], 0.04)],
        )
    ]
    assert results[0] == results[1]


def test_a_list_has_no_limit_if_one_member_has_none():
    model = mlp()
    both = [sgd(model[0]), optim.Lion(model[2].parameters())]
    assert "known for SGD and Lion" in diagnose(model, classify, labelled(), both).verdict
