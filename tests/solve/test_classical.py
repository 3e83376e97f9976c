"""The named methods give the textbook's iterates and meet its bounds."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from inertial import minimize, prox
from inertial.solve import Status
from tests.solve.functions import bowl, least_squares


def half_square(x):
    return 0.5 * x @ x, x


def run(fun, x0, method, steps, **options):
    options |= {"maxiter": steps, "gtol": 0, "history": True}
    return minimize(fun, x0, jac=True, method=method, options=options)


@pytest.mark.parametrize(
    ("method", "momentum", "first_five", "first_under", "stays_under"),
    [
        ("gradient-descent", None, [0.9, 0.81, 0.729, 0.6561, 0.59049], 44, 44),
        ("heavy-ball", 0.9, [0.9, 0.72, 0.486, 0.2268, -0.02916], 34, 81),
        ("nesterov", 0.9, [0.9, 0.729, 0.51759, 0.294589, 0.084499], 25, 42),
        ("heavy-ball", 0.99, [0.9, 0.711, 0.45279, 0.151883, -0.161203], 113, 918),
        ("heavy-ball", 0.5, [0.9, 0.76, 0.614, 0.4796, 0.36444], 15, 15),
    ],
)
def test_worked_example(method, momentum, first_five, first_under, stays_under):
    history = run(half_square, [1.0], method, 1000, lr=0.1, momentum=momentum).history
    path = history.x[:, 0]
    assert_allclose(path[:6], [1, *first_five], atol=5e-7)
    assert np.flatnonzero(np.abs(path) < 0.01)[0] == first_under
    assert np.flatnonzero(np.abs(path) >= 0.01)[-1] + 1 == stays_under
    assert_allclose(history.fun, path**2 / 2, atol=1e-300)


def huber(width):
    def fun(x):
        inner = np.clip(x, -width, width)
        return inner @ (x - inner / 2), inner

    return fun


@pytest.mark.parametrize("n", [1, 2, 5, 30])
def test_gradient_descent_meets_its_tight_bound(n):
    result = run(huber(1 / (2 * n + 1)), [1.0], "gradient-descent", n, lr=1)
    assert result.fun == pytest.approx(1 / (4 * n + 2), rel=1e-12)


@pytest.mark.parametrize("n", [1, 2, 5, 30])
def test_convex_nesterov_meets_its_tight_bound(n):
    divisor = n * n + 5 * n + 6
    result = run(huber(4 / divisor), [1.0], "nesterov", n, lr=1)
    assert result.fun == pytest.approx(2 / divisor, rel=1e-12)


@pytest.mark.parametrize("penalty", [None, prox.L1(0.5)])
def test_convex_nesterov_is_its_recurrence(penalty):
    fun, lr = least_squares(8, 5)[0], 0.03
    x = ahead = np.ones(5)
    expected = [x]
    for k in range(20):
        new = ahead - lr * fun(ahead)[1]
        new = penalty.prox(new, lr) if penalty else new
        x, ahead = new, new + k / (k + 3) * (new - x)
        expected.append(x)
    options = {"lr": lr, "maxiter": 20, "history": True}
    result = minimize(fun, np.ones(5), jac=True, method="nesterov", options=options, prox=penalty)
    assert_allclose(result.history.x, expected, atol=1e-13)


def three_pieces(x):
    (t,) = x
    if t < 1:
        return 12.5 * t * t, 25 * x
    if t < 2:
        return 0.5 * t * t + 24 * t - 12, x + 24
    return 12.5 * t * t - 24 * t + 36, 25 * x - 24


def test_heavy_ball_cycles_where_nesterov_and_auto_converge():
    cycling = run(three_pieces, [3.3], "heavy-ball", 600, lr=1 / 9, momentum=4 / 9)
    assert cycling.status == Status.MAXITER
    assert_allclose(np.sort(cycling.history.x[-3:, 0]), np.array([-2208, 792, 2592]) / 1225)
    for method, options in [("nesterov", {"lr": 1 / 25, "momentum": 2 / 3}), ("auto", {})]:
        result = minimize(three_pieces, [3.3], jac=True, method=method, options=options)
        assert result.success
        assert abs(result.x[0]) < 1e-6


@pytest.mark.parametrize("method", ["gradient-descent", "heavy-ball", "nesterov"])
def test_a_diverging_run_is_shown_as_it_is(method):
    result = run(half_square, [1.0], method, 10, lr=5)
    assert result.history.x[1] == -4
    assert result.fun == result.history.fun[-1] > 1e6
    with np.errstate(over="ignore"):
        result = run(half_square, [1.0], method, 10_000, lr=5)
    assert (result.success, result.status) == (False, Status.DIVERGED)
    assert result.x == result.history.x[-1]
    assert 1e300 < result.fun < np.inf


def test_watching_nesterov_does_not_change_its_result():
    fun, options = bowl([1.0, 2, 3]), {"lr": 0.1, "momentum": 0.5, "gtol": 1e-5}
    plain = minimize(fun, np.zeros(3), jac=True, method="nesterov", options=options)
    options["history"] = True
    watched = minimize(fun, np.zeros(3), jac=True, method="nesterov", options=options)
    assert_array_equal(plain.x, watched.x)
    assert plain.nfev == plain.nit + 1
    assert plain.fun == fun(plain.x)[0]


@pytest.mark.parametrize(
    ("method", "options", "stiffest"),
    [("nesterov", {"lr": 1e-3}, 1e3), ("nesterov", {}, 1e3), ("heavy-ball", {"lr": 0.1}, 2)],
)
def test_restart_saves_steps(method, options, stiffest):
    fun = bowl(np.ones(20), stiffest)
    with_it, without = (
        minimize(fun, np.zeros(20), jac=True, method=method, options=options | {"restart": restart})
        for restart in (True, False)
    )
    assert with_it.success
    assert with_it.nit < 0.6 * without.nit


@pytest.mark.parametrize("method", ["gradient-descent", "nesterov"])
def test_the_step_grows_again_after_a_steep_start(method):
    def fun(x):  # the curvature falls from 2e8 to 1
        return np.sum(np.cosh(x)), np.sinh(x)

    result = minimize(fun, [20.0, -15.0], jac=True, method=method)
    assert result.success
    assert result.nit < 300
