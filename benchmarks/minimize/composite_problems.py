"""Least-squares problems with a penalty."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from scipy import sparse
from scipy.ndimage import gaussian_filter
from scipy.sparse.linalg import LinearOperator, svds
from sklearn import datasets

from benchmarks.minimize.smooth_problems import Array, Function, least_squares, photograph

#: The unknowns in each group of a group lasso.
GROUP = 4


@dataclass(frozen=True)
class Composite:
    """½‖matrix·x − target‖² plus the penalty named. For a set, `weight` is its radius."""

    name: str
    matrix: Any
    target: Array
    penalty: str
    weight: float
    x0: Array
    gap: float = 1e-8

    @cached_property
    def fun(self) -> Function:
        return least_squares(self.matrix, self.target)

    @cached_property
    def lipschitz(self) -> float:
        return float(svds(self.matrix, k=1, tol=1e-4, rng=0, return_singular_vectors=False)[0] ** 2)


def lasso(name: str, matrix: Any, target: Array, share: float) -> Composite:
    """The weight is `share` of the least at which the answer is all zero."""
    weight = share * float(np.abs(matrix.T @ target).max())
    return Composite(f"Lasso, {name}", matrix, target, "l1", weight, np.zeros(matrix.shape[1]))


def group_lasso(name: str, matrix: Any, target: Array, share: float) -> Composite:
    weight = share * float(np.linalg.norm((matrix.T @ target).reshape(GROUP, -1), axis=0).max())
    x0 = np.zeros(matrix.shape[1])
    return Composite(f"Group lasso, {name}", matrix, target, "group l1", weight, x0)


def within(name: str, matrix: Any, target: Array, region: str) -> Composite:
    """Least squares on a "simplex" or in an "l1 ball", somewhat too small for the truth."""
    size = matrix.shape[1]
    x0 = np.full(size, 0.015 if region == "simplex" else 0.0)
    return Composite(f"{region.capitalize()}, {name}", matrix, target, region, 0.015 * size, x0)


def nonnegative(name: str, matrix: Any, target: Array) -> Composite:
    return Composite(f"NNLS, {name}", matrix, target, "nonnegative", 0, np.zeros(matrix.shape[1]))


def deblurring(
    side: int, penalty: str, weight: float = 0.003, name: str = "china.jpg"
) -> Composite:
    def blur(x: Array) -> Array:
        return gaussian_filter(x.reshape(side, side), 1.5, mode="wrap").ravel()

    image = photograph(side + 150, name)[150:, 150:]
    seen = blur(image) + 0.02 * np.random.default_rng(0).standard_normal(image.size)
    matrix = LinearOperator((image.size, image.size), blur, blur, dtype=float)
    label = f"{'TV' if penalty == 'tv' else 'Anisotropic TV'} deblurring, {side}²"
    return Composite(label, matrix, seen, penalty, weight, seen.reshape(side, side), gap=1e-4)


def gaussian_design(rows: int, columns: int, correlation: float = 0.0) -> tuple[str, Array, Array]:
    rng = np.random.default_rng(0)
    matrix = rng.standard_normal((rows, columns))
    for column in range(1, columns):
        matrix[:, column] += correlation * matrix[:, column - 1]
    name = f"{'correlated' if correlation else 'Gaussian'} {rows:,}×{columns:,}"
    return name, matrix, _observe(matrix, rng)


def sparse_design(rows: int, columns: int, density: float) -> tuple[str, Any, Array]:
    rng = np.random.default_rng(0)
    matrix = sparse.random_array(
        (rows, columns), density=density, format="csc", rng=rng, data_sampler=rng.standard_normal
    )
    return f"sparse {rows:,}×{columns:,}", matrix, _observe(matrix, rng)


def diabetes() -> tuple[str, Array, Array]:
    features, target = datasets.load_diabetes(return_X_y=True)
    return "diabetes", features, target - target.mean()


def digits() -> tuple[str, Array, Array]:
    features, labels = datasets.load_digits(return_X_y=True)
    return "digits", features / 16, labels.astype(float)


def _observe(matrix: Any, rng: np.random.Generator) -> Array:
    """Noisy measurements of a vector with one entry in twenty positive."""
    rows, columns = matrix.shape
    clean: Array = matrix @ (rng.random(columns) * (rng.random(columns) < 0.05))
    return clean + 0.1 * clean.std() * rng.standard_normal(rows)
