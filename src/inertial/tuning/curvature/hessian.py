"""Products of a vector with the Hessian of the mean loss over a few batches."""

import math
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from functools import cached_property, reduce
from itertools import pairwise
from typing import Any, TypeAlias

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from inertial.tuning.curvature.operators import NoHalfPrecision, SameSides, intercepting
from inertial.tuning.run import Objective, RandomState, norm, relative_gap

_Graph: TypeAlias = tuple[Tensor | None, ...]  # a gradient that can be differentiated again

AGREEMENT = 0.01
_STEP_FACTORS = (1, 1 / 8, 8, 1 / 64, 64)  # tried in turn on the usual length of a difference
_GRAPH_BYTES = 2**26  # graphs are kept between products while their passes made no more than this


@contextmanager
def twice_differentiable() -> Iterator[None]:
    """Avoid the kernels that have no second derivative."""
    with (
        torch.compiler.set_stance("force_eager"),
        sdpa_kernel(SDPBackend.MATH),
        torch.backends.cudnn.flags(enabled=False),
    ):
        yield


class Hessian:
    """Call it with a vector for their product. Each batch keeps the same dropout masks throughout.

    Read `gradients` to its end, then call `verify`, and then the products are ready.
    """

    def __init__(self, objective: Objective, batches: list[Any]) -> None:
        self.losses: list[float] = []
        self.by_differences = False
        self.error = 0.0  # of one product, relative, as `verify` found it
        self._objective, self._batches = objective, batches
        self._random: list[RandomState] = []
        self._order = list(range(len(batches)))
        self._graphs: dict[int, _Graph] = {}  # each batch's gradient, if kept
        self._room = 1  # how many may be kept
        self._casts = NoHalfPrecision()
        self._precision = intercepting(self._casts)
        weights = objective.weights()
        rounding = max(torch.finfo(param.dtype).eps for param in objective.params)
        typical_weight = max(norm(weights) / math.sqrt(len(weights)), 0.01)
        self._step: float = rounding ** (1 / 3) * typical_weight

    def gradients(self) -> Iterator[Tensor]:
        """Each batch's gradient. Its loss is added to `losses`."""
        for index, batch in enumerate(self._batches):
            self._random.append(self._objective.snapshot.random_now())
            with self._replaying(index):
                loss = self._objective.checked_loss(batch, index)
                gradient = self._objective.flat(self._objective.checked_grads(loss, index))
            self.losses.append(loss.item())
            if not index:
                self._room = max(1, _GRAPH_BYTES // (1 + self._casts.bytes_made))
                if not self._casts.needed:
                    self._precision = nullcontext()  # it costs time on every operator
            yield gradient

    def verify(self) -> None:
        """Turn to differences of gradients if double backward fails, or disagrees with them."""
        direction, zeros = self._objective.random_direction(), self._objective.zeros
        steps = [self._step * factor for factor in _STEP_FACTORS]
        # Before double backward, which leaves its graph in place for the next product.
        differences = {self._step: self._by_differences(0, direction, zeros())}
        exact, disagreement = self._try_double_backward(direction), math.inf
        for step in steps:
            if step not in differences:
                self._step = step
                differences[step] = self._by_differences(0, direction, zeros())
            if exact is not None:
                disagreement = min(disagreement, relative_gap(exact, differences[step]))
                if disagreement <= AGREEMENT:
                    self.error = disagreement
                    return
        # Rounding spoils short steps and curvature long ones: the best agrees with the next.
        own_error, self._step = min(
            (relative_gap(differences[short], differences[long]), math.sqrt(short * long))
            for short, long in pairwise(sorted(steps))
        )
        self.by_differences = exact is None or 3 * own_error < disagreement
        self.error = own_error if self.by_differences else disagreement

    def __call__(self, vector: Tensor) -> Tensor:
        total = self._objective.zeros()
        if self._room >= len(self._batches) > 1 and not self.by_differences:
            self._add_derivative(self._summed_gradient, vector, total)
        else:
            for index in self._there_and_back():
                self._add_product(index, vector, total)
        return total.div_(len(self._batches)) if len(self._batches) > 1 else total

    def by_batch(self, vector: Tensor) -> Iterator[Tensor]:
        for index in self._there_and_back():
            yield self._add_product(index, vector, self._objective.zeros())

    def _there_and_back(self) -> list[int]:
        """The batches in the reverse of the last order, so that those with a graph come first."""
        order, self._order = self._order, self._order[::-1]
        return order

    def _add_product(self, index: int, vector: Tensor, total: Tensor) -> Tensor:
        method = self._by_differences if self.by_differences else self._by_double_backward
        return method(index, vector, total)

    def _try_double_backward(self, vector: Tensor) -> Tensor | None:
        loss = self._loss(0)  # an error here is the user's, and must reach them
        try:
            self._differentiate(0, loss)
            image = self._by_double_backward(0, vector, self._objective.zeros())
        except RuntimeError:
            return None
        return image if math.isfinite(norm(image)) else None

    def _loss(self, index: int) -> Tensor:
        with self._replaying(index):
            return self._objective.loss(self._batches[index])

    def _differentiate(self, index: int, loss: Tensor) -> None:
        params = self._objective.params
        with self._precision:
            grads = torch.autograd.grad(loss, params, create_graph=True, allow_unused=True)
        self._graphs[index] = grads

    def _gradient(self, index: int) -> _Graph:
        if index not in self._graphs:
            if len(self._graphs) == self._room:
                self._graphs.popitem()  # before the next is built
            self._differentiate(index, self._loss(index))
        return self._graphs[index]

    @cached_property
    def _summed_gradient(self) -> _Graph:
        """Of all batches, so that a product with a small model is one call of autograd."""
        columns = zip(*map(self._gradient, range(len(self._batches))), strict=True)
        found = ([grad for grad in column if grad is not None] for column in columns)
        return tuple(reduce(torch.add, grads) if grads else None for grads in found)

    def _by_double_backward(self, index: int, vector: Tensor, total: Tensor) -> Tensor:
        return self._add_derivative(self._gradient(index), vector, total)

    def _add_derivative(self, gradient: _Graph, vector: Tensor, total: Tensor) -> Tensor:
        params = self._objective.params
        pairs = [
            (grad, part.to(grad))
            for grad, part in zip(gradient, self._objective.split(vector), strict=True)
            if grad is not None and grad.requires_grad
        ]
        if not pairs:
            return total
        outputs, parts = zip(*pairs, strict=True)
        with self._precision:
            images = torch.autograd.grad(
                outputs, params, parts, retain_graph=True, allow_unused=True
            )
        return self._objective.add(total, images)

    def _by_differences(self, index: int, vector: Tensor, total: Tensor) -> Tensor:
        self._graphs.clear()
        objective, sides = self._objective, SameSides()
        if not (largest := max(map(abs, map(float, vector.aminmax())))):
            return total
        distance = self._step / largest
        for sign in (0, 1, -1):  # the first pass only notes the side of each kink
            if sign:
                objective.move(vector, sign * distance)
            with self._replaying(index):
                sides.run_pass(lambda: objective.loss(self._batches[index]))
            grads = objective.take_grads()
            if sign == 1:
                ahead = grads
        objective.snapshot.rewind_weights()
        changes = [
            None if first is None or second is None else first.sub_(second)
            for first, second in zip(ahead, grads, strict=True)
        ]
        return objective.add(total, changes, 0.5 / distance)

    @contextmanager
    def _replaying(self, index: int) -> Iterator[None]:
        self._random[index].restore()
        self._objective.snapshot.rewind_modules()
        with self._precision:
            yield
