"""SciPy's conventions, and the shapes and dtypes that go beyond them."""

import doctest
import inspect
import sys
from collections import deque

import numpy as np
import pytest
import scipy.optimize
from numpy.testing import assert_allclose, assert_array_equal
from scipy.optimize import Bounds, OptimizeResult, OptimizeWarning, rosen, rosen_der

from inertial import minimize, prox, scipy_method
from inertial.solve import Status, api
from tests.solve.functions import SETTINGS, bowl, recorded, rosenbrock

START = [-1.2, 1.0]
every_setting = pytest.mark.parametrize(("method", "options"), SETTINGS)


def test_the_signature_is_scipys():
    theirs = list(inspect.signature(scipy.optimize.minimize).parameters)
    assert list(inspect.signature(minimize).parameters) == [*theirs, "prox"]


def test_the_docstring_runs():
    assert doctest.testmod(api) == (0, 2)


@every_setting
@pytest.mark.parametrize("dtype", [np.float32, np.float64, np.complex64, np.complex128])
@pytest.mark.parametrize("shape", [(), (1,), (2, 3), (2, 1, 2)])
def test_shape_and_dtype_are_kept(method, options, dtype, shape):
    centre = np.random.default_rng(0).normal(size=(*shape, 2)) @ [1, 1j]
    centre = np.asarray(centre if np.dtype(dtype).kind == "c" else centre.real, dtype)
    fun, x0 = recorded(bowl(centre)), np.zeros(shape, dtype, order="F")
    options = options | {"history": True, "gtol": 1e-4}
    result = minimize(fun, x0, jac=True, method=method, options=options)
    assert isinstance(result, OptimizeResult)
    assert result.success
    assert_allclose(result.x, centre, atol=2e-4)
    for array in (result.x, result.jac, result.history.x[0, ...], *fun.points):
        assert (array.shape, array.dtype) == (shape, dtype)


@pytest.mark.parametrize("jac", [None, False, "2-point", "3-point", "cs"])
def test_finite_differences(jac):
    fun = recorded(rosen)
    result = minimize(fun, START, jac=jac, tol=1e-4)
    assert result.success
    assert_allclose(result.x, 1, atol=1e-3)
    assert result.nfev == len(fun.points) >= 3 * result.njev


@pytest.mark.parametrize("centre", [np.array([[1 + 2j, -1j]]), np.float32([[1], [2]])])
def test_finite_differences_keep_shape_and_dtype(centre):
    fun = recorded(lambda x: bowl(centre)(x)[0])
    assert_allclose(minimize(fun, np.zeros_like(centre)).x, centre, atol=1e-4)
    assert {(x.shape, x.dtype) for x in fun.points} == {(centre.shape, centre.dtype)}


@pytest.mark.parametrize(
    ("options", "steps"),
    [
        ({"eps": 1e-3}, [1e-3, 1e-3]),
        ({"eps": [1e-3, 1e-5]}, [1e-3, 1e-5]),
        ({"finite_diff_rel_step": 1e-4}, [1.2e-4, 1e-4]),
    ],
)
def test_given_difference_steps_are_the_ones_taken(options, steps):
    fun = recorded(rosen)
    result = minimize(fun, START, options=options)
    assert_allclose(np.array(fun.points[1:3]) - START, np.diag(steps), atol=1e-15)
    assert_allclose(result.x, 1, atol=1e-3)


@pytest.mark.parametrize("name", ["ftol", "xtol"])
def test_ftol_and_xtol_stop_at_the_first_step_that_small(name):
    fun, x0, options = bowl(np.ones(50), 1e3), np.full(50, 2.0), {name: 1e-3, "history": True}
    result = minimize(fun, x0, jac=True, method="nesterov", options=options)
    values, points = result.history.fun, result.history.x
    shares = {
        "ftol": np.abs(np.diff(values)) / np.maximum(values[:-1], 1),
        "xtol": (np.abs(np.diff(points, axis=0)) / np.maximum(points[1:], 2)).max(axis=1),
    }[name]
    assert result.success
    assert shares[-1] <= 1e-3 < shares[:-1].min()


def test_x_scale_sets_the_first_step():
    fun, scale = recorded(bowl([1.0, 1.0], stiffest=1)), np.array([1, 10])
    assert minimize(fun, [3.0, 3.0], jac=True, options={"x_scale": scale}).success
    move = fun.points[1] - 3
    assert_allclose(move / move[0], scale**2)


def test_finite_differences_with_a_fixed_unknown():
    result = minimize(rosen, START, bounds=[(0.5, 0.5), (None, None)])
    assert result.success
    assert_allclose(result.x, [0.5, 0.25])


@pytest.mark.parametrize("args", [(3.0,), 3.0])
def test_args_and_a_scalar_start(args):
    result = minimize(lambda x, a: (x - a) ** 2, 0, args, jac=lambda x, a: 2 * (x[0] - a))
    assert_allclose(result.x, [3.0], strict=True)


@every_setting
@pytest.mark.parametrize("scale", [1e-7, 1.0])
def test_a_minimum_at_zero_is_reached_from_any_distance(method, options, scale):
    fun, x0 = bowl(np.zeros(3)), np.full(3, scale)
    result = minimize(fun, x0, jac=True, method=method, options=options)
    assert result.success
    assert np.abs(fun(result.x)[1]).max() <= 1e-8 * scale
    assert_array_equal(result.jac, fun(result.x)[1])


def test_a_given_tolerance_is_absolute_and_gtol_outranks_tol():
    fun, x0 = bowl(np.zeros(3)), np.full(3, 1e-7)
    assert minimize(fun, x0, jac=True, tol=1e-5).nit == 0
    assert minimize(fun, x0, jac=True, tol=1e-5, options={"gtol": 1e-9}).nit > 0


@every_setting
def test_limits(method, options):
    fun, x0 = bowl(np.arange(30.0)), np.zeros(30)
    for steps in (0, 3):
        result = minimize(fun, x0, (), method, True, options=options | {"maxiter": steps})
        assert (result.success, result.status, result.nit) == (False, Status.MAXITER, steps)
    result = minimize(fun, x0, (), method, True, options=options | {"maxfun": 5})
    assert result.status == Status.MAXFUN
    assert result.nfev == 5 + (method == "nesterov" and "lr" in options)
    assert result.fun == fun(result.x)[0]


@every_setting
def test_both_kinds_of_callback(method, options):
    fun, points, results = bowl([1.0, 2, 3]), [], []

    def stop_at_two(intermediate_result):
        results.append(intermediate_result)
        if len(results) == 2:
            raise StopIteration

    full = minimize(fun, np.zeros(3), (), method, True, callback=points.append, options=options)
    assert len(points) == full.nit
    assert_array_equal(points[-1], full.x)
    stopped = minimize(fun, np.zeros(3), (), method, True, callback=stop_at_two, options=options)
    assert (stopped.success, stopped.status, stopped.nit) == (False, 99, 2)
    assert_array_equal([result.x for result in results], points[:2])
    assert stopped.fun == results[1].fun == fun(points[1])[0]


def test_a_callback_without_a_signature():
    last = deque(maxlen=1)
    result = minimize(rosenbrock, START, jac=True, callback=last.append)
    assert_array_equal(last[0], result.x)


def test_bounds_that_are_arrays_of_one_number():
    pairs = [(np.array([0]), np.array([0.5]))] * 2
    assert_allclose(minimize(rosenbrock, START, jac=True, bounds=pairs).x, [0.5, 0.25], atol=1e-6)


@pytest.mark.parametrize("is_terminal", [True, False])
def test_progress_shows_only_on_a_terminal_and_disp_always(is_terminal, capsys, monkeypatch):
    monkeypatch.setattr(sys.stderr, "isatty", lambda: is_terminal)
    result = minimize(rosenbrock, START, jac=True, options={"progress": True, "disp": True})
    printed = capsys.readouterr()
    assert f"{result.nit} steps" in printed.err if is_terminal else not printed.err
    assert result.message in printed.out


@pytest.mark.parametrize(("fun", "jac"), [(rosen, rosen_der), (rosenbrock, True), (rosen, None)])
def test_inside_scipy(fun, jac):
    arguments = {"jac": jac, "bounds": [(None, 0.5), (0, None)], "tol": 1e-4}
    result = scipy.optimize.minimize(fun, START, method=scipy_method, **arguments)
    assert_array_equal(result.x, minimize(fun, START, **arguments).x)
    assert_allclose(result.x, [0.5, 0.25], atol=1e-5)


def test_scipy_passes_method_and_prox_as_options():
    options = {"method": "gradient-descent", "lr": 1.0, "prox": prox.L1(0.5)}
    result = scipy.optimize.minimize(bowl([2.0]), [0], (), scipy_method, True, options=options)
    assert (result.x, result.fun) == (1.5, 0.875)


@pytest.mark.parametrize(
    "bounds",
    [
        (0, 1),
        [(0, 1)],
        [(0, 1), (None, 1), (0, None), (0, 1)],
        zip([0] * 4, [1] * 4, strict=True),
        np.tile([0, 1], (2, 2, 1)),
        Bounds(0, 1),
        Bounds(np.zeros((2, 2)), np.ones(2)),
        Bounds(np.zeros(4), [1, 1, np.inf, 1]),
    ],
)
def test_forms_of_bounds(bounds):
    result = minimize(bowl([[-1, 2], [-3, 0.5]]), np.zeros((2, 2)), jac=True, bounds=bounds)
    assert_allclose(result.x, [[0, 1], [0, 0.5]], atol=1e-5)


@pytest.mark.parametrize(
    ("change", "error", "cause"),
    [
        ({"method": "BFGS"}, ValueError, "Unknown solver 'BFGS'"),
        ({"method": "heavy-ball"}, ValueError, "needs options={'lr'"),
        ({"constraints": {"type": "eq", "fun": sum}}, ValueError, "cannot handle constraints"),
        ({"x0": []}, ValueError, "x0 is empty"),
        ({"x0": [1, np.nan]}, ValueError, "x0 holds NaN"),
        ({"x0": ["a"]}, TypeError, "x0 must hold"),
        ({"jac": "exact"}, ValueError, "jac must be"),
        ({"jac": np.ones(2)}, ValueError, "jac must be"),
        ({"jac": True}, ValueError, "must return a pair"),
        ({"jac": lambda x: np.ones(3)}, ValueError, r"gradient has shape \(3,\)"),
        ({"jac": lambda x: 1j * x}, TypeError, "gradient has dtype complex128"),
        ({"x0": np.ones((3, 2)), "fun": np.sum, "jac": np.transpose}, ValueError, "has shape"),
        ({"fun": rosenbrock}, ValueError, "set jac=True"),
        ({"fun": lambda x: list(rosenbrock(x))}, ValueError, "set jac=True"),
        ({"jac": lambda x: None}, TypeError, "gradient is None"),
        ({"fun": np.linalg.norm, "jac": "cs"}, ValueError, "carries complex numbers"),
        ({"fun": lambda x: None}, TypeError, "real number, got None"),
        ({"fun": lambda x: 1j}, TypeError, "real number"),
        ({"options": {"maxcor": 2.5}}, ValueError, "maxcor must be a number, whole"),
        ({"options": {"x_scale": [1, 0]}}, ValueError, "x_scale must hold positive"),
        ({"options": {"x_scale": "jac"}}, ValueError, "x_scale must hold positive"),
        ({"options": {"x_scale": [1, 2, 3]}}, ValueError, "x_scale.*does not fit"),
        ({"jac": None, "options": {"eps": 1, "finite_diff_rel_step": 1}}, ValueError, "not both"),
        ({"bounds": {"a": (0, 1)}}, TypeError, "by name only if x0 is a dict"),
        ({"tol": -1}, ValueError, "gtol must be"),
        ({"method": "nesterov", "options": {"lr": 0}}, ValueError, "lr must be"),
        ({"method": "nesterov", "options": {"momentum": 1.5}}, ValueError, r"in \[0, 1\]; got 1.5"),
        ({"method": "nesterov", "options": {"restart": "no"}}, ValueError, "True or False"),
        ({"bounds": [(1, 0), (0, 1)]}, ValueError, "lower bound is above"),
        ({"bounds": [(0, 1)] * 3}, ValueError, "does not fit"),
        ({"bounds": [(0, 1, 2)]}, ValueError, "pairs"),
        ({"bounds": (0, np.ones(2))}, ValueError, r"Bounds\(lower, upper\)"),
        ({"bounds": [(0, 1), None]}, ValueError, "pairs"),
        ({"bounds": 3}, ValueError, "pairs"),
        ({"bounds": (np.nan, 1)}, ValueError, "NaN"),
        ({"bounds": (0, 1), "x0": [1j]}, ValueError, "real x0"),
        ({"prox": abs}, TypeError, "prox must be an operator"),
        ({"prox": prox.L1}, TypeError, "prox must be an operator"),
        ({"prox": prox.L1([1, 2, 3])}, ValueError, "does not fit"),
    ],
)
def test_bad_input_names_its_cause(change, error, cause):
    with pytest.raises(error, match=cause):
        minimize(**{"fun": rosen, "x0": START, "jac": rosen_der} | change)


@pytest.mark.parametrize(
    ("change", "category", "cause"),
    [
        ({"options": {"maxls": 1}}, OptimizeWarning, "Unknown solver options: maxls"),
        ({"options": {"eps": 1}}, OptimizeWarning, "Unknown solver options: eps"),
        ({"options": {"maxcor": 1}, "prox": prox.L1(1)}, OptimizeWarning, "options: maxcor"),
        ({"options": {"x_scale": 1}, "method": "nesterov"}, OptimizeWarning, "options: x_scale"),
        ({"options": {"lr": 1}}, OptimizeWarning, "Unknown solver options: lr"),
        ({"hess": np.eye}, RuntimeWarning, "does not use Hessian"),
    ],
)
def test_what_is_not_used_is_warned_of(change, category, cause):
    with pytest.warns(category, match=cause) as caught:
        assert minimize(rosenbrock, START, jac=True, **change).success
    assert caught[0].filename == __file__
