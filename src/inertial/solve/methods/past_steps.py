"""The last steps and how each changed the gradient: L-BFGS's estimate of the inverse Hessian.

Its two-loop recursion is written as products with whole matrices, so a long memory takes no more
calls than a short one, and none of them waits for a GPU.
"""

from math import inf, sqrt

from inertial.solve.vectors import Vector, Vectors

#: When the metric adapts, a step counts this much less with each later one,
DECAY = 0.9
#: and the metric moves this share of the way, in its logarithm, to what the steps suggest.
RATE = 0.2


class PastSteps:
    """`scale`·`metric` gives the step lengths in directions that no remembered step covers."""

    def __init__(
        self, vectors: Vectors, length: int, capacity: int, metric: Vector | None, scale: float
    ) -> None:
        self._vectors, self._length, self._capacity = vectors, length, capacity
        self.metric, self.scale = metric, scale
        self._count = 0
        self._move_squares: Vector | float = 0.0
        self._change_squares: Vector | float = 0.0

    def remember(self, direction: Vector, step: float, change: Vector, bend: float) -> bool:
        """Moving by step·direction changed the gradient by `change`; `bend` is direction·change.

        Returns whether the step was kept, which needs a positive curvature. It replaces the oldest.
        """
        if not 0 < step * bend < inf:
            return False
        xp, row, size = self._vectors.xp, self._count % self._capacity, sqrt(step * bend)
        self._count += 1
        if self._count <= self._capacity:
            self._use_rows(self._count)
        moves, changes, inverse = self._moves, self._changes, self._inverse
        self._move = xp.multiply(direction, step / size, out=moves[row])
        self._change = xp.multiply(change, 1 / size, out=changes[row])
        # `inverse` inverts the matrix of sᵢ·yⱼ over the steps i no later than j.
        inverse[row] = 0
        inverse[:, row] = -(inverse @ (moves @ self._change))
        inverse[row, row] = 1
        return True

    def rescale(self, is_bold: bool) -> None:
        """Fit `scale` to the newest step: between Barzilai and Borwein's two, or their shorter."""
        dot, move, change, metric = self._vectors.dot, self._move, self._change, self.metric
        steepness = dot(change, change if metric is None else change * metric)
        if not 0 < steepness < inf:
            return
        scale = 1 / steepness
        if is_bold:
            scale = sqrt(scale * dot(move, move if metric is None else move / metric))
        if 0 < scale < inf:
            self.scale = scale

    def adapt_metric(self) -> None:
        """Lengthen the steps of unknowns that moved much for the change in their derivative."""
        xp, move, change = self._vectors.xp, self._move, self._change
        metric = self.scale * (xp.ones_like(move) if self.metric is None else self.metric)
        self._move_squares = DECAY * self._move_squares + move * move
        self._change_squares = DECAY * self._change_squares + change * change
        ratio = (self._move_squares / metric + 1e-35) / (self._change_squares * metric + 1e-35)
        metric *= ratio.clip(1e-10, 1e10) ** (RATE / 2)
        self.metric, self.scale = metric, 1.0

    def direction(self, grad: Vector) -> Vector:
        """−H·grad."""
        if not self._count:
            result: Vector = -self.scale * grad
            if self.metric is not None:
                result *= self.metric
            return result
        moves, changes, inverse = self._moves, self._changes, self._inverse
        weights: Vector = inverse @ (moves @ grad)
        result = weights @ changes
        result -= grad
        result *= self.scale
        if self.metric is not None:
            result *= self.metric
        result -= ((weights + changes @ result) @ inverse) @ moves
        return result

    def _use_rows(self, rows: int) -> None:
        """Moves s and gradient changes y fill a row each, scaled so that s·y = 1."""
        if rows == 1:
            empty, shape = self._vectors.empty, (self._capacity, self._length)
            self._store = empty(*shape), empty(*shape), empty(self._capacity, self._capacity)
        moves, changes, inverse = self._store
        self._moves, self._changes, self._inverse = (
            moves[:rows],
            changes[:rows],
            inverse[:rows, :rows],
        )
        self._inverse[:, -1] = 0
