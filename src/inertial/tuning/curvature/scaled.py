"""Curvature and noise as the optimizer meets them."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from inertial.tuning.curvature.hessian import Hessian
from inertial.tuning.curvature.limit import max_lr
from inertial.tuning.run import Objective, Optimizers, dot


class Spread:
    """The vectors' `mean`, and their squared deviations from it: the `total`, and by element.

    It is Welford's recurrence, which gives exactly 0 for equal vectors.
    """

    def __init__(self, vectors: Iterable[Tensor], elementwise: bool = False) -> None:
        self.total = 0.0
        for count, vector in enumerate(vectors, 1):
            if count == 1:
                self.mean = vector
                self.squares = torch.zeros_like(vector) if elementwise else None
                continue
            deviation, weight = vector.sub_(self.mean), (count - 1) / count
            self.mean.add_(deviation, alpha=1 / count)
            self.total += weight * dot(deviation, deviation)
            if self.squares is not None:
                self.squares.addcmul_(deviation, deviation, value=weight)


class ScaledHessian:
    """√S·H·√S plus weight decay, where S is each weight's step beside the lead group's rate.

    `lead` is what the lead group's rule declares. It is None if any rule declares nothing, and then
    this is the Hessian itself. `mean_square` of the gradient serves before the first step.
    """

    def __init__(
        self,
        hessian: Hessian,
        objective: Objective,
        optimizers: Optimizers,
        mean_square: Tensor | None,
    ) -> None:
        self._hessian, self._split = hessian, objective.split
        params = optimizers.params
        squares = [None] * len(params) if mean_square is None else objective.split(mean_square)
        declared = dict(zip(params, map(optimizers.dynamics, params, squares), strict=True))
        self.lead = declared[optimizers.lead_param] if all(declared.values()) else None
        self._roots: list[Any] = [1.0] * len(params)
        self.shifts: list[Any] = [0.0] * len(params)  # what weight decay adds to the diagonal
        for index, (param, own) in enumerate(declared.items()):
            if self.lead and own:
                ratio = optimizers.ratios[optimizers.group_index[param]] * max_lr(self.lead)
                scale = own.scale * (ratio / max_lr(own))
                self._roots[index] = scale**0.5
                if own.decay:  # if decoupled, it is gradient descent, whose limit is 2
                    self.shifts[index] = own.decay * (ratio / 2 if own.decoupled else scale)
        self.is_preconditioned = any(isinstance(root, Tensor) for root in self._roots)
        self.is_plain = set(self._roots) == {1} and len(set(self.shifts)) == 1

    def __call__(self, vector: Tensor) -> Tensor:
        stretched = vector if self.is_plain else self._scale(vector.clone())
        image = self._scale(self._hessian(stretched))
        for target, part, shift in zip(
            self._split(image), self._split(vector), self.shifts, strict=True
        ):
            if isinstance(shift, Tensor) or shift:
                target.add_(part * shift)
        return image

    def squared_deviations(self, direction: Tensor) -> float:
        """The summed squared distances of each batch's product with `direction` from their mean.

        The whole product counts, not only its part along `direction`: noise that pushes into other
        directions comes back, and in a large model it is most of the noise.
        """
        products = self._hessian.by_batch(self._scale(direction.clone()))
        return Spread(map(self._scale, products)).total

    def _scale(self, vector: Tensor) -> Tensor:
        if not self.is_plain:
            for part, root in zip(self._split(vector), self._roots, strict=True):
                part.mul_(root)
        return vector
