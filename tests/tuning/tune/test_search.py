"""The rate and the momentum that are advised, and what is said of them."""

import math
from copy import deepcopy
from dataclasses import replace
from statistics import fmean

import pytest
import torch
from sklearn.datasets import load_diabetes
from torch import nn
from torch.nn import functional as F

from inertial import theory, tune

from ..helpers import Bowl, call, classify, labelled, mlp, sgd, train


def final_loss(model, loss_fn, batches, make, steps, advice=None):
    model = deepcopy(model)
    optimizer = make(model)
    if advice:
        advice.apply(optimizer)
    loss = fmean(train(model, loss_fn, batches, optimizer, steps)[-steps // 5 :])
    return loss if math.isfinite(loss) else math.inf


@pytest.mark.parametrize("method", ["heavy-ball", "nesterov"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("size", [2, 30])
def test_quadratic_agrees_with_theory(method, dtype, size):
    model = Bowl(torch.linspace(1, 100, size), dtype)
    advice = tune(model, call, [1.0], sgd(model, nesterov=method == "nesterov"), 200)
    best = theory.optimal(1, 100, method)
    assert (advice.lr, advice.momentum) == pytest.approx((best.lr, best.momentum), rel=2e-3)


@pytest.mark.parametrize("smallest", [0, 1e-9])
def test_a_quadratic_too_flat_for_the_run_still_ends_lower(smallest):
    model = Bowl([smallest, *torch.logspace(-6, 0, 200)])
    advice = tune(model, call, [1.0], sgd(model), 100)
    assert final_loss(model, call, [1.0], sgd, 100, advice) < call(model, 1.0) / 50


def test_a_function_that_is_quadratic_in_pieces_is_not_trusted():
    def lessard(model, _):
        x = model.theta
        return (12.5 * x**2 - 12 * F.relu(x - 1) ** 2 + 12 * F.relu(x - 2) ** 2).sum()

    model = Bowl([0], start=3.3)
    advice = tune(model, lessard, [None], sgd(model), 300)
    assert len(advice.trials) > 1
    assert final_loss(model, lessard, [None], sgd, 300, advice) < 1e-8


@pytest.mark.parametrize("kind", [torch.optim.SGD, torch.optim.AdamW, torch.optim.NAdam])
def test_close_to_a_grid_on_unscaled_real_data(kind):
    """The targets are in the hundreds, so curvature at the start is a thousand times off."""
    torch.manual_seed(0)
    inputs, targets = (torch.tensor(part).float() for part in load_diabetes(return_X_y=True))
    batches = [(21 * inputs[i], targets[i, None]) for i in torch.randint(442, (200, 32))]
    model = nn.Sequential(nn.Linear(10, 16), nn.ReLU(), nn.Linear(16, 1))

    def loss_fn(model, batch):
        return F.mse_loss(model(batch[0]), batch[1])

    def at(lr):
        options = {"momentum": 0.9} if kind is torch.optim.SGD else {}
        return lambda model: kind(model.parameters(), lr, **options)

    advice = tune(model, loss_fn, batches, at(1.0)(model), 200)
    best = min(final_loss(model, loss_fn, batches, at(4.0**-k), 200) for k in range(9))
    assert final_loss(model, loss_fn, batches, at(1.0), 200, advice) < 1.1 * best


@pytest.mark.parametrize("kind", [torch.optim.SGD, torch.optim.Adam])
def test_the_present_rate_does_not_matter(kind):
    model, batches = mlp(), labelled(20)
    rates = {tune(model, classify, batches, kind(model.parameters(), lr), 60).lr for lr in (0, 1e9)}
    assert len(rates) == 1


@pytest.mark.parametrize("scale", [2.0**-27, 2.0**27])
def test_the_scale_of_the_loss_does_not_matter(scale):
    model, batches = mlp(), labelled(20)
    usual = tune(model, classify, batches, sgd(model), 80)
    scaled = tune(model, lambda *both: scale * classify(*both), batches, sgd(model), 80)
    assert scaled.lr * scale == pytest.approx(usual.lr, rel=1e-3)


def test_more_momentum_is_advised_where_curvature_is_the_limit():
    model, batches = Bowl(torch.logspace(-4, 0, 50)), [1.0, 1.01]
    model.theta.data = model.curvatures**-0.5
    advice = tune(model, call, batches, sgd(model), 400)
    assert advice.momentum > 0.9
    advised = final_loss(model, call, batches, sgd, 400, advice)
    usual = final_loss(model, call, batches, sgd, 400, replace(advice, momentum=0.9))
    assert advised < 0.7 * usual


def test_less_momentum_is_advised_where_ringing_is_the_limit():
    model, batches = Bowl([1.0, 0.5]), [1.0, 1.01]
    advice = tune(model, call, batches, sgd(model), 100, budget=2000)
    assert advice.momentum < 0.9
    advised = final_loss(model, call, batches, sgd, 100, advice)
    usual = final_loss(model, call, batches, sgd, 100, replace(advice, momentum=0.9))
    assert advised < usual / 100


def test_a_loss_that_raises_on_wild_weights_counts_as_diverged():
    def loss_fn(model, batch):
        return -torch.distributions.Normal(0.0, model.theta).log_prob(batch).mean()

    torch.manual_seed(0)
    model, batches = Bowl([0], start=3.0), list(0.1 * torch.randn(20, 8))
    advice = tune(model, loss_fn, batches, sgd(model), 100, budget=1000)
    assert any(trial.diverged for trial in advice.trials)
    assert final_loss(model, loss_fn, batches, sgd, 100, advice) < loss_fn(model, batches[0])


@pytest.mark.parametrize("seed", range(3))
def test_the_plateau_of_a_wrecked_model_is_not_taken_for_a_minimum(seed):
    """An adapter that starts at zero has almost no curvature, and the norm bounds the damage."""

    def loss_fn(model, batch):
        return F.cross_entropy(F.layer_norm(batch[0] + model(batch[0]), (32,)), batch[1])

    torch.manual_seed(seed)
    model = nn.Sequential(nn.Linear(32, 4, bias=False), nn.Linear(4, 32, bias=False))
    model[0].weight.data /= 100
    model[1].weight.data.zero_()
    batches = [(inputs, inputs.argmax(-1)) for inputs in torch.randn(200, 16, 32)]
    advice = tune(model, loss_fn, batches, sgd(model), 200)
    untrained = fmean(loss_fn(model, batch).item() for batch in batches[-40:])
    assert final_loss(model, loss_fn, batches, sgd, 200, advice) < 1.05 * untrained


@pytest.mark.parametrize(
    ("own", "steps", "advised"),
    [(0, 5, 0), (0, 10**4, 0.9), (0.95, 1000, 0.9), (0.95, 10**6, 0.95), (0.999, 10**4, 0.9)],
)
def test_the_momentum_of_a_noisy_run_suits_its_length(own, steps, advised):
    model, targets = Bowl([1] * 50), torch.randn(200, 50, generator=torch.manual_seed(0))

    def loss_fn(model, target):
        return (model.theta - target).square().mean()

    advice = tune(model, loss_fn, list(targets), sgd(model, momentum=own), steps, budget=200)
    assert advice.momentum == advised


def test_only_a_noisy_run_backs_off_from_its_trials():
    def share(batches):
        model = Bowl([1] * 50)
        loss_fn = lambda model, batch: (model.theta - batch).cosh().mean()  # noqa: E731
        optimizer = torch.optim.Adam(model.parameters())
        short, long = (
            tune(model, loss_fn, batches, optimizer, n, budget=800) for n in (200, 10**4)
        )
        return long.lr / short.lr

    targets = list(torch.randn(200, 50, generator=torch.manual_seed(0)))
    assert share(targets) < 0.3
    assert share(targets[:1]) == 1


def test_on_a_plateau_it_takes_the_safe_side_and_says_so_first():
    def loss_fn(model, _):
        """Any rate that is high enough reaches the plateau, and none gets further."""
        return 1 + model.theta.sum().sigmoid() ** 4

    model = Bowl([0], start=2.0)
    advice = tune(model, loss_fn, [0], torch.optim.Adam(model.parameters()), 10**4, budget=300)
    low, high = advice.lr_range
    assert advice.lr == low <= high / 2
    assert str(advice).startswith("Undecided")
    assert "plateau" in advice.evidence[0]
    assert f"budget={advice.needed_budget}" in advice.evidence[0]
    assert advice.needed_budget > 300


def test_a_search_that_ran_out_of_budget_says_so():
    model = Bowl([1.0])
    advice = tune(model, lambda model, tilt: tilt * model.theta.sum(), [1, 2], sgd(model), 200)
    assert advice.lr <= advice.trials[-1].lr
    assert str(advice).startswith("Undecided")
    assert "still the highest" in advice.evidence[0]


def test_trials_far_shorter_than_the_run_do_not_decide():
    model, batches = Bowl([1.0, 0.5]), [1.0, 1.01]
    loss_fn = lambda model, batch: (batch * model.curvatures * model.theta).cosh().log().sum()  # noqa: E731
    short = tune(model, loss_fn, batches, sgd(model), 400, budget=100)
    assert str(short).startswith("Undecided")
    assert "too short" in short.evidence[0]
    assert short.lr < min(short.trials, key=lambda trial: trial.loss).lr / 1.5


def test_a_clear_result_has_a_narrow_range():
    model, batches = mlp(), labelled(300, size=4)
    advice = tune(model, classify, batches, sgd(model), 300)
    low, high = advice.lr_range
    assert low <= advice.lr <= high < 4 * low
    assert advice.needed_budget is None
    assert str(advice).startswith("Use learning rate")
