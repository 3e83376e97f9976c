"""The whole Hessian of a few unknowns, from the gradient's change along fitted moves.

A move's bend is move·H·move: twice what the curvature adds to the value. Each move is made long
enough for its bend to stand well above rounding. The first moves follow the axes. Where those show
a weak direction, whose curvature is the small difference of large numbers, it is measured again
along itself, so that ill conditioning costs no accuracy.
"""

from math import inf, sqrt

import numpy as np

from inertial.solve.bounds import limits
from inertial.solve.problem import Curvature, Point, Problem
from inertial.solve.vectors import Array

MAX_TRIES = 12
MAX_REPEATS = 2
#: A direction with less than this share of the axes' curvature is measured again.
WEAK = 1e-3
#: The most by which one try raises a move's length.
LEAP = 1e4


class Hessian:
    """The Hessian at `point`, over the unknowns that no bound or penalty holds in place."""

    def __init__(self, problem: Problem, point: Point) -> None:
        self._problem, to_numpy = problem, problem.vectors.to_numpy
        self._x, self._grad = to_numpy(point.x), to_numpy(point.grad)
        self._lower, self._upper = limits(problem.penalty.box, len(self._x))
        self._sizes = to_numpy(problem.sizes(point.x))
        self._residual = to_numpy(problem.penalty.residual(point.x, point.grad, 0.0, inf))
        eps, error = problem.rounding.eps, problem.rounding.error(point.fun)
        # The range for a bend: far above rounding, and short of where the curvature changes.
        self._least = max(eps ** (-1 / 3), 1e3) * error
        self._most = max(30 * self._least, eps**-0.75 * error)
        self._value, self._is_finite = point.fun, True
        #: x, with the unknowns that are pressed against a bound, a hair from it, put on it.
        self.landed = self._x.copy()
        #: The unknowns that hardly affect the value here.
        self.flat: list[int] = []
        #: Points on both sides along each direction that was seen to curve down.
        self.downward: list[Array] = []
        self._ignored: list[int] = []  # those that do not affect it at all
        self._diagonal, self._units = np.zeros((2, len(self._x)))
        self._conjugate(*self._measure_axes())
        self.has_weak_direction = bool((np.abs(self._bends) < WEAK).any())
        for _ in range(MAX_REPEATS):
            if not self._measure_again(np.abs(self._bends) < WEAK):
                break

    def curvature(self) -> Curvature:
        """What a method needs. Directions of negative curvature count as positive."""
        vectors, units, free = self._problem.vectors, self._units, self._units > 0
        moves = self._moves / np.sqrt(np.maximum(np.abs(self._bends), WEAK))[:, None]
        gain = np.sum((moves @ self._residual) ** 2) / 2 + (self._x - self.landed) @ self._residual
        changes = self._dual(moves)
        pairs = list(zip(vectors.from_numpy(moves), vectors.from_numpy(changes), strict=True))
        units = np.where(free, units, np.median(units[free]) if free.any() else 1)
        diagonal, metric = vectors.from_numpy(self._diagonal), vectors.from_numpy(units * units)
        return Curvature(diagonal, metric, float(gain) if self._is_finite else inf, pairs)

    def gain_from(self, errors: Array) -> float:
        """The gain that a gradient would seem to offer if it were only independent `errors`."""
        bends = np.maximum(np.abs(self._bends), WEAK)
        return float(np.sum((self._moves * errors) ** 2 / bends[:, None]) / 2)

    def _measure_axes(self) -> tuple[Array, Array]:
        x, residual = self._x, self._residual
        is_still = (x == self._lower) | (x == self._upper) | (self._problem.has_prox & (x == 0))
        is_held = is_still & (residual == 0) & (self._grad != 0) | (self._lower == self._upper)
        walls = np.where(residual > 0, self._lower, self._upper)
        firsts = self._problem.rounding.eps ** (1 / 3) * np.where(self._sizes > 0, self._sizes, 1)
        rows = {}
        for i in np.flatnonzero(~is_held).tolist():
            move = np.zeros_like(x)
            move[i] = -firsts[i] if x[i] < 0 else firsts[i]
            move, change = self._fit(move, is_axis=True)
            bend, length = abs(move[i] * change[i]), abs(move[i])
            if not length or abs(residual[i]) * length > 10 * abs(walls[i] - x[i]) * bend / length:
                self.landed[i] = walls[i] if length else x[i]
                continue
            self._diagonal[i] = bend / length / length
            self._units[i] = length / sqrt(max(bend, 1e-3 * self._least) or 1.0)
            if bend <= 1e-3 * self._least:
                self.flat.append(i)
            rows[i] = move, change
        is_seen = np.any([residual, *(change for _, change in rows.values())], axis=0)
        self._ignored = [i for i in rows if not is_seen[i]]
        self._units[self._ignored] = 0
        both: Array = np.reshape([rows[i] for i in rows if is_seen[i]], (-1, 2, len(x)))
        return both[:, 0], both[:, 1]

    def _conjugate(self, moves: Array, changes: Array) -> None:
        """Scale the moves to a bend of 1, and mix them so that moves·H·movesᵀ is diagonal."""
        bends = np.abs(np.vecdot(moves, changes))
        # A bend too slight to measure is taken to be as large as it could be.
        bends = np.maximum(bends, 1e-3 * self._least or 1e-30 * bends.max(initial=0) or 1.0)
        self._usual_bend = float(np.median(bends)) if bends.size else 0.0
        moves, changes = moves / np.sqrt(bends)[:, None], changes / np.sqrt(bends)[:, None]
        products = np.nan_to_num(moves @ changes.T, posinf=0, neginf=0)
        self._bends, mixtures = np.linalg.eigh((products + products.T) / 2)
        self._moves, self._changes = mixtures.T @ moves, mixtures.T @ changes
        if self._bends.size and self._bends[0] < -WEAK / 10:
            move = self._aimed()[0][0]
            move *= min(5, self._longest(move))
            self.downward += [self._x + move, self._x - move]

    def _dual(self, moves: Array) -> Array:
        """Rows whose products with the moves form the identity."""
        dual, free = np.zeros_like(moves), self._units > 0
        dual[:, free] = np.linalg.pinv(moves[:, free] / self._units[free]).T / self._units[free]
        return dual

    def _aimed(self) -> tuple[Array, Array]:
        """The moves and changes, scaled to the bend that is easiest to measure."""
        aim = max(10 * self._least, self._usual_bend)
        scales = np.sqrt(aim / np.maximum(np.abs(self._bends), 1e-8))
        scales = np.minimum(scales, [self._longest(move) for move in self._moves])
        return self._moves * scales[:, None], self._changes * scales[:, None]

    def _measure_again(self, is_weak: Array) -> bool:
        """Measure the weak directions along themselves. Whether another round could help."""
        if not is_weak.any():
            return False
        moves, changes = self._aimed()
        for row in np.flatnonzero(is_weak):
            moves[row], changes[row] = self._fit(moves[row], is_axis=False)
        has_bend = np.abs(np.vecdot(moves, changes))[is_weak] > 1e-3 * self._least
        self._conjugate(moves, changes)
        return bool(has_bend.all())

    def _longest(self, move: Array) -> float:
        """The multiple of `move` at which some unknown changes by half its size."""
        return float(0.5 / np.max(np.abs(move) / np.where(self._sizes > 0, self._sizes, 1)))

    def _fit(self, move: Array, is_axis: bool) -> tuple[Array, Array]:
        """A multiple of `move` whose bend is in range, and the gradient's change along it."""
        if move @ self._residual > 0:
            move = -move
        shortest = self._problem.unknowns.eps**0.6 / np.nanmax([0, *np.abs(move / self._x)])
        found, scale = None, 1.0
        short, long = 0.0, inf  # scales known to be too short, and too long
        for _ in range(MAX_TRIES):
            taken, change = self._try(self._inward(scale * move))
            bend, slope = abs(taken @ change), abs(taken @ self._residual)
            if not bend < inf:
                move = move if found else -move
                long, wanted = scale, scale / 30
            else:
                found = taken, change
                wanted = scale * (min(sqrt(10 * self._least / bend), LEAP) if bend else LEAP)
                if bend > self._most > 0 and scale > 3 * shortest:
                    long, wanted = scale, max(wanted, shortest)
                elif bend < self._least and slope < 1e3 * self._most:
                    # If the slope holds over the whole move, the unknown's size says nothing.
                    is_straight = is_axis and bend < 0.01 * slope
                    short, wanted = scale, min(wanted, inf if is_straight else self._longest(move))
                    if wanted < 1.5 * scale:
                        break
                else:
                    break
            scale = wanted if short < wanted < long else sqrt(short * long)
        self._is_finite &= found is not None
        return found or (move, np.zeros_like(move))

    def _inward(self, move: Array) -> Array:
        """`move` or its opposite, whichever the bounds cut less."""
        if self._problem.penalty.box is None:
            return move
        below, above = self._lower - self._x, self._upper - self._x
        kept = [np.nansum(np.clip(side, below, above) / side) for side in (move, -move)]
        return move if kept[0] >= kept[1] else -move

    def _try(self, move: Array) -> tuple[Array, Array]:
        """The move as bounds and rounding leave it, and the gradient's change: NaN if undefined."""
        problem, vectors = self._problem, self._problem.vectors
        near = problem.probe(problem.penalty.clip(vectors.from_numpy(self._x + move)))
        change = vectors.to_numpy(near.grad) - self._grad
        return vectors.to_numpy(near.x) - self._x, change if near.is_finite else change * np.nan
