"""The ends of a symmetric operator's spectrum, from as few products as they need.

SciPy's `eigsh` works on the host, keeps twenty vectors and tests for convergence only when it has
filled them. A product here is a pass over several batches, so the recurrence runs on the model's
device and SciPy solves its tridiagonal matrix after every product.
"""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import islice

import numpy as np
import torch
from numpy.typing import NDArray
from scipy.linalg import eigh_tridiagonal
from torch import Tensor

from inertial.tuning.run import chunks, dot, norm, zeros

TOLERANCE = 1e-3  # of the residual; the eigenvalue's error is usually near its square
_MAX_PRODUCTS = 80


@dataclass(frozen=True)
class Estimate:
    """Ritz values in rising order. Each has an eigenvalue within its residual."""

    values: NDArray[np.floating]
    residuals: NDArray[np.floating]
    top_coordinates: NDArray[np.floating]
    newest_vector: Tensor

    def settled(self, end: int) -> bool:
        # An eigenvalue of 0 can only be found to a share of the spectrum's width.
        size = max(abs(self.values[end]), TOLERANCE * abs(self.values).max())
        return bool(self.residuals[end] <= TOLERANCE * size)


def estimates(product: Callable[[Tensor], Tensor], start: Tensor) -> Iterator[Estimate]:
    """One estimate for each product. `start` is a unit vector."""
    diagonal: list[float] = []
    below: list[float] = []
    previous = vector = start
    while True:
        image = product(vector)
        if below:
            image.sub_(previous, alpha=below[-1])
        diagonal.append(dot(vector, image))
        remainder = norm(image.sub_(vector, alpha=diagonal[-1]))
        if not math.isfinite(remainder):
            raise ValueError("the curvature is not finite at these weights")
        values, vectors = eigh_tridiagonal(np.array(diagonal), np.array(below))
        yield Estimate(values, remainder * np.abs(vectors[-1]), vectors[:, -1], vector)
        if not remainder:
            return
        below.append(remainder)
        previous, vector = vector, image.div_(remainder)


def largest(product: Callable[[Tensor], Tensor], start: Tensor) -> Iterator[Estimate]:
    """The estimates up to the first whose largest value has settled."""
    for estimate in islice(estimates(product, start), _MAX_PRODUCTS):
        yield estimate
        if estimate.settled(-1):
            return


def top_eigenvalue(product: Callable[[Tensor], Tensor], start: Tensor) -> float:
    return max(float(estimate.values[-1]) for estimate in largest(product, start))


def top_eigenpair(product: Callable[[Tensor], Tensor], start: Tensor) -> tuple[float, Tensor]:
    basis = []
    for estimate in largest(product, start):
        # The eigenvalue does not depend on this copy, and two digits will do for a direction.
        basis.append(zeros(len(start), torch.bfloat16, "cpu").copy_(estimate.newest_vector))
    vector = zeros(len(start), start.dtype, start.device)
    for coordinate in estimate.top_coordinates[::-1]:
        for target, source in chunks(vector, basis.pop().to(start.device)):
            target.add_(source, alpha=coordinate)
    return float(estimate.values[-1]), vector.div_(norm(vector))
