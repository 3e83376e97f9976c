"""Default settings do not depend on units, and `success` means a minimum."""

import numpy as np
import pytest
import scipy.optimize
from numpy.testing import assert_allclose
from scipy.optimize import rosen, rosen_der
from scipy.special import expit

from inertial import minimize, prox, scipy_method
from inertial.solve import Status
from tests.solve.functions import SELF_TUNING, bowl, least_squares, rosenbrock

with_and_without_jac = pytest.mark.parametrize("jac", [True, None])
TIMES = np.linspace(0, 3e5, 40)
SEEN = np.exp(-1e-5 * TIMES) + 0.01 * np.random.default_rng(0).normal(size=40)


def solve(fun, x0, jac, **arguments):
    with np.errstate(all="ignore"):
        return minimize(fun if jac else lambda x: fun(x)[0], x0, jac=jac, **arguments)


def decay(x):
    curve = np.exp(-x[1] * TIMES)
    residual = x[0] * curve - SEEN
    return residual @ residual, 2 * np.array([residual @ curve, -x[0] * residual @ (TIMES * curve)])


def best_decay():
    fit = scipy.optimize.curve_fit(
        lambda t, a, k: a * np.exp(-k * t / 1e5), TIMES, SEEN, xtol=1e-14, ftol=1e-14
    )
    return fit[0] * [1, 1e-5]


def logistic(size):
    rng = np.random.default_rng(size)
    signed = rng.normal(0.2, 1, (4 * size + 20, size))
    return lambda x: (
        np.logaddexp(0, -signed @ x).sum() + x @ x / 2,
        x - expit(-signed @ x) @ signed,
    )


def chain(x):
    """Springs that stiffen, between neighbours and to the ground."""
    stretch, offset = np.diff(x), x - np.cos(np.arange(len(x)))
    grad = offset + offset**3 - np.diff(stretch, prepend=0, append=0)
    return np.sum(offset**2 / 2 + offset**4 / 4) + stretch @ stretch / 2, grad


CASES = {
    "decay": (decay, [0.8, 2e-5]),
    "rosenbrock": (rosenbrock, [-1.2, 1.0]),
    "rosenbrock from zeros": (rosenbrock, np.zeros(3)),
    "logistic": (logistic(6), np.zeros(6)),
    "wider logistic": (logistic(25), np.zeros(25)),
    "least squares": (least_squares(300, 120)[0], np.zeros(120)),
    "chain": (chain, np.ones(12_000)),
    "chain from zeros": (chain, np.zeros(12_000)),
}


def rescaled(fun, size, seed):
    rng = np.random.default_rng(seed)
    factor, units = 10 ** rng.uniform(-8, 8), 10 ** rng.uniform(-8, 8, size)
    if seed == 1:  # one stray is harder to notice than many
        units = np.where(np.arange(size) == 1, 1e8, 1.0)

    def in_units(x):
        value, grad = fun(x / units)
        return factor * value, factor * grad / units

    return in_units, factor, units


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize(
    ("name", "jac"), [(name, True) for name in CASES] + [(name, None) for name in list(CASES)[:5]]
)
def test_rescaling_the_value_and_each_unknown_gives_the_same_minimum(name, jac, seed):
    fun, x0 = CASES[name]
    in_units, factor, units = rescaled(fun, len(x0), seed)
    expected, result = solve(fun, x0, True), solve(in_units, x0 * units, jac)
    assert expected.success and result.success
    assert result.fun / factor == pytest.approx(expected.fun, rel=1e-9, abs=1e-18)
    assert_allclose(result.x / units, expected.x, atol=1e-4 * np.abs(expected.x).max())
    assert result.njev < 4 * expected.njev + 100


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("size", [6, 120])
@pytest.mark.parametrize("kind", ["bounds", "l1"])
def test_rescaling_with_bounds_or_l1(kind, size, seed):
    def run(fun, factor, units):
        if kind == "l1":
            return solve(fun, np.zeros(size), True, prox=prox.L1(6 * factor / units))
        return solve(fun, np.zeros(size), True, bounds=scipy.optimize.Bounds(0, 0.3 * units))

    in_units, factor, units = rescaled(logistic(size), size, seed)
    expected, result = run(logistic(size), 1, np.ones(size)), run(in_units, factor, units)
    assert expected.success and result.success
    assert_allclose(result.x / units, expected.x, atol=1e-4)


@pytest.mark.parametrize("size", [3, 200])
@pytest.mark.parametrize("method", ["nesterov", "gradient-descent"])
def test_a_method_that_cannot_move_an_unknown_claims_no_success(method, size):
    in_units, _, _ = rescaled(bowl(np.ones(size)), size, 1)
    result = minimize(
        lambda x: in_units(x), np.zeros(size), (), method, True, options={"maxiter": 500}
    )
    assert not result.success


@with_and_without_jac
@pytest.mark.parametrize("bounds", [None, (0, None)])
@pytest.mark.parametrize(
    "x0", [(0.8, 2e-5), (0, 0), (1, 0), (1e-12, 1e-5), (1e6, 1e-5), (1, 1e-20), (1, 1), (1, -3e-4)]
)
def test_a_slow_decay_is_fitted_from_any_start(x0, bounds, jac):
    result = solve(decay, x0, jac, bounds=bounds)
    assert result.success
    assert_allclose(result.x, best_decay(), rtol=1e-6)
    assert result.njev < 400


def test_a_modulus_beside_an_offset():
    stress = np.linspace(1e6, 2e8, 30)
    strain = stress / 2e11 + 0.1 + 1e-6 * np.random.default_rng(0).normal(size=30)
    result = minimize(lambda x: np.sum((stress / x[0] + x[1] - strain) ** 2), [1e11, 0.1])
    slope, offset = np.polyfit(stress, strain, 1)
    assert result.success
    assert_allclose(result.x, [1 / slope, offset], rtol=1e-7)


def test_differences_fit_exact_data_along_a_very_narrow_valley():
    years, truth = np.linspace(1950, 2020, 30), np.array([1e-7, -1e-3, 2, 1e3])
    seen = np.polyval(truth, years)
    result = minimize(
        lambda x: np.sum((np.polyval(x, years) - seen) ** 2), truth * [2, 1, 0.7, 1.5]
    )
    assert result.success
    assert_allclose(result.x, truth, rtol=1e-7)


def test_a_valley_that_the_diagonal_hides_is_followed():
    along = np.random.default_rng(0).normal(size=60)
    along /= np.linalg.norm(along)

    def fun(x):
        across, ahead = x - (x @ along) * along - 1 + along.sum() * along, x @ along - 1e6
        return 1 + (across @ across + 1e-12 * ahead**2) / 2, across + 1e-12 * ahead * along

    result = minimize(fun, np.zeros(60), jac=True)
    assert result.success
    # x rounds by 1e-10, which hides a slope of 4e-10: a gain of 1e-7, of the valley's 0.5.
    assert result.fun == pytest.approx(1, abs=1e-7)


def test_atoms_in_si_units():
    def energy(x):
        gaps = (x.reshape(-1, 1, 3) - x.reshape(-1, 3)) / 3.4e-10
        squares = np.sum(gaps**2, axis=2) + np.eye(13)
        sixths = squares**-3 - np.eye(13)
        forces = ((24 * sixths - 48 * sixths**2) / squares)[..., None] * gaps
        return 3.3e-21 * np.sum(sixths**2 - sixths), 1.65e-21 / 3.4e-10 * forces.sum(axis=1).ravel()

    result = minimize(energy, np.random.default_rng(0).uniform(0, 8e-10, 39), jac=True)
    assert result.success
    assert result.fun / 1.65e-21 < -35
    assert np.abs(result.jac).max() * 3.4e-10 / 1.65e-21 < 1e-4


@with_and_without_jac
def test_a_narrow_peak_far_from_zero(jac):
    def fun(x):
        bell = np.exp(-((x[0] - 1.7e9) ** 2) / 8)
        return (x[1] - 1) ** 2 - bell, np.array([(x[0] - 1.7e9) / 4 * bell, 2 * (x[1] - 1)])

    result = solve(fun, [1.7e9 + 2, 3], jac)
    assert result.success
    assert result.fun == pytest.approx(-1, abs=1e-9)


def rastrigin(x):
    return np.sum(x * x + 10 - 10 * np.cos(2 * np.pi * x))


@pytest.mark.parametrize("size", [2, 20])
@pytest.mark.parametrize(("offset", "reach"), [(1e6, 5), (0, 0.1)])
def test_differences_confirm_a_minimum_that_rounding_blurs(offset, reach, size):
    x0 = np.random.default_rng(0).uniform(-reach, reach, size)
    result = minimize(lambda x: offset + 1e3 * rastrigin(x), x0)
    assert result.success
    assert_allclose(2 * result.x + 20 * np.pi * np.sin(2 * np.pi * result.x), 0, atol=1e-3)


def test_basinhopping_keeps_every_minimum():
    result = scipy.optimize.basinhopping(
        lambda x: 1e6 + 1e3 * rastrigin(x),
        [3, -2],
        15,
        minimizer_kwargs={"method": scipy_method},
        rng=0,
    )
    assert result.minimization_failures == 0


def test_a_gaussian_process_whose_likelihood_is_noisy():
    rng = np.random.default_rng(0)
    places = rng.uniform(0, 10, 40)
    seen = np.sin(places) + 1e-3 * rng.normal(size=40)

    def fun(x):
        size, width, noise = np.exp(x)
        covariance = size * np.exp(
            -0.5 * ((places[:, None] - places) / width) ** 2
        ) + noise * np.eye(40)
        return seen @ np.linalg.solve(covariance, seen) + np.linalg.slogdet(covariance)[1]

    result = minimize(fun, np.zeros(3), bounds=(-20, 8))
    assert result.success
    assert scipy.optimize.minimize(fun, result.x, method="Nelder-Mead").fun > result.fun - 1e-5


@pytest.mark.parametrize(("jac", "size"), [(rosen_der, 2), (rosen_der, 40), (None, 2)])
def test_float32_succeeds_at_its_own_precision(jac, size):
    result = minimize(lambda x: rosen(x) + np.float32(3), np.zeros(size, np.float32), jac=jac)
    assert result.success
    assert result.fun == pytest.approx(3, rel=1e-6)


@with_and_without_jac
@pytest.mark.parametrize("tol", [None, 1e-4])
@pytest.mark.parametrize("fun", [rosenbrock, logistic(2)])
def test_a_restart_from_a_result_is_quick_and_succeeds(fun, tol, jac):
    first = solve(fun, [-1.2, 1], jac, tol=tol)
    again = solve(fun, first.x, jac)
    assert again.success
    assert again.njev < 40


@with_and_without_jac
@pytest.mark.parametrize(
    ("fun", "x0", "lowest"),
    [
        (lambda x: (np.cos(x[0]), -np.sin(x)), [0.0], -1),
        (
            lambda x: (x[0] ** 2 + x[1] ** 4 - x[1] ** 2, 2 * x * [1, 2 * x[1] ** 2 - 1]),
            [1, 0],
            -0.25,
        ),
        (lambda x: (np.sum(x**4), 4 * x**3), [1, 2], 0),
        (lambda x: ((x.sum() - 1) ** 2 + 1, np.full(2, 2 * (x.sum() - 1))), [3, 1], 1),
        (lambda x: ((x[0] - 1) ** 2, np.array([2 * (x[0] - 1), 0])), [3, 1], 0),
    ],
    ids=["maximum", "saddle", "flat bottom", "redundant", "unused"],
)
def test_a_zero_gradient_is_a_success_only_at_a_minimum(fun, x0, lowest, jac):
    result = solve(fun, x0, jac)
    assert result.success
    assert result.fun == pytest.approx(lowest, abs=1e-12)


def test_fixed_coefficients_say_that_they_rest_on_a_saddle():
    def fun(x):
        return x[0] ** 2 + np.cos(x[1]), np.array([2 * x[0], -np.sin(x[1])])

    result = minimize(fun, [1.0, 0], (), "heavy-ball", True, options={"lr": 0.1, "momentum": 0.5})
    assert (result.success, result.status, result.x[1]) == (False, Status.SADDLE, 0)


@pytest.mark.parametrize("method", SELF_TUNING)
@pytest.mark.parametrize(
    ("fun", "x0"),
    [
        (lambda x: np.nan if x[0] > 1 else (x[0] - 2) ** 2, [0.0]),
        (lambda x: np.sqrt(x[0]) + (x[1] - 1) ** 2, [1.0, 0.0]),
    ],
)
def test_differences_at_the_edge_of_the_domain_end_early(fun, x0, method):
    with np.errstate(invalid="ignore"):
        result = minimize(fun, x0, method=method)
    assert (result.success, result.status) == (False, Status.NOT_FINITE)
    assert result.nit < 500
