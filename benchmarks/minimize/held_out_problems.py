"""Smooth problems that played no part in tuning the solver. Keep it so: add new ones to tune on."""

from collections.abc import Callable, Iterator

import numpy as np
from scipy import sparse
from scipy.ndimage import uniform_filter
from scipy.spatial.distance import cdist
from scipy.special import expit, softmax
from sklearn import datasets

from benchmarks.minimize.smooth_problems import Array, Case, laplacian, photograph, quadratic


def small() -> Iterator[Callable[[], Case]]:
    yield from (_weibull, _poisson_regression, _multinomial, _kernel_classifier, _scaling, _charges)


def large() -> Iterator[Callable[[], Case]]:
    yield from (_minimal_surface, _sparse_logistic, _robust_deblurring, _wavy_membrane, _graph)


def bounded() -> Iterator[Callable[[], Case]]:
    yield lambda: _within(_kernel_classifier(), -0.1, 0.1)
    yield lambda: _within(_poisson_regression(), 0, np.inf)
    yield lambda: _within(_robust_deblurring(), 0.2, 0.8)


def _within(case: Case, lower: float, upper: float) -> Case:
    name = f"{case.name}, in [{lower}, {upper}]"
    return Case(name, case.fun, case.x0.clip(lower, upper), (lower, upper))


def _weibull() -> Case:
    logs = np.log(4e4 * np.random.default_rng(0).weibull(1.7, 500))

    def fun(x: Array) -> tuple[float, Array]:
        shape, scale = x
        centred = logs - np.log(scale)
        powers = np.exp(shape * centred)
        value = powers.sum() - shape * centred.sum() - len(logs) * np.log(shape)
        by_shape = (powers - 1) @ centred - len(logs) / shape
        return value, np.array([by_shape, shape / scale * (len(logs) - powers.sum())])

    return Case("Weibull lifetimes, in hours", fun, np.array([1.0, 1e4]))


def _poisson_regression() -> Case:
    features, counts = datasets.load_diabetes(return_X_y=True, scaled=False)
    features = np.column_stack([features, np.ones(len(counts))])

    def fun(x: Array) -> tuple[float, Array]:
        linear = features @ x
        rates = np.exp(linear.clip(max=100))
        return np.mean(rates - counts * linear), (rates - counts) @ features / len(counts)

    return Case("Poisson regression, unscaled diabetes", fun, np.zeros(11))


def _multinomial() -> Case:
    features, labels = datasets.load_iris(return_X_y=True)
    features, one_hot = np.column_stack([features, np.ones(150)]), np.eye(3)[labels]

    def fun(x: Array) -> tuple[float, Array]:
        shares = softmax(features @ x.reshape(-1, 3), axis=1)
        value = 0.05 * x @ x - np.log(shares[one_hot > 0]).sum()
        return value, 0.1 * x + (features.T @ (shares - one_hot)).ravel()

    return Case("Multinomial regression, iris", fun, np.zeros(15))


def _kernel_classifier() -> Case:
    points, labels = datasets.make_moons(300, noise=0.25, random_state=0)
    signed = np.exp(-2 * cdist(points, points, "sqeuclidean")) * (2 * labels - 1)[:, None]

    def fun(x: Array) -> tuple[float, Array]:
        shortfall = np.maximum(1 - signed @ x, 0)
        return shortfall @ shortfall + 0.5 * x @ x, x - 2 * shortfall @ signed

    return Case("Squared hinge loss on a kernel", fun, np.zeros(300))


def _scaling() -> Case:
    points = datasets.load_wine().data[::2]
    points = (points - points.mean(axis=0)) / points.std(axis=0)
    wanted = cdist(points, points)

    def fun(x: Array) -> tuple[float, Array]:
        places = x.reshape(-1, 2)
        found = cdist(places, places)
        pulls = (found - wanted) / (found + np.eye(len(found)))
        grad = pulls.sum(axis=1)[:, None] * places - pulls @ places
        return np.sum((found - wanted) ** 2) / 4, grad.ravel()

    return Case(
        "Multidimensional scaling, wine", fun, (points @ np.linalg.svd(points)[2][:2].T).ravel()
    )


def _charges(count: int = 20) -> Case:
    def fun(x: Array) -> tuple[float, Array]:
        places = x.reshape(-1, 3)
        inverse = 1 / (cdist(places, places) + np.eye(count)) - np.eye(count)
        pushes = inverse**3
        grad = places + pushes @ places - pushes.sum(axis=1)[:, None] * places
        return (inverse.sum() + x @ x) / 2, grad.ravel()

    return Case("Ions in a trap", fun, np.random.default_rng(0).normal(size=3 * count))


def _minimal_surface(side: int = 250) -> Case:
    """A soap film, tied by springs to a photograph's relief."""
    relief = 20 * photograph(side, "flower.jpg")

    def fun(x: Array) -> tuple[float, Array]:
        height = x.reshape(side, side)
        down, right = height[1:, :-1] - height[:-1, :-1], height[:-1, 1:] - height[:-1, :-1]
        areas = np.sqrt(1 + down * down + right * right)
        offset = height - relief
        grad = 0.02 * offset
        down /= areas
        right /= areas
        grad[1:, :-1] += down
        grad[:-1, 1:] += right
        grad[:-1, :-1] -= down + right
        return areas.sum() + 0.01 * np.einsum("ij,ij", offset, offset), grad.ravel()

    return Case("Minimal surface", fun, relief.ravel())


def _sparse_logistic(rows: int = 40_000, columns: int = 120_000) -> Case:
    rng = np.random.default_rng(1)
    matrix = sparse.random_array((rows, columns), density=1e-4, format="csr", rng=rng)
    signs = np.sign(matrix @ rng.normal(size=columns) + rng.normal(size=rows))
    signed = sparse.diags_array(signs) @ matrix

    def fun(x: Array) -> tuple[float, Array]:
        margins = signed @ x
        value = np.logaddexp(0, -margins).sum() + 0.005 * np.einsum("i,i", x, x)
        return value, 0.01 * x - signed.T @ expit(-margins)

    return Case("Sparse logistic regression", fun, np.zeros(columns))


def _robust_deblurring(side: int = 260) -> Case:
    def blur(x: Array) -> Array:
        return uniform_filter(x.reshape(side, side), 5, mode="wrap").ravel()

    noise = 0.01 * np.random.default_rng(0).standard_t(2, side * side)
    seen = blur(photograph(side)) + noise
    roughness = 0.1 * laplacian(side, side)

    def fun(x: Array) -> tuple[float, Array]:
        residual, pull = blur(x) - seen, roughness @ x
        softened = np.sqrt(residual * residual + 1e-3)
        return softened.sum() + np.einsum("i,i", x, pull) / 2, blur(residual / softened) + pull

    return Case("Robust deblurring", fun, seen)


def _wavy_membrane(side: int = 60) -> Case:
    """The sine-Gordon energy, in three dimensions."""
    load = np.random.default_rng(2).normal(size=side**3)
    elastic = quadratic(laplacian(side, side, side), load)

    def fun(x: Array) -> tuple[float, Array]:
        value, grad = elastic(x)
        grad += 0.1 * np.sin(x)
        return value - 0.1 * np.cos(x).sum(), grad

    return Case("Sine-Gordon field", fun, np.zeros(side**3))


def _graph(nodes: int = 200_000) -> Case:
    """Labels spread along a ring with a few short cuts: a quadratic."""
    rng, ring = np.random.default_rng(3), np.arange(nodes)
    starts = np.concatenate([ring, rng.integers(nodes, size=nodes // 5)])
    ends = np.concatenate([np.roll(ring, 1), rng.integers(nodes, size=nodes // 5)])
    links = sparse.coo_array((np.ones(len(starts)), (starts, ends)), shape=(nodes, nodes))
    is_labelled = rng.random(nodes) < 0.02
    matrix = sparse.csgraph.laplacian(links + links.T) + sparse.diags_array(1.0 * is_labelled)
    labels = is_labelled * rng.choice([-1.0, 1.0], nodes)
    return Case("Label propagation", quadratic(matrix.tocsr(), labels), np.zeros(nodes))
