"""The penalties, alone and inside `minimize`."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy.optimize import brentq, lsq_linear

from inertial import minimize, prox
from tests.solve.functions import SETTINGS, bowl, least_squares, recorded

every_setting = pytest.mark.parametrize(("method", "options"), SETTINGS)


def noise(shape, dtype=float):
    values = np.random.default_rng(0).normal(size=(*shape, 2)) @ [1, 1j]
    return (values if np.dtype(dtype).kind == "c" else values.real).astype(dtype)


def differences(x, axes):
    return np.array([np.diff(x, axis=axis, append=np.take(x, [-1], axis)) for axis in axes])


def test_l1_by_hand():
    assert prox.L1([1, 2])([-3, 1]) == 5
    assert_array_equal(prox.L1(2).prox([-3, 0.5, 2], 0.5), [-2, 0, 1])
    assert_allclose(prox.L1(1).prox([3 + 4j, 0, 0.5j], 1), [2.4 + 3.2j, 0, 0])


def test_l1_leaves_its_argument_alone():
    x = np.array([[-3.0, 0.5], [2, 4]]).T
    assert_array_equal(prox.L1([1, 3]).prox(x, 1), [[-2, 0], [0, 1]])
    assert_array_equal(x, [[-3, 2], [0.5, 4]])
    assert prox.L1(1).prox(3, 1) == 2


@every_setting
@pytest.mark.parametrize("bounds", [None, (0.1, 1)])
def test_weighted_l1_has_its_closed_form(method, options, bounds):
    centre, weight = 2 * noise((3, 4)), np.array([0, 1, 2, 3])
    fun, penalty = bowl(centre), prox.L1(weight)
    result = minimize(
        fun, 0 * centre, (), method, True, bounds=bounds, options=options, prox=penalty
    )
    expected = np.sign(centre) * np.maximum(np.abs(centre) - weight / fun.curvature, 0)
    expected = np.clip(expected, *bounds) if bounds else expected
    assert result.success
    assert_allclose(result.x, expected, atol=1e-5)
    assert_array_equal(result.x == 0, expected == 0)
    assert result.fun == pytest.approx(fun(result.x)[0] + penalty(result.x), rel=1e-14)


def test_complex_l1_shrinks_the_modulus():
    centre = noise((6,), np.complex64)
    fun = bowl(centre)
    result = minimize(fun, 0 * centre, jac=True, prox=prox.L1(1))
    expected = centre * np.maximum(1 - 1 / (fun.curvature * np.abs(centre)), 0)
    assert_allclose(result.x, expected, atol=2e-5, strict=True)


def test_lasso_meets_its_optimality_conditions_at_about_one_evaluation_a_step():
    fun = least_squares(40, 100)[0]
    result = minimize(fun, np.zeros(100), jac=True, prox=prox.L1(2.0))
    grad, support = fun(result.x)[1], result.x != 0
    assert 5 < support.sum() < 40
    assert_allclose(grad[support], -2 * np.sign(result.x[support]), atol=1e-5, rtol=0)
    assert np.abs(grad[~support]).max() <= 2
    assert result.nfev < 1.3 * result.nit


@pytest.mark.parametrize("shape", [(1,), (7,), (1, 5), (40, 30), (2, 600), (3, 4, 2, 3)])
def test_tv_value(shape):
    x = noise(shape)
    steps = differences(x, range(x.ndim))
    assert prox.TV(2)(x) == pytest.approx(2 * np.linalg.norm(steps, axis=0).sum())
    assert prox.TV(2, isotropic=False)(x) == pytest.approx(2 * np.abs(steps).sum())
    assert prox.TV(2, axes=-1)(x) == pytest.approx(2 * np.abs(steps[-1]).sum())


@pytest.mark.parametrize("shape", [(12,), (4, 5), (3, 2, 3)])
def test_anisotropic_tv_agrees_with_its_dual_solved_by_scipy(shape):
    x = noise(shape)
    basis = np.eye(x.size).reshape(-1, *shape)
    matrix = np.array([differences(unit, range(x.ndim)).ravel() for unit in basis])
    field = lsq_linear(matrix, x.ravel(), (-0.3, 0.3), method="bvls", tol=1e-14).x
    result = prox.TV(0.6, isotropic=False).prox(x, 0.5, rtol=1e-13)
    assert_allclose(result.ravel(), x.ravel() - matrix @ field, atol=1e-6)


def test_isotropic_tv_by_hand():
    # Only the corner has two differences. It falls by √2·weight, and the rest rise together.
    result = prox.TV(0.1).prox([[1, 0], [0, 0]], 1, rtol=1e-13)
    shift = 0.1 * np.sqrt(2)
    assert_allclose(result, [[1 - shift, shift / 3], [shift / 3, shift / 3]], atol=1e-6)


def test_complex_tv_commutes_with_a_phase():
    x, phase = noise((5, 6)), np.exp(0.7j)
    assert_allclose(prox.TV(0.3).prox(phase * x, 1), phase * prox.TV(0.3).prox(x, 1), atol=1e-9)


@every_setting
def test_tv_with_bounds_is_solved_to_the_tolerance(method, options):
    x0, penalty = noise((4, 5)), prox.TV(0.5, isotropic=False)
    fun = bowl(x0)
    options = options | {"gtol": 1e-5}
    result = minimize(fun, x0, (), method, True, bounds=(-0.5, 0.5), options=options, prox=penalty)
    # For this kind of TV, the proximal point within constant bounds is the clipped one.
    mapped = penalty.prox(result.x - 0.1 * fun(result.x)[1], 0.1, rtol=1e-14).clip(-0.5, 0.5)
    assert result.success
    assert np.abs(result.x - mapped).max() / 0.1 < 1.5e-5
    assert result.fun == pytest.approx(fun(result.x)[0] + penalty(result.x))


def test_one_tv_serves_many_runs_alike():
    x0, penalty = noise((4, 5)), prox.TV(0.5)
    first, second = (minimize(bowl(x0), x0, jac=True, prox=penalty) for _ in range(2))
    assert_array_equal(first.x, second.x)


@pytest.mark.parametrize("penalty", [prox.L1(0), prox.TV(0)])
def test_a_weight_of_zero(penalty):
    result = minimize(bowl([1.0, 2]), [0, 0], jac=True, prox=penalty)
    assert result.success
    assert_allclose(result.x, [1, 2], atol=1e-5)


@pytest.mark.parametrize("kind", [prox.L1, prox.TV, lambda weight: prox.GroupL1(weight, 0)])
def test_bad_weights_and_steps(kind):
    for weight in (-1, np.nan, np.inf):
        with pytest.raises(ValueError, match="weight must be"):
            kind(weight)
    for tau in (0, np.nan, np.inf):
        with pytest.raises(ValueError, match="tau must be positive"):
            kind(1).prox([1.0, 2.0], tau)


def test_tv_refuses_a_tolerance_that_it_cannot_meet():
    with pytest.raises(ValueError, match="rtol must be positive"):
        prox.TV(1).prox([1.0, 2.0], 1, rtol=-1)


@every_setting
def test_a_pyproximal_set(method, options):
    pyproximal = pytest.importorskip("pyproximal")
    centre = np.array([[3.0, 0], [0, 4]])

    def fun(x):
        return np.sum((x - centre) ** 2), 2 * (x - centre)

    ball = pyproximal.EuclideanBall(0, 1)
    result = minimize(fun, np.ones((2, 2)), (), method, True, options=options, prox=ball)
    assert result.success
    assert_allclose(result.x, centre / 5, atol=1e-5)
    assert result.fun == pytest.approx(16)


def test_pyproximal_l1_agrees_with_ours_but_refuses_bounds():
    theirs, fun = pytest.importorskip("pyproximal").L1(2.0), least_squares(30, 20)[0]
    result, expected = (minimize(fun, np.ones(20), jac=True, prox=p) for p in (theirs, prox.L1(2)))
    assert result.success
    assert result.fun == pytest.approx(expected.fun, rel=1e-10)
    with pytest.raises(ValueError, match="bounds cannot be combined with L1"):
        minimize(fun, np.ones(20), jac=True, prox=theirs, bounds=(0, 1))


def test_an_inexact_projection_is_no_fault_of_the_gradient():
    theirs, fun = pytest.importorskip("pyproximal").L1Ball(30, 0.5), least_squares(20, 30)[0]
    result, exact = (
        minimize(fun, np.zeros(30), jac=True, prox=p) for p in (theirs, prox.L1Ball(0.5))
    )
    assert result.success
    assert result.fun == pytest.approx(exact.fun, rel=1e-3)
    strict = minimize(fun, np.zeros(30), jac=True, prox=theirs, tol=1e-10)
    assert "inexact prox" in strict.message


def test_tv_from_a_start_that_fits_the_data_costs_no_more_than_from_zeros():
    rng, image = np.random.default_rng(0), np.pad(np.ones((6, 6)), 5)
    mask = rng.random(image.shape) < 0.5
    mask[0, 0] = True
    seen = mask * np.fft.fft2(image + 0.01 * noise(image.shape), norm="ortho")

    def fun(x):
        residual = mask * np.fft.fft2(x, norm="ortho") - seen
        return 0.5 * np.sum(np.abs(residual) ** 2), np.fft.ifft2(residual, norm="ortho")

    starts = 0 * seen, np.fft.ifft2(seen, norm="ortho")
    cold, warm = (minimize(fun, x0, jac=True, prox=prox.TV(0.02)) for x0 in starts)
    assert cold.success and warm.success
    assert warm.fun == pytest.approx(cold.fun, rel=1e-7)
    assert warm.nfev < 1.5 * cold.nfev


def test_group_l1_by_hand():
    penalty = prox.GroupL1([1, 2, 0], [7, 3, 7, 9])
    assert penalty([3, -1, 4, 5]) == 11
    assert_allclose(penalty.prox([3, -1, 4, 5], 1), [1.8, 0, 2.4, 5])
    rows = prox.GroupL1(1, np.arange(2)[:, None])
    assert_allclose(rows.prox([[3j, 4], [0, 0]], 1), [[2.4j, 3.2], [0, 0]])


@pytest.mark.parametrize("method", ["auto", "nesterov"])
def test_group_lasso_meets_its_optimality_conditions(method):
    fun = least_squares(30, 40)[0]
    result = minimize(fun, np.zeros(40), (), method, True, prox=prox.GroupL1(9, np.arange(40) // 4))
    x, grad = result.x.reshape(10, 4), result.jac.reshape(10, 4)
    norms = np.linalg.norm(x, axis=1, keepdims=True)
    kept = norms[:, 0] > 0
    assert result.success
    assert 1 < kept.sum() < 9
    assert_allclose(grad[kept], -9 * x[kept] / norms[kept], atol=1e-4)
    assert np.linalg.norm(grad[~kept], axis=1).max() <= 9


@pytest.mark.parametrize("dtype", [float, complex])
@pytest.mark.parametrize("radius", [1e-3, 1, 12])
def test_projections_agree_with_a_search_for_their_threshold(radius, dtype):
    def cut(sizes):
        level = brentq(lambda t: np.maximum(sizes - t, 0).sum() - radius, -99, 99, xtol=1e-15)
        return np.maximum(sizes - level, 0)

    x = noise((4, 5), dtype)
    assert_allclose(prox.Simplex(radius).prox(x.real, 1), cut(x.real), atol=1e-13)
    assert_allclose(prox.L1Ball(radius).prox(x, 1), np.sign(x) * cut(np.abs(x)), atol=1e-13)


def test_sets_at_their_edges():
    assert_array_equal(prox.L1Ball(2).prox([1, -0.5], 1), [1, -0.5])
    assert_array_equal(prox.L1Ball(0).prox([1, -0.5], 1), [0, 0])
    assert_array_equal(prox.Simplex().prox([1e20, 1e20, 0], 1), [0.5, 0.5, 0])
    assert (prox.Simplex()([0.3, 0.7]), prox.Simplex()([0.3, 0.6])) == (0, np.inf)
    assert (prox.L1Ball()([0.3, -0.6]), prox.L1Ball()([0.5, -0.6])) == (0, np.inf)


@pytest.mark.parametrize("method", ["auto", "gradient-descent"])
def test_mixture_weights_stay_on_the_simplex(method):
    counts = np.array([5.0, 0, 3, 2])
    fun = recorded(lambda x: (-counts @ np.log(x + 1e-300), -counts / (x + 1e-300)))
    result = minimize(fun, np.ones(4), (), method, True, prox=prox.Simplex())
    assert result.success
    assert_allclose(result.x, counts / 10, atol=1e-6)
    assert_allclose(np.sum(fun.points, axis=1), 1)
    assert np.min(fun.points) == result.x[1] == 0


@pytest.mark.parametrize(
    ("build", "error", "cause"),
    [
        (lambda: prox.Simplex(-1), ValueError, "radius must be"),
        (lambda: prox.Simplex().prox([1j], 1), ValueError, "needs a real x"),
        (lambda: prox.GroupL1(1, [[0, 1], [2]]), TypeError, "a whole number"),
        (lambda: prox.GroupL1([1, 2, 3], [0, 1]), ValueError, "there are 2 groups"),
        (lambda: prox.GroupL1(1, [0, 1])([1, 2, 3]), ValueError, "does not fit"),
        (lambda: minimize(sum, [1], bounds=(0, 1), prox=prox.L1Ball()), ValueError, "only with L1"),
    ],
)
def test_bad_sets_and_groups(build, error, cause):
    with pytest.raises(error, match=cause):
        build()
