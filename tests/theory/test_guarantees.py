import numpy as np
import pytest
from pytest import approx
from scipy.special import huber

from inertial import minimize, theory
from inertial.solve import examples


def history(problem, method, lr, momentum, steps):
    options = {"lr": lr, "momentum": momentum, "maxiter": steps, "gtol": 0, "history": True}
    return minimize(
        problem.fun, problem.x0, method=method, jac=problem.grad, options=options
    ).history


@pytest.mark.parametrize("steps", [1, 2, 10, 100])
@pytest.mark.parametrize("method", ["gradient-descent", "nesterov"])
def test_a_huber_function_attains_the_bound_and_none_exceeds_it(method, steps):
    tight = 4 / (steps**2 + 5 * steps + 6) if method == "nesterov" else 1 / (2 * steps + 1)
    L, distance = 3.0, 2.0
    widths = distance * np.array([tight, *np.geomspace(1e-5, 1, 50)])
    x = y = np.full_like(widths, distance)
    for k in range(steps):
        x, previous = y - np.clip(y, -widths, widths), x
        y = x + (method == "nesterov") * theory.convex_momentum(k) * (x - previous)
    gaps = L * huber(widths, x)
    assert theory.worst_gap(steps, L, distance, method) == approx(gaps[0]) == gaps.max()


def test_heavy_ball_at_its_best_quadratic_tuning_cycles():
    best = theory.optimal(1, 25)
    path = history(examples.cycle(), "heavy-ball", best.lr, best.momentum, 300).x
    assert sorted(np.ravel(path[-3:])) == approx(np.array([-2208, 792, 2592]) / 1225)


def test_the_strongly_convex_tuning_keeps_its_rate_where_heavy_ball_cycles():
    safe, problem = theory.strongly_convex(1, 25), examples.cycle()
    assert (safe.lr, safe.momentum, safe.rate) == approx((1 / 25, 2 / 3, 0.8))
    losses = np.array(history(problem, "nesterov", safe.lr, safe.momentum, 60).fun)
    assert (losses <= (losses[0] + 3.3**2 / 2) * safe.rate ** np.arange(len(losses))).all()
