"""The user's model, loss and batches, checked, and seen as a function of one flat vector."""

import math
from collections.abc import Callable, Iterable, Iterator, MutableMapping, Sequence
from contextlib import contextmanager
from copy import copy
from itertools import tee
from numbers import Integral
from typing import Any, TypeAlias

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader

from inertial.engine import private
from inertial.tuning.run.optimizers import Optimizers
from inertial.tuning.run.snapshot import HALF, Snapshot
from inertial.tuning.run.vectors import norm, zeros

LossFn: TypeAlias = Callable[[Any, Any], Tensor]


class Objective:
    """The loss as a function of the trained weights. It is valid only inside `borrow`."""

    def __init__(
        self, model: nn.Module, loss_fn: LossFn, optimizers: Optimizers, snapshot: Snapshot
    ) -> None:
        self.snapshot = snapshot
        self.params = [snapshot.wide.get(param, param) for param in optimizers.params]
        self.passes = 0  # a forward pass counts as one, with or without its backward pass
        self.model, self._loss_fn, self._maximize = model, loss_fn, optimizers.maximize
        self._sizes = [param.numel() for param in self.params]
        double = any(param.dtype == torch.float64 for param in self.params)
        self._dtype = torch.float64 if double else torch.float32

    def loss(self, batch: Any) -> Tensor:
        """The quantity to minimize, which need not be finite."""
        self.passes += 1
        torch.clear_autocast_cache()  # it would hold casts of earlier weights
        loss = self._loss_fn(self.model, self.private_copy(batch))
        if not isinstance(loss, Tensor):
            hint = "; return its .loss" if hasattr(loss, "loss") else ""
            raise TypeError(f"loss_fn must return a scalar tensor, not {type(loss).__name__}{hint}")
        if loss.numel() != 1:
            raise ValueError(
                f"loss_fn must return a scalar, not a tensor of shape {tuple(loss.shape)}; "
                "take its mean"
            )
        if not loss.requires_grad:
            raise ValueError("the loss has no gradient: it is detached from the model's weights")
        self.snapshot.shield_leaves(loss)
        return -loss if self._maximize else loss

    def checked_loss(self, batch: Any, index: int) -> Tensor:
        """The loss at the user's own weights, where it is an error if it is not finite."""
        loss = self.loss(batch)
        if not loss.isfinite():
            raise ValueError(f"the loss on batch {index} is not finite: it is {loss.item()}")
        return loss

    def checked_grads(self, loss: Tensor, index: int) -> list[Tensor | None]:
        """Each parameter's gradient of a `checked_loss`."""
        loss.backward()
        if any(param.grad is not None for param in self.snapshot.wide):
            raise ValueError("loss_fn must reach half-precision weights through its model argument")
        grads = self.take_grads()
        if all(grad is None for grad in grads):
            raise ValueError("the loss does not depend on any of the optimizer's parameters")
        if not math.isfinite(sum(float(g.sum(dtype=self._dtype)) for g in grads if g is not None)):
            raise ValueError(f"the gradient on batch {index} is not finite, though the loss is")
        return grads

    def take_grads(self) -> list[Tensor | None]:
        grads = [param.grad for param in self.params]
        for param in self.params:
            param.grad = None
        return grads

    def move(self, direction: Tensor, distance: float) -> None:
        """Put the weights at the user's own, plus distance · direction."""
        self.snapshot.rewind_weights()
        for param, part in zip(self.params, self.split(direction), strict=True):
            param.data.add_(part.to(param.device), alpha=distance)

    def flat(self, parts: Sequence[Tensor | None]) -> Tensor:
        return self.add(self.zeros(), parts)

    def weights(self) -> Tensor:
        return self.flat([param.data for param in self.params])

    def zeros(self) -> Tensor:
        return zeros(sum(self._sizes), self._dtype, self.params[0].device)

    def random_direction(self) -> Tensor:
        """A unit vector, the same at every call."""
        uniform = np.random.default_rng(0).random(sum(self._sizes), np.float32)
        vector = torch.from_numpy(uniform).to(self._dtype).sub_(0.5)
        return vector.div_(norm(vector)).to(self.params[0].device)

    def split(self, vector: Tensor) -> list[Tensor]:
        parts = zip(vector.split(self._sizes), self.params, strict=True)
        return [part.view(param.shape) for part, param in parts]

    def add(self, vector: Tensor, parts: Sequence[Tensor | None], factor: float = 1.0) -> Tensor:
        for target, part in zip(self.split(vector), parts, strict=True):
            if part is not None:
                target.add_(part.to(vector.device), alpha=factor)
        return vector

    def private_copy(self, batch: Any) -> Any:
        """A copy of the batch, because a loss may change it, as `batch.pop("labels")` does."""
        return private.need("tree_map", "tune or diagnose")(self._copy_item, batch)

    def _copy_item(self, item: Any) -> Any:
        if isinstance(item, Tensor):
            widen = self.snapshot.wide and item.dtype in HALF
            return item.float() if widen else item.clone()
        if isinstance(item, MutableMapping):
            item = copy(item)
            item.update(self.private_copy(dict(item)))
        return item


@contextmanager
def borrow(
    model: nn.Module, loss_fn: LossFn, batches: object, optimizers: Optimizers, widen: bool = False
) -> Iterator[Objective]:
    """Check the arguments and lend their objective. On leaving, everything is as it was found."""
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be a torch.nn.Module, not {type(model).__name__}")
    if not callable(loss_fn) or isinstance(loss_fn, private.find("Loss") or ()):
        raise TypeError(
            f"loss_fn must be a function of (model, batch), not {type(loss_fn).__name__}; "
            "for example, lambda model, batch: criterion(model(batch[0]), batch[1])"
        )
    iterable = isinstance(batches, Iterable) or hasattr(batches, "__getitem__")
    if isinstance(batches, MutableMapping) or not iterable:
        raise TypeError(
            f"batches must be an iterable of batches, not {type(batches).__name__}; "
            "for a single batch, pass [batch]"
        )
    _refuse_distributed(model)
    if any(nn.parameter.is_lazy(param) for param in model.parameters()):
        raise ValueError("the model has lazy parameters: run one forward pass to create them")
    with (
        torch.inference_mode(False),
        torch.enable_grad(),
        Snapshot(model, optimizers.params, batches, widen) as snapshot,
    ):
        yield Objective(model, loss_fn, optimizers, snapshot)


class Batches:
    """Any iterable, made fit to be read many times from its start."""

    def __init__(self, source: Iterable[Any]) -> None:
        if isinstance(source, DataLoader) and source.persistent_workers:
            # Reading it would restart the epoch that it is in, and move its workers' random state.
            source = copy(source)
            vars(source).update(persistent_workers=False, _iterator=None)
        self._source = source
        self._was_read = False

    def once(self) -> Iterator[Any]:
        if isinstance(self._source, Iterator):
            self._source, replay = tee(self._source)
        else:
            replay = iter(self._source)
        is_empty = True
        for batch in replay:  # `yield from` would close a generator of the user's
            is_empty, self._was_read = False, True
            yield batch
        if is_empty and self._was_read:
            raise ValueError(
                "batches gave nothing when it was read again: if it can be read only once, "
                "pass iter(batches), which is replayed from memory"
            )
        if is_empty:
            raise ValueError("batches is empty: it gave no batch")

    def forever(self) -> Iterator[Any]:
        while True:
            yield from self.once()


def require_counts(**counts: object) -> None:
    for name, count in counts.items():
        if not isinstance(count, Integral) or count < 1:
            raise ValueError(f"{name} must be a whole number of at least 1, not {count!r}")


def _refuse_distributed(model: nn.Module) -> None:
    # By name, because importing the classes takes a second.
    parts = (*model.modules(), *model.parameters())
    kinds = {kind.__name__ for part in set(map(type, parts)) for kind in part.__mro__}
    if sharded := kinds & {"DTensor", "FSDPModule", "FullyShardedDataParallel", "ShardedTensor"}:
        raise ValueError(
            f"the model is sharded ({min(sharded)}), and this needs all its weights in one "
            "process: call it before sharding, or on an unsharded copy"
        )
    if "DistributedDataParallel" in kinds:
        raise ValueError(
            "under DistributedDataParallel each rank would reach a result of its own: pass "
            "model.module on one rank, with accumulate= times the number of ranks, "
            "and send the result to the others"
        )
