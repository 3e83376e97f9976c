"""`result.hess_inv` is the inverse Hessian, measured only when it is used."""

import copy
import pickle

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy.linalg import hilbert, invhilbert
from scipy.optimize import rosen, rosen_der, rosen_hess

from inertial import minimize, prox
from tests.solve.functions import bowl, recorded, rosenbrock


@pytest.mark.parametrize("jac", [rosen_der, None])
@pytest.mark.parametrize("units", [np.ones(4), np.array([1e-8, 1, 1e8, 1e3])])
@pytest.mark.parametrize("offset", [0, 50])
def test_it_inverts_the_hessian_in_any_units(jac, units, offset):
    gradient = jac and (lambda x: jac(x / units) / units)
    result = minimize(lambda x: rosen(x / units) + offset, 0.5 * units, jac=gradient)
    found = result.hess_inv.todense() / np.outer(units, units)
    assert_allclose(found, np.linalg.inv(rosen_hess(np.ones(4))), rtol=1e-3)


def test_ill_conditioning_costs_no_accuracy():
    matrix = hilbert(7)
    result = minimize(
        lambda x: (1 + (x - 1) @ matrix @ (x - 1) / 2, matrix @ (x - 1)), np.zeros(7), jac=True
    )
    assert_allclose(result.hess_inv.todense(), invhilbert(7), rtol=1e-3)


@pytest.mark.parametrize("has_jac", [True, False])
def test_a_curved_valley_costs_no_accuracy(has_jac):
    times, truth = np.linspace(0, 1.15, 24), np.array([0.1, 1, 0.9, 3, 1.6, 5])

    def parts(x):
        decays = np.exp(-x[1::2, None] * times)
        slopes = np.stack([decays, -x[::2, None] * times * decays], axis=1).reshape(6, -1)
        return x[::2] @ decays, slopes

    def fun(x):
        residual = parts(x)[0] - parts(truth)[0]
        value = 1e-8 + residual @ residual / 2
        return (value, parts(x)[1] @ residual) if has_jac else value

    expected = np.sum(np.linalg.pinv(parts(truth)[1]) ** 2, axis=0)
    assert_allclose(minimize(fun, truth, jac=has_jac).hess_inv.diagonal(), expected, rtol=1e-2)


def test_the_standard_errors_of_a_normal_sample():
    sample = np.random.default_rng(0).normal(2e9, 3e-2 * 2e9, 200)
    result = minimize(
        lambda x: 200 * np.log(x[1]) + np.sum((sample - x[0]) ** 2) / (2 * x[1] ** 2),
        [1e9, 1e9],
        bounds=(1, None),
    )
    assert_allclose(
        np.sqrt(result.hess_inv.diagonal()), sample.std() / np.sqrt([200, 400]), rtol=1e-4
    )


def test_it_costs_nothing_until_used_and_then_only_once():
    fun = recorded(rosenbrock)
    result = minimize(fun, [0.0, 0.0], jac=True)
    repr(result), copy.deepcopy(result), pickle.dumps(result)
    assert len(fun.points) == result.nfev
    result.x[:] = np.nan
    product, calls = result.hess_inv @ [1, 0], len(fun.points)
    assert_allclose(product, [0.5, 1], rtol=1e-4)
    assert_array_equal(np.diag(result.hess_inv), result.hess_inv.diagonal())
    assert result.nfev < calls == len(fun.points)


def test_pickling_keeps_a_measured_matrix_but_not_the_function():
    result = minimize(lambda x: rosenbrock(x), [0.0, 0.0], jac=True)
    with pytest.raises(ValueError, match="before pickling"):
        pickle.loads(pickle.dumps(result)).hess_inv.todense()
    matrix = result.hess_inv.todense()
    assert_array_equal(pickle.loads(pickle.dumps(result)).hess_inv.todense(), matrix)


@pytest.mark.parametrize("size", [4, 3000])
def test_unknowns_that_a_bound_holds_have_no_variance(size):
    centre = np.resize([1.0, -1.0], size)
    fun = recorded(bowl(centre, 100))
    result = minimize(fun, np.ones(size), jac=True, bounds=(0, None))
    expected = (centre > 0) / bowl(centre, 100).curvature
    assert_allclose(result.hess_inv @ np.ones(size), expected, rtol=1e-5)
    assert np.min(fun.points) == 0
    assert len(fun.points) < 400


def test_an_unknown_that_fun_ignores_stays_put_and_has_infinite_variance():
    result = minimize(lambda x: np.cosh(x[0] - 1), [3.0, 5.0])
    assert result.x[1] == 5
    assert_allclose(result.hess_inv.diagonal(), [1, np.inf], rtol=1e-4)


def test_a_penalty_has_no_hessian():
    assert "hess_inv" not in minimize(rosenbrock, [0.0, 0.0], jac=True, prox=prox.L1(1))
