"""The Hessian to several digits: for its inverse, and where finite differences are too noisy."""

from itertools import combinations
from math import inf

import numpy as np

from inertial.solve.measure.hessian import WEAK, Hessian
from inertial.solve.vectors import Array

MAX_ROUNDS = 5


class FineHessian(Hessian):
    """Measures along its conjugate moves again, from both sides, until they stay conjugate.

    Each measurement is made at two lengths. Richardson's extrapolation then cancels the error that
    a curved valley causes.
    """

    def inverse(self) -> Array:
        """H⁻¹, with zeros for the unknowns that are held and inf for those that `fun` ignores."""
        self._refine()
        if not self._is_finite:
            raise ValueError("hess_inv is undefined: fun is not finite on all sides of x")
        bends = np.where(np.abs(self._bends) > 1e-12, self._bends, 1e-12)
        inverse: Array = self._moves.T @ (self._moves / bends[:, None])
        inverse[self._ignored, self._ignored] = inf
        return inverse

    def do_without_differences(self) -> None:
        """Take the slopes too from values along the moves, and try the Newton step they give.

        Where the value all but vanishes, differences along the axes drown a weak direction's slope
        in noise, so neither they nor a method that steps by them can be trusted.
        """
        if not self._has_room(self._aimed()[0]):
            return
        self._refine()
        moves, changes = self._aimed()
        slopes = np.array([self._rise(move) - self._rise(-move) for move in moves]) / 2
        if self._is_finite and np.isfinite(slopes).all():
            self._residual = slopes @ self._dual(moves)
            bends = np.vecdot(moves, changes)
            self._try(-np.where(np.abs(slopes) < bends, slopes / bends, 0) @ moves)

    def _refine(self) -> None:
        for _ in range(MAX_ROUNDS):
            moves, changes = self._aimed()
            if self._problem.objective.differences and self._has_room(moves):
                is_weak = (
                    np.abs(np.vecdot(moves, changes)) < WEAK * (moves * moves) @ self._diagonal
                )
                moves[is_weak] /= 10  # they are long, and values are precise enough for less
                products = (16 * self._by_values(moves / 2) - self._by_values(moves)) / 3
                changes = products @ self._dual(moves)
            else:
                for row, move in enumerate(moves):
                    moves[row], changes[row] = (8 * self._across(move / 2) - self._across(move)) / 6
            if not np.isfinite(changes).all():
                self._is_finite = False
                return
            self._conjugate(moves, changes)
            if (np.abs(np.abs(self._bends) - 1) < 0.3).all():
                break

    def _has_room(self, moves: Array) -> bool:
        room = np.minimum(self._x - self._lower, self._upper - self._x)
        return bool((2 * np.abs(moves) <= room).all())

    def _rise(self, move: Array) -> float:
        """The change of value over `move`."""
        near = self._problem.penalty.clip(self._problem.vectors.from_numpy(self._x + move))
        return self._problem.objective.value(near) - self._value

    def _across(self, move: Array) -> Array:
        """The move from −move to move, and the gradient's change."""
        across: Array = np.subtract(self._try(move), self._try(-move))
        return across

    def _by_values(self, moves: Array) -> Array:
        """moves·H·movesᵀ. Differences along the axes would drown a weak direction in noise."""

        def both_sides(move: Array) -> float:
            return self._rise(move) + self._rise(-move)

        products = np.diag([both_sides(move) for move in moves])
        for i, j in combinations(range(len(moves)), 2):
            together = both_sides(moves[i] + moves[j]) - products[i, i] - products[j, j]
            products[i, j] = products[j, i] = together / 2
        return products
