"""Ways in which solvers have misled their users."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from inertial import minimize, prox
from inertial.solve import Status
from tests.solve.functions import SELF_TUNING, SETTINGS, bowl, recorded, rosenbrock

CENTRE = np.array([1.0, -2.0, 3.0])
every_setting = pytest.mark.parametrize(("method", "options"), SETTINGS)
self_tuning = pytest.mark.parametrize("method", SELF_TUNING)
any_penalty = pytest.mark.parametrize(
    "extra", [{}, {"bounds": (-9, None)}, {"prox": prox.L1(1e-3)}]
)


@every_setting
@pytest.mark.parametrize(
    "output",
    [(np.nan, [0, 0]), (np.inf, [0, 0]), (-np.inf, [0, 0]), (1, [0, np.nan]), (1, [np.inf, 0])],
)
def test_a_start_that_is_not_finite(method, options, output):
    result = minimize(lambda x: output, [1.0, 2.0], jac=True, method=method, options=options)
    assert (result.success, result.status) == (False, Status.NOT_FINITE)
    assert "NaN or inf" in result.message
    assert_array_equal(result.x, [1, 2])


@self_tuning
@any_penalty
@pytest.mark.parametrize("beyond", [(np.nan, [0.0]), (np.inf, [0.0]), (-5.0, [np.nan])])
def test_a_wall_before_the_minimum(method, extra, beyond):
    def fun(x):
        return beyond if x[0] > 1 else ((x[0] - 2) ** 2, 2 * (x - 2))

    result = minimize(fun, [0.0], jac=True, method=method, **extra)
    assert (result.success, result.status) == (False, Status.NOT_FINITE)
    assert result.x[0] == pytest.approx(1)


@self_tuning
@any_penalty
@pytest.mark.parametrize("offset", [0, 1e3])
@pytest.mark.parametrize("spoil", [np.negative, lambda g: g + 3, lambda g: g * [1, 1, -1]])
def test_a_wrong_gradient(method, extra, offset, spoil):
    true = bowl(CENTRE)
    fun = recorded(lambda x: (true(x)[0] + offset, spoil(true(x)[1])))
    result = minimize(fun, np.zeros(3), jac=True, method=method, **extra)
    assert (result.success, result.status) == (False, Status.STALLED)
    assert "gradient may be wrong" in result.message
    assert result.nfev < 1000
    if method == "auto" and "prox" not in extra:
        assert result.fun == pytest.approx(min(fun.values), rel=1e-10)


@self_tuning
@any_penalty
@pytest.mark.parametrize(
    "fun",
    [
        lambda x: (-x.sum(), -np.ones(2)),
        lambda x: (-x @ x, -2 * x),
        lambda x: (-np.exp(x).sum(), -np.exp(x)),
        lambda x: (x[0] ** 2 - x[1] ** 3, np.array([2 * x[0], -3 * x[1] ** 2])),
    ],
)
def test_an_unbounded_function(method, extra, fun):
    with np.errstate(over="ignore"):
        result = minimize(fun, [1.0, 1.0], jac=True, method=method, **extra)
    assert (result.success, result.status) == (False, Status.UNBOUNDED)
    assert "unbounded" in result.message
    assert -np.inf < result.fun < fun(np.ones(2))[0]


@self_tuning
def test_a_kink_is_no_success(method):
    def fun(x):
        return np.abs(x - np.pi).sum(), np.where(x > np.pi, 1.0, -1.0)

    result = minimize(fun, [0.0], jac=True, method=method)
    assert not result.success
    assert result.x[0] == pytest.approx(np.pi)


@self_tuning
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("extra", [{}, {"bounds": (-0.1, 9)}, {"prox": prox.L1(0.1)}])
def test_the_rounding_floor_has_its_own_status(method, dtype, extra):
    rng = np.random.default_rng(0)
    matrix, target = rng.random((60, 20), dtype) - 0.5, rng.random(60, dtype)

    def fun(x):
        residual = matrix @ x - target
        return residual @ residual, 2 * residual @ matrix

    result = minimize(fun, np.zeros(20, dtype), jac=True, method=method, tol=0, **extra)
    assert (result.success, result.status) == (False, Status.ROUNDING_FLOOR)
    assert "rounding floor" in result.message
    assert result.nit < 1000
    exact = minimize(fun, np.zeros(20), jac=True, tol=1e-13, **extra)
    assert_allclose(result.x, exact.x, atol=np.finfo(dtype).eps ** 0.5)


@self_tuning
def test_the_gradient_still_guides_when_a_constant_drowns_the_values(method):
    true = bowl(CENTRE)
    result = minimize(lambda x: (true(x)[0] + 1e15, true(x)[1]), np.zeros(3), (), method, True)
    assert result.success
    assert_allclose(result.x, CENTRE, atol=1e-5)


@every_setting
def test_a_tolerance_out_of_reach_ends_every_method_early(method, options):
    def fun(x):
        return np.sum(x**3 / 3 - 2 * x), x * x - 2  # no float squares to 2

    result = minimize(fun, [1.0, 2], jac=True, method=method, tol=1e-30, options=options)
    assert result.status == Status.ROUNDING_FLOOR
    assert result.nit < 500
    assert_allclose(result.x, np.sqrt(2), rtol=1e-12)


def test_forward_differences_cannot_fake_a_minimum():
    result = minimize(lambda x: 1e6 * (x[0] - 1) ** 2 + x[1] ** 2, [0.0, 1.0])
    assert result.success
    assert abs(2e6 * (result.x[0] - 1)) < 1.1e-5


def test_differences_lost_in_rounding_do_not_meet_a_given_tolerance():
    result = minimize(lambda x: 1e15 + (x[0] - 3) ** 2, [0.0], tol=1e-5)
    assert (result.success, result.status) == (False, Status.ROUNDING_FLOOR)


@pytest.mark.parametrize("jac", [None, "2-point", "3-point"])
@pytest.mark.parametrize("kind", [np.float32, float])
def test_float32_values_of_float64_unknowns_are_minimized_to_their_precision(jac, kind):
    result = minimize(lambda x: kind(np.float32(100 + 0.01 * (x[0] - 3) ** 2)), [0.0], jac=jac)
    assert result.success
    assert result.fun == pytest.approx(100, abs=2e-5)
    result = minimize(lambda x: kind(np.float32((x[0] - 3) ** 2)), [0.0], jac=jac)
    assert result.x[0] == pytest.approx(3, abs=1e-3)


@pytest.mark.parametrize(
    "extra", [{"bounds": (0, 0)}, {"bounds": (None, 0)}, {"prox": prox.L1(100)}]
)
def test_differences_confirm_a_start_that_is_held_in_place(extra):
    result = minimize(lambda x: np.sum((x - 1) ** 2), np.zeros(2), **extra)
    assert (result.success, result.nit) == (True, 0)


@self_tuning
@pytest.mark.parametrize("size", [3, 10_001])
@pytest.mark.parametrize("scale", [1e-25, 1e25])
def test_float32_gradients_whose_squares_are_out_of_range(method, size, scale):
    true = bowl(np.ones(size, np.float32))

    def fun(x):
        value, grad = true(x)
        return scale * float(value), scale * grad

    result = minimize(fun, np.zeros(size, np.float32), (), method, True, tol=1e-4 * scale)
    assert result.success
    assert_allclose(result.x, 1, atol=1e-4)


@every_setting
def test_careless_functions_get_the_same_result(method, options):
    clean, buffer = bowl(CENTRE), np.empty(3)

    def careless_fun(x):
        value = clean(x)[0]
        x[:] = np.nan
        return value

    def careless_jac(x):
        buffer[:] = clean(x)[1]
        x[:] = np.nan
        return buffer

    def careless_both(x):
        return clean(x)[0], careless_jac(x)

    def careless_callback(x):
        x[:] = np.nan

    x0 = np.zeros(3)
    expected = minimize(clean, x0, jac=True, method=method, options=options)
    for fun, jac in [(careless_fun, careless_jac), (careless_both, True)]:
        result = minimize(fun, x0, (), method, jac, callback=careless_callback, options=options)
        buffer[:] = np.nan
        assert_array_equal(result.x, expected.x)
        assert_array_equal(result.jac, expected.jac)
    assert_array_equal(x0, 0)


@every_setting
def test_any_kind_of_start_gets_the_same_result(method, options):
    read_only = np.array([4.0, 5, 6])
    read_only.flags.writeable = False
    strided = np.array([6.0, 0, 5, 0, 4])[::-2]
    expected = minimize(bowl(CENTRE), [4.0, 5, 6], jac=True, method=method, options=options)
    for x0 in ((4, 5, 6), np.array([4, 5, 6]), read_only, strided, read_only.astype(">f8")):
        result = minimize(bowl(CENTRE), x0, jac=True, method=method, options=options)
        assert_array_equal(result.x, expected.x)
        assert_array_equal(x0, [4, 5, 6])


def test_a_start_at_the_minimum_is_returned_as_a_copy():
    result = minimize(bowl(CENTRE), CENTRE, jac=True)
    assert (result.success, result.nit, result.nfev) == (True, 0, 1 + len(CENTRE))
    assert not np.shares_memory(result.x, CENTRE)


@self_tuning
@pytest.mark.parametrize("scale", [1e-8, 1e8])
@pytest.mark.parametrize("penalty", [None, prox.L1, prox.TV])
def test_the_scale_of_the_objective_does_not_matter(method, scale, penalty):
    def solve(scale):
        def fun(x):
            value, grad = bowl(CENTRE)(x)
            return scale * value, scale * grad

        term = penalty and penalty(0.3 * scale)
        return minimize(fun, np.zeros(3), jac=True, method=method, prox=term)

    result = solve(scale)
    assert_allclose(result.x, solve(1.0).x, atol=1e-3)
    assert result.success
    assert result.nfev < 1000


@self_tuning
def test_curvature_far_above_that_at_the_start(method):
    def fun(x):
        excess = np.maximum(x - 5, 0)
        return -x.sum() + 500 * excess @ excess, 1000 * excess - 1

    assert_allclose(minimize(fun, [0.0, 1], jac=True, method=method).x, 5.001, rtol=1e-7)


@self_tuning
@any_penalty
def test_a_function_undefined_outside_its_domain(method, extra):
    def fun(x):
        return np.sum(x * [30, 1] - np.log(x)), [30, 1] - 1 / x

    with np.errstate(invalid="ignore", divide="ignore"):
        result = minimize(fun, [9.0, 0.01], jac=True, method=method, **extra)
    assert result.success
    assert_allclose(result.x, [1 / 30, 1], rtol=2e-3)


@every_setting
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("jac", [True, None])
@pytest.mark.parametrize("penalty", [None, prox.L1(1e-3), prox.TV(1e-3)])
def test_nothing_is_evaluated_outside_the_bounds(method, options, dtype, jac, penalty):
    true, x0 = bowl(CENTRE / 2), np.array([5, 0.2, -5], dtype)
    fun = recorded(true if jac else lambda x: true(x)[0])
    options = options | {"gtol": 1e-3}
    result = minimize(fun, x0, (), method, jac, bounds=(0.1, 0.7), options=options, prox=penalty)
    points = np.array(fun.points, dtype=float)
    assert 0.1 <= points.min() <= points.max() <= 0.7
    assert_allclose(result.x, [0.5, 0.1, 0.7], atol=5e-3)


@every_setting
@pytest.mark.parametrize("steps", [3, 4, 7])
def test_an_early_stop_returns_a_proximal_iterate(method, options, steps):
    fun, penalty, iterates = bowl(np.array([1, 1, 1e-3])), prox.L1(0.9), []

    class Recording:
        __call__ = staticmethod(penalty)

        def prox(self, x, tau):
            iterates.append(penalty.prox(x, tau))
            return iterates[-1]

    options = options | {"maxiter": steps}
    result = minimize(fun, np.full(3, 5.0), (), method, True, options=options, prox=Recording())
    assert any(np.array_equal(result.x, iterate) for iterate in iterates)
    assert result.fun == pytest.approx(fun(result.x)[0] + penalty(result.x), rel=1e-14)


def test_a_step_too_short_to_move_is_no_success():
    options = {"lr": 1e-30, "maxiter": 5}
    for extra in ({"bounds": (0, 9)}, {"prox": prox.L1(0.1)}, {"prox": prox.TV(0.1)}):
        result = minimize(rosenbrock, [2.0, 3], (), "nesterov", True, options=options, **extra)
        assert result.status == Status.MAXITER


def test_numpy_error_settings_reach_the_function_and_are_left_as_found():
    def fun(x):
        return np.log(x - 5).sum(), x

    with np.errstate(invalid="raise"):
        with pytest.raises(FloatingPointError):
            minimize(fun, [1.0], jac=True)
        assert np.geterr()["invalid"] == "raise"
