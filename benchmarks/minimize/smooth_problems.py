"""Smooth test problems. Each function returns its value and gradient together."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy import sparse
from scipy.io import mmread
from scipy.special import expit, logsumexp
from sklearn import datasets

Array = NDArray[Any]
Function = Callable[[Array], tuple[float, Array]]


@dataclass(frozen=True)
class Case:
    name: str
    fun: Function
    x0: Array
    bounds: tuple[float, float] | None = None


def quadratic(matrix: Any, target: Array) -> Function:
    def fun(x: Array) -> tuple[float, Array]:
        grad = matrix @ x
        grad -= target
        return 0.5 * (np.einsum("i,i", x, grad) - np.einsum("i,i", x, target)), grad

    return fun


def least_squares(matrix: Any, target: Array) -> Function:
    transposed = matrix.T

    def fun(x: Array) -> tuple[float, Array]:
        residual = matrix @ x - target
        return 0.5 * (residual @ residual), transposed @ residual

    return fun


def logistic(name: str, features: Any, labels: Array, ridge: float) -> Case:
    features = features.toarray() if sparse.issparse(features) else features
    signed = features * np.where(labels == labels.max(), 1.0, -1.0)[:, None]

    def fun(x: Array) -> tuple[float, Array]:
        margins = signed @ x
        value = np.logaddexp(0, -margins).mean() + 0.5 * ridge * (x @ x)
        return value, ridge * x - expit(-margins) @ signed / len(signed)

    return Case(f"Logistic, {name}", fun, np.zeros(signed.shape[1]))


def photograph(side: int, name: str = "china.jpg") -> Array:
    image: Array = datasets.load_sample_image(name).mean(axis=2)[:side, 100 : 100 + side] / 255
    return image


def smoothed_tv(side: int, name: str = "china.jpg") -> Case:
    weight, smoothing = 0.1, 0.01
    noisy = photograph(side, name) + 0.1 * np.random.default_rng(0).standard_normal((side, side))

    def fun(flat: Array) -> tuple[float, Array]:
        x = flat.reshape(side, side)
        down, right = np.zeros_like(x), np.zeros_like(x)
        np.subtract(x[1:], x[:-1], out=down[:-1])
        np.subtract(x[:, 1:], x[:, :-1], out=right[:, :-1])
        sizes = np.sqrt(down * down + right * right + smoothing**2)
        grad = x - noisy
        value = 0.5 * np.einsum("ij,ij", grad, grad) + weight * sizes.sum()
        np.divide(weight, sizes, out=sizes)
        down *= sizes
        right *= sizes
        grad -= down
        grad -= right
        grad[1:] += down[:-1]
        grad[:, 1:] += right[:, :-1]
        return value, grad.ravel()

    return Case(f"Smoothed TV denoising, {side}²", fun, noisy.ravel())


def laplacian(*sides: int) -> Any:
    lines = [sparse.diags_array([-1.0, 2.0, -1.0], offsets=[-1, 0, 1], shape=(n, n)) for n in sides]
    matrix = lines[0]
    for line in lines[1:]:
        matrix = sparse.kronsum(matrix, line)
    return matrix.todia()


def poisson(*sides: int, screening: float = 0.0) -> Case:
    matrix = laplacian(*sides)
    matrix.setdiag(matrix.diagonal() + screening)
    load = np.random.default_rng(0).standard_normal(matrix.shape[0])
    name = f"{'Screened ' if screening else ''}Poisson, {'×'.join(map(str, sides))}"
    return Case(name, quadratic(matrix, load), np.zeros(len(load)))


def matrix_quadratic(path: Path) -> Case:
    matrix = sparse.csr_array(mmread(path))
    target = matrix @ np.random.default_rng(0).standard_normal(matrix.shape[0])
    return Case(f"Quadratic, {path.stem}", quadratic(matrix, target), np.zeros(len(target)))


def quartic_field(side: int) -> Case:
    """A membrane on stiffening springs: convex, cheap, and not quadratic."""
    matrix, load = laplacian(side, side), np.random.default_rng(1).standard_normal(side * side)
    membrane = quadratic(matrix, load)

    def fun(x: Array) -> tuple[float, Array]:
        value, grad = membrane(x)
        force = x * x
        force *= x
        force *= 0.01
        grad += force
        return value + 0.25 * np.einsum("i,i", force, x), grad

    return Case(f"Quartic membrane, {side}²", fun, np.zeros(side * side))


def softmax_digits() -> Case:
    features, labels = datasets.load_digits(return_X_y=True)
    features, one_hot, ridge = features / 16, np.eye(10)[labels], 1e-4

    def fun(x: Array) -> tuple[float, Array]:
        logits = features @ x.reshape(-1, 10)
        logits -= logsumexp(logits, axis=1, keepdims=True)
        value = -(logits * one_hot).sum() / len(labels) + 0.5 * ridge * (x @ x)
        return value, (features.T @ (np.exp(logits) - one_hot)).ravel() / len(labels) + ridge * x

    return Case("Softmax, digits", fun, np.zeros(640))


def rosenbrock(size: int) -> Case:
    def fun(x: Array) -> tuple[float, Array]:
        valley, offset = x[1:] - x[:-1] ** 2, x[:-1] - 1
        grad = np.zeros(size)
        grad[1:] = 200 * valley
        grad[:-1] += 2 * offset - 400 * valley * x[:-1]
        return 100 * (valley @ valley) + offset @ offset, grad

    return Case(f"Rosenbrock, {size}", fun, np.zeros(size))


def small_tuning_cases(data: Path | None) -> Iterator[Callable[[], Case]]:
    """Problems on which "auto" was tuned, each built when it is needed."""
    if data is None:
        print("\nLeft out without --data: heart_scale, mushrooms and 494_bus.")
    else:
        read = datasets.load_svmlight_file
        yield lambda: logistic("heart_scale", *read(data / "heart_scale"), 1e-4)
        yield lambda: logistic("mushrooms", *read(data / "mushrooms"), 1e-5)
        yield lambda: matrix_quadratic(data / "494_bus.mtx")
    yield lambda: logistic("unscaled cancer", *datasets.load_breast_cancer(return_X_y=True), 1e-4)
    yield lambda: rosenbrock(100)
    yield softmax_digits


def large_tuning_cases() -> Iterator[Callable[[], Case]]:
    yield lambda: smoothed_tv(400)
    yield lambda: poisson(300, 300)
    yield lambda: quartic_field(400)
    yield lambda: poisson(100, 100, 100, screening=0.1)
