"""`result.hess_inv`, which is measured when it is first used."""

from functools import cached_property
from math import inf, sqrt
from typing import Any

import numpy as np
from scipy.sparse.linalg import LinearOperator, cg

from inertial.solve.measure import FineHessian, measure_diagonal, measure_noise
from inertial.solve.problem import Point, Problem
from inertial.solve.vectors import Array

#: For more unknowns no matrix is made, and each product is a run of conjugate gradients.
MOST_FOR_MATRIX = 1000


class InverseHessian(LinearOperator):
    """The inverse of the Hessian of `fun` at the result, on flat NumPy vectors.

    Using it calls `fun` again. Rows and columns are 0 for unknowns that a bound holds.
    """

    def __init__(self, problem: Problem, point: Point) -> None:
        super().__init__(float, (len(point.x), len(point.x)))  # type: ignore[call-arg]
        self._problem: Problem | None = problem
        self._x = problem.vectors.copy(point.x)

    def todense(self) -> Array:
        """The matrix."""
        return self._matrix.copy()

    def diagonal(self) -> Array:
        """Its diagonal: the variances, if `fun` is a negative log-likelihood."""
        return self._matrix.diagonal().copy()

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        return np.array(self._matrix, dtype)

    def __getstate__(self) -> dict[str, Any]:
        """`fun` may not be picklable, so it stays behind. A matrix already measured goes along."""
        return {**vars(self), "_problem": None, "_x": None}

    def __deepcopy__(self, memo: Any) -> "InverseHessian":
        return self

    def _adjoint(self) -> "InverseHessian":
        return self

    def _matvec(self, vector: Array) -> Array:
        if self.shape[0] <= MOST_FOR_MATRIX or "_matrix" in vars(self):
            product: Array = self._matrix @ vector
            return product
        return self._measured(lambda problem, point: _solve(problem, point, np.ravel(vector)))

    @cached_property
    def _matrix(self) -> Array:
        return self._measured(lambda problem, point: FineHessian(problem, point).inverse())

    def _measured(self, measure: Any) -> Array:
        problem = self._problem
        if problem is None:
            raise ValueError(
                "hess_inv needs fun, which is not pickled with it: "
                "call result.hess_inv.todense() before pickling the result"
            )
        with np.errstate(all="ignore"), problem.unknowns.left_as_found():
            point = problem.evaluate(self._x)
            if not point.is_finite:
                raise ValueError("hess_inv is undefined: fun or its gradient is not finite at x")
            if problem.objective.differences:
                noise = measure_noise(problem, point, problem.rounding.eps**0.75)
                problem.rounding.note(max(noise, problem.rounding.error(point.fun)), point.fun)
            result: Array = measure(problem, problem.refine(point))
        return result


def _solve(problem: Problem, point: Point, target: Array) -> Array:
    """H⁻¹·target, by conjugate gradients on central differences of the gradient."""
    vectors, box, eps = problem.vectors, problem.penalty.box, problem.rounding.eps
    curvature = measure_diagonal(problem, point, 1.0, inf, is_careful=True)
    if curvature is None:
        raise ValueError("hess_inv is undefined: fun or its gradient is not finite around x")
    units = np.sqrt(vectors.to_numpy(curvature.metric))
    x, shape = vectors.to_numpy(point.x), (len(units), len(units))
    length = eps ** (1 / 3) * (max(np.linalg.norm(x / units), sqrt(abs(point.fun))) or 1.0)
    if box:
        units *= (x > box.lower) & (x < box.upper)

    def product(scaled: Array) -> Array:
        move, step = vectors.from_numpy(units * scaled), length / (np.linalg.norm(scaled) or 1.0)
        if box:
            step = min(step, box.reach(point.x, move), box.reach(point.x, -move))
        ahead, behind = (
            problem.evaluate(problem.penalty.clip(vectors.moved(point.x, side, move))).grad
            for side in (float(step), -float(step))
        )
        result: Array = units * vectors.to_numpy(ahead - behind) / (2 * step)
        return result

    hessian = LinearOperator(shape, product, dtype=float)
    solution, failure = cg(hessian, units * target, rtol=eps**0.5)
    if failure:
        raise ValueError("hess_inv did not converge: the Hessian at x is singular or indefinite")
    return np.asarray(units * solution)
