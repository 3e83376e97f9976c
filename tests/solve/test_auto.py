"""The self-tuning method: its answers, its cost in evaluations, and its memory."""

import os
import shutil
import subprocess
import sys
import tracemalloc
from pathlib import Path

import numpy as np
import pytest
import scipy.optimize
from numpy.testing import assert_allclose, assert_array_equal
from scipy.sparse.linalg import cg
from scipy.special import expit
from sklearn.datasets import load_breast_cancer

import inertial
from inertial import minimize, prox
from tests.solve.functions import bowl, least_squares, recorded, rosenbrock


def test_on_a_quadratic_it_is_conjugate_gradients_at_one_evaluation_a_step():
    fun, steps = bowl(np.ones(500), stiffest=1e3), []
    result = minimize(fun, np.zeros(500), jac=True, tol=1e-7)
    cg(np.diag(fun.curvature), fun.curvature, rtol=0, atol=1e-7, callback=steps.append)
    assert result.success
    assert result.nfev <= len(steps) + 5


@pytest.mark.parametrize("size", [2, 30])
def test_rosenbrock_costs_about_what_lbfgsb_takes(size):
    x0 = np.full(size, -1.2)
    result = minimize(rosenbrock, x0, jac=True)
    peer = scipy.optimize.minimize(rosenbrock, x0, jac=True, method="L-BFGS-B", options={"ftol": 0})
    assert_allclose(result.x, 1, atol=1e-4)
    assert result.nfev <= 1.5 * peer.nfev


@pytest.mark.parametrize("size", [8, 10, 12])
def test_a_run_that_ends_on_a_quadratic_does_not_crawl_there(size):
    rough, fine = (minimize(rosenbrock, np.zeros(size), jac=True, tol=tol) for tol in (1e-2, 1e-6))
    assert fine.success
    assert fine.nfev - rough.nfev <= 3 * size


@pytest.mark.parametrize("target", [0.1, 0.2, 0.3])
def test_a_minimum_inside_the_bounds_is_reached_quickly(target):
    def fun(x):
        return 1e8 * np.cosh(x - target).sum(), 1e8 * np.sinh(x - target)

    result = minimize(fun, np.zeros(1), jac=True, bounds=[(-0.3, 0.5)])
    assert result.success
    assert result.nfev <= 10


def test_badly_scaled_unknowns():
    def brown(x):
        residual = np.array([x[0] - 1e6, x[1] - 2e-6, x[0] * x[1] - 2])
        return residual @ residual, 2 * (residual[:2] + residual[2] * x[::-1])

    assert_allclose(minimize(brown, [1.0, 1.0], jac=True).x, [1e6, 2e-6], rtol=1e-6)


@pytest.mark.parametrize("fun", [rosenbrock, bowl(np.ones(6), stiffest=1e3)])
def test_every_reported_point_was_evaluated_and_none_is_worse_than_the_last(fun):
    watched = recorded(fun)
    result = minimize(watched, np.zeros(6), jac=True, options={"history": True})
    seen = {point.tobytes() for point in watched.points}
    assert all(x.tobytes() in seen for x in result.history.x)
    assert list(result.history.fun) == [fun(x)[0] for x in result.history.x]
    assert np.all(np.diff(result.history.fun) <= 1e-15)
    assert result.nfev == len(watched.points) == minimize(fun, np.zeros(6), jac=True).nfev
    assert len(result.history.x) == result.nit + 1


def test_bounds_agree_with_nnls():
    fun, matrix, target = least_squares(60, 40)
    result = minimize(fun, np.zeros(40), jac=True, bounds=(0, None), tol=1e-9)
    expected = scipy.optimize.nnls(matrix, target)[0]
    assert_allclose(result.x, expected, atol=1e-8)
    assert np.array_equal(result.x == 0, expected == 0)


@pytest.mark.parametrize("seed", range(10))
def test_random_boxes_on_rosenbrock(seed):
    rng = np.random.default_rng(seed)
    lower, upper = np.sort(rng.uniform(-2, 2, (2, 8)), axis=0)
    result = minimize(rosenbrock, rng.normal(size=8), jac=True, bounds=np.c_[lower, upper])
    assert result.success
    assert (
        np.abs(result.x - np.clip(result.x - rosenbrock(result.x)[1], lower, upper)).max() <= 1e-5
    )
    assert result.nfev < 150


@pytest.mark.parametrize("seed", range(10))
def test_an_unknown_a_hair_from_its_bound_does_not_jam_the_rest(seed):
    rng = np.random.default_rng(seed)
    matrix = 1 + 0.1 * rng.normal(size=(9, 6))
    target = matrix @ rng.normal(0.2, 1, 6)

    def fun(x):
        return 1e3 + 0.5 * np.sum((matrix @ x - target) ** 2), (matrix @ x - target) @ matrix

    expected = scipy.optimize.nnls(matrix, target)[0]
    result = minimize(fun, 1.001 * expected + 1e-18, jac=True, bounds=(0, None))
    assert result.success
    assert result.nfev < 60
    assert_array_equal(result.x == 0, expected == 0)


def quartic(size, dtype=float):
    """Far from quadratic at first. It allocates nothing, so that a run's memory is the solver's."""
    curvature, grad = np.geomspace(1, 100, size, dtype=dtype), np.empty(size, dtype)

    def fun(x):
        x -= 1
        np.multiply(x, x, out=grad)
        value = grad @ grad / 4 + grad @ curvature / 2
        np.add(grad, curvature, out=grad)
        return value, np.multiply(grad, x, out=grad)

    return fun


@pytest.mark.parametrize("size", [20_000, 50_000])
@pytest.mark.parametrize("extra", [{}, {"bounds": (-20, 0.5)}, {"prox": prox.L1(0.1)}])
def test_a_long_run_holds_at_most_eighteen_vectors(size, extra):
    fun, x0 = quartic(size), np.linspace(-10, 10, size)
    minimize(fun, x0, jac=True, **extra)  # load the compiler's part first
    tracemalloc.start()
    result = minimize(fun, x0, jac=True, **extra)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert result.success
    assert peak < 18.1 * x0.nbytes


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("build", [quartic, lambda size, dtype: bowl(np.ones(size, dtype))])
def test_long_vectors_take_the_same_steps_compiled_or_not(build, dtype):
    def solve(padding):
        fun = build(20_000, dtype)

        def padded(x):
            value, grad = fun(x[:20_000])
            return value, np.pad(grad, (0, padding))

        x0 = np.pad(np.linspace(-3, 3, 20_000, dtype=dtype), (0, padding))
        return minimize(padded, x0, jac=True, options={"maxiter": 8}).x[:20_000]

    assert_allclose(solve(30_000), solve(0), atol=10 * np.finfo(dtype).eps ** 0.5)


@pytest.mark.parametrize("size", [200, 50_000])
@pytest.mark.parametrize("stride", [1, 2])
def test_a_function_may_keep_and_spoil_x_and_lend_a_gradient(size, stride):
    clean, buffer, kept = bowl(np.ones(size)), np.empty(size * stride)[::stride], []

    def careless(x):
        value, buffer[:] = clean(x)
        x[:] = len(kept)
        kept.append(x)
        return value, np.broadcast_to(buffer, x.shape)  # read-only

    result, expected = (minimize(fun, np.zeros(size), jac=True) for fun in (careless, clean))
    buffer[:] = np.nan
    assert_array_equal(result.x, expected.x)
    assert_array_equal(result.jac, expected.jac)
    assert all((x == number).all() for number, x in enumerate(kept))


def test_small_problems_load_neither_numba_nor_torch():
    code = """
import sys, numpy as np, inertial
for prox in (None, inertial.prox.L1(0.1), inertial.prox.Simplex()):
    inertial.minimize(lambda x: (np.sum(x**2), 2 * x), np.eye(4), jac=True, prox=prox)
assert not {"numba", "torch"} & set(sys.modules)
"""
    subprocess.run([sys.executable, "-c", code], check=True)


def test_large_problems_run_where_no_cache_can_be_written(tmp_path):
    """A file in the place of each folder that Numba would cache in stops even root."""
    copy = tmp_path / "inertial"
    shutil.copytree(
        Path(inertial.__file__).parent, copy, ignore=shutil.ignore_patterns("__pycache__")
    )
    for blocked in (copy / "solve" / "__pycache__", tmp_path / "home"):
        blocked.touch()
    code = """
import numpy as np, inertial
result = inertial.minimize(lambda x: (x @ x + 1, 2 * x), np.ones(50_000), jac=True)
print(inertial.__file__, result.success, round(result.fun, 9))
"""
    homes = dict.fromkeys(("HOME", "XDG_CACHE_HOME", "NUMBA_CACHE_DIR"), str(tmp_path / "home"))
    environment = os.environ | homes | {"PYTHONPATH": str(tmp_path)}
    printed = subprocess.check_output([sys.executable, "-c", code], env=environment, text=True)
    assert printed.split() == [str(copy / "__init__.py"), "True", "1.0"]
    assert not list(tmp_path.rglob("*.nbi"))


def test_a_quadratic_that_defeats_conjugate_gradients_gets_a_full_memory():
    basis = np.linalg.qr(np.random.default_rng(0).normal(size=(150, 150)))[0]
    curvatures = np.geomspace(1e-8, 1, 150)

    def fun(x):
        offset = x @ basis - curvatures**-0.5
        return 1 + offset @ (curvatures * offset) / 2, basis @ (curvatures * offset)

    result = minimize(fun, np.zeros(150), jac=True)
    assert result.fun == pytest.approx(1, rel=1e-10)
    assert result.nfev < 3 * 150


def unscaled_logistic():
    features, labels = load_breast_cancer(return_X_y=True)
    signed = features * (2 * labels - 1)[:, None]

    def fun(x):
        margins = signed @ x
        value = np.logaddexp(0, -margins).mean() + 5e-5 * (x @ x)
        return value, 1e-4 * x - expit(-margins) @ signed / len(signed)

    return fun


def test_few_unknowns_get_a_memory_that_beats_bfgs_and_maxcor_shortens_it():
    fun, x0 = unscaled_logistic(), np.zeros(30)
    result = minimize(fun, x0, jac=True)
    peer = scipy.optimize.minimize(fun, x0, jac=True, method="BFGS", tol=1e-7)
    assert result.success
    assert peer.fun - 1e-9 < result.fun <= peer.fun
    assert result.nfev <= peer.nfev
    short = minimize(fun, x0, jac=True, options={"maxcor": 3, "maxfun": 3 * result.nfev})
    assert short.fun > result.fun * (1 + 1e-6)
