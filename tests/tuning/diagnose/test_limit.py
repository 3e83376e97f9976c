"""The stability limit, against theory and against real runs."""

import pytest
import torch
from torch import nn

from inertial import diagnose, optim, theory
from inertial.rules import Dynamics, rule

from ..helpers import Bowl, call, classify, dense_hessian, labelled, mlp, sgd, top, train


def grows(model, optimizer, factor, steps=400):
    for group in optimizer.param_groups:
        group["lr"] *= factor
    losses = train(model, call, [1.0], optimizer, steps)
    return not losses[-1] / 2 <= losses[steps // 2] < 1


def assert_is_the_edge(build):
    model, optimizer = build()
    found = diagnose(model, call, [1.0], optimizer)
    assert not grows(*build(), 0.98 * found.max_lr / found.lr)
    assert grows(*build(), 1.02 * found.max_lr / found.lr)


@pytest.mark.parametrize(
    ("momentum", "method"), [(0, "heavy-ball"), (0.9, "heavy-ball"), (0.9, "nesterov")]
)
def test_quadratic_agrees_with_theory(momentum, method):
    model = Bowl([1, 10, 100])
    found = diagnose(model, call, [1.0] * 3, sgd(model, 0.01, momentum, nesterov=method[0] == "n"))
    assert found.max_lr == pytest.approx(theory.max_lr(momentum, 100, method))
    assert found.damping == theory.regime(0.01, momentum, found.sharpness, method)
    assert found.effective_lr == pytest.approx(0.01 / (1 - momentum))
    assert found.window == pytest.approx(1 / (1 - momentum))
    assert found.curvature_variance == found.gradient_noise == 0


@pytest.mark.parametrize(
    "options", [{"weight_decay": 30}, {"dampening": 0.5}, {"nesterov": True, "weight_decay": 5}]
)
def test_sgd_options_move_the_edge(options):
    def build():
        model = Bowl([20, 50])
        return model, sgd(model, **options)

    assert_is_the_edge(build)


def test_groups_with_their_own_rates_and_momenta():
    class Coupled(nn.Module):
        def __init__(self):
            super().__init__()
            self.a, self.b = (nn.Parameter(torch.tensor(1.0).double()) for _ in range(2))

        def forward(self, _):
            return self.a**2 + 10 * self.b**2 + 3 * self.a * self.b

    def build():
        model = Coupled()
        groups = [{"params": [model.b], "lr": 0.01, "momentum": 0.2}, {"params": [model.a]}]
        return model, torch.optim.SGD(groups, 0.1, 0.9)

    assert_is_the_edge(build)


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        (torch.optim.Adam, {}),
        (torch.optim.Adam, {"weight_decay": 20}),
        (torch.optim.AdamW, {"weight_decay": 2e-3}),
        (torch.optim.RMSprop, {"momentum": 0.5, "weight_decay": 20}),
        (torch.optim.NAdam, {"momentum_decay": 0}),  # as early in a run
        (torch.optim.NAdam, {"momentum_decay": 1e3}),  # as late in one
    ],
)
def test_adam_with_a_frozen_scaling(kind, options):
    def build():
        model = Bowl([20, 50], start=1e-100)
        optimizer = kind(model.parameters(), 1e-6, eps=1e4, **options)  # eps freezes the scaling
        train(model, call, [1.0], optimizer, 1)
        return model, optimizer

    assert_is_the_edge(build)


@pytest.mark.parametrize("amsgrad", [False, True])
def test_adam_scales_by_its_state(amsgrad):
    model, batches = mlp(), labelled()
    optimizer = torch.optim.Adam(model.parameters(), 0.05, (0.9, 0.9), amsgrad=amsgrad)
    train(model, classify, batches, optimizer, 20)
    key = "max_exp_avg_sq" if amsgrad else "exp_avg_sq"
    squares = torch.cat([state[key].flatten() for state in optimizer.state.values()])
    root = ((squares / (1 - 0.9**20)).sqrt() + 1e-8).rsqrt()
    hessian = dense_hessian(model, classify, batches)
    found = diagnose(model, classify, batches, optimizer)
    assert found.sharpness == pytest.approx(top(hessian), rel=1e-3)
    assert found.scaled_sharpness == pytest.approx(top(root * hessian * root[:, None]), rel=1e-3)
    assert found.noiseless_max_lr == pytest.approx(38 / found.scaled_sharpness)
    assert (found.effective_lr, found.scaling_estimated) == (0.05, False)


def test_adam_before_its_first_step_estimates_the_scaling():
    model = Bowl([2, 8], start=0.5)
    found = diagnose(model, call, [1.0], torch.optim.Adam(model.parameters()))
    assert found.scaled_sharpness == pytest.approx(2)  # λ/|λθ|
    assert "estimated" in str(found)


def test_maximize():
    model = Bowl([-3, -1])
    found = diagnose(model, call, [1.0], sgd(model, maximize=True))
    assert (found.sharpness, found.loss) == pytest.approx((3, -2))


@pytest.mark.parametrize(("nesterov", "limit"), [(False, 0.190), (True, 0.424)])
def test_noisy_curvature(nesterov, limit):
    model = Bowl([1])
    found = diagnose(model, call, [0.0, 2.0], sgd(model, nesterov=nesterov))
    assert found.max_lr == pytest.approx(limit, abs=1e-3)
    assert (found.curvature_variance, found.gradient_noise) == pytest.approx((1, 1))


def test_accumulation_divides_the_variance():
    model = Bowl([1])
    found = diagnose(model, call, [0.0, 2.0], sgd(model), accumulate=4)
    assert found.max_lr == pytest.approx(theory.max_lr(0.9, 1, variance=0.25))


def test_noise_from_all_directions_sets_the_limit_of_a_regression():
    torch.manual_seed(0)
    batches = list(torch.randn(600, 4, 40).double() * torch.linspace(0.5, 1.5, 40))

    def loss_fn(model, inputs):
        return (inputs @ model.theta).square().mean() / 2

    def ends_at(lr):
        model = Bowl([0] * 40)
        return train(model, loss_fn, batches, sgd(model, lr), 600)[-1]

    model = Bowl([0] * 40)
    found = diagnose(model, loss_fn, batches, sgd(model), max_batches=32)
    assert found.max_lr < found.noiseless_max_lr / 50
    assert ends_at(found.max_lr * 0.6) < 1e-3
    assert ends_at(found.max_lr * 1.6) > 1e3
    assert "twice the batch" in found.verdict


@pytest.mark.parametrize(("momentum", "nu"), [(0.999, 0.7), (0.9, 0.2), (0.9, 1.0)])
def test_qhm(momentum, nu):
    def build():
        model = Bowl([20, 50], start=1e-100)
        return model, optim.QHM(model.parameters(), 1e-3, momentum, nu, weight_decay=3)

    assert_is_the_edge(build)


@pytest.mark.parametrize(("nu", "method"), [(1.0, "adam"), (0.9, "nadam")])
@pytest.mark.parametrize("lr", [0.01, 1.0, 12.0, 100.0])
def test_qhm_agrees_with_the_methods_that_it_includes(nu, method, lr):
    model = Bowl([1])
    found = diagnose(model, call, [0.0, 2.0], optim.QHM(model.parameters(), lr, 0.9, nu))
    assert found.max_lr == pytest.approx(theory.max_lr(0.9, 1, method, variance=1))
    assert found.damping == theory.regime(lr, 0.9, 1, method)


def test_the_noisy_limit_between_those_methods_is_where_the_mean_square_grows():
    def mean_step(lr, beta=0.9, nu=0.45):
        """On the second moments of (θ, m), for a curvature of 0 or 2 at random."""
        steps = [
            [[1 - lr * c * (1 - nu * beta), -lr * nu * beta], [(1 - beta) * c, beta]]
            for c in (0, 2)
        ]
        return sum(torch.kron(step, step) for step in torch.tensor(steps).double()) / 2

    model = Bowl([1])
    limit = diagnose(model, call, [0.0, 2.0], optim.QHM(model.parameters(), 1, 0.9, 0.45)).max_lr
    assert torch.linalg.eigvals(mean_step(limit)).abs().max().item() == pytest.approx(1, rel=1e-5)


def test_a_users_rule_may_declare_its_dynamics():
    def declared(state, options):
        return Dynamics("heavy-ball", 0.0, scale=options.boost)

    class Boosted(optim.FusedOptimizer):
        rule = rule(dynamics=declared)(lambda w, g, _, o: (w - o.lr * o.boost * g, {}))

    def build():
        model = Bowl([20, 50])
        return model, Boosted(model.parameters(), {"lr": 0.1, "boost": 3.0})

    assert_is_the_edge(build)


class OtherRule(optim.Adam):
    rule = optim.Lion.rule


class OtherStep(torch.optim.Adam):
    def step(self):
        pass


@pytest.mark.parametrize("kind", [optim.Lion, torch.optim.Adagrad, OtherRule, OtherStep])
def test_without_a_known_limit_it_only_measures(kind):
    model = Bowl([1, 4])
    found = diagnose(model, call, [0.0, 2.0], kind(model.parameters()))
    assert (found.sharpness, found.curvature_variance) == pytest.approx((4, 16), rel=0.01)
    assert found.max_lr is found.noiseless_max_lr is found.damping is None
    assert f"No stability limit is known for {kind.__name__}" in found.verdict
    assert "Stability limit" not in str(found)


def test_a_subclass_that_keeps_the_step_keeps_the_limit():
    class Named(torch.optim.SGD):
        pass

    model = Bowl([1])
    assert diagnose(model, call, [1.0], Named(model.parameters())).max_lr == pytest.approx(2)


@pytest.mark.parametrize(
    ("lr", "first", "reason"),
    [
        (38.0, "Lower the learning rate to about 1.9", "10 times the local stability limit of 3.8"),
        (3.0, "Lower the rate to about 1.5 only if", "79% of the local stability limit"),
        (0.5, "Run inertial.tune to find the best", "does not show that it is well tuned"),
        (1e-4, "Run inertial.tune to find a higher", "probably too low"),
    ],
)
def test_the_verdict_leads_with_what_to_do(lr, first, reason):
    model = Bowl([1])
    verdict = diagnose(model, call, [1.0], sgd(model, lr)).verdict
    assert verdict.startswith(first)
    assert reason in verdict
