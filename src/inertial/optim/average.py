"""The moving average of the weights, as users see it. The kernels keep it up to date."""

import math
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from inertial.engine import AVERAGE, AVERAGE_PRIMED, MismatchError


class Average:
    """Swaps and exports the average, and keeps that of a model's buffers."""

    def __init__(self) -> None:
        self.model: nn.Module | None = None  # whose buffers are averaged too
        # By name, each with the same keys as a parameter's state.
        self.buffers: dict[str, dict[str, Tensor]] = {}
        self._owners: list[tuple[str, nn.Module, str]] = []
        self._swapped = False

    def refuse_while_swapped(self, action: str) -> None:
        if self._swapped:
            raise RuntimeError(f"{action} is not possible inside `with optimizer.ema_weights():`")

    def check_ready_for(self, action: str, only_sets_up: Callable[[], bool] = bool) -> None:
        """Raise unless the weights may be stepped now. A step that `only_sets_up` moves none."""
        if self._swapped and only_sets_up():
            return
        if self._swapped or self.buffers:
            self.refuse_while_swapped(action)
            self._refuse_unowned_buffers()
            for name, module, attribute in self._owners:
                if getattr(module, attribute).shape != self.buffers[name][AVERAGE].shape:
                    raise MismatchError(
                        f"buffer {name!r} has changed shape: call ema_track_buffers(model) again"
                    )

    def _refuse_unowned_buffers(self) -> None:
        if self.buffers and self.model is None:
            raise RuntimeError(
                "the checkpoint has averaged buffers: call optimizer.ema_track_buffers(model) first"
            )

    @contextmanager
    def swapped_in(self, optimizer: Optimizer, announce: Callable[[], None]) -> Iterator[None]:
        """`announce` tells whatever keeps copies of the weights that they have changed."""
        self.refuse_while_swapped("ema_weights")
        pairs = self._pairs(optimizer)
        originals = [(live, live.detach().clone()) for live, _ in pairs]
        self._swapped = True
        try:
            _copy(pairs)
            announce()
            yield
        finally:
            self._swapped = False
            _copy(originals)
            announce()

    def export(self, optimizer: Optimizer, model: nn.Module) -> dict[str, Any]:
        averages = {id(live): average for live, average in self._pairs(optimizer)}
        exported = model.state_dict(keep_vars=True)
        if averages and averages.keys().isdisjoint(map(id, exported.values())):
            raise ValueError("this model holds none of the optimizer's parameters")
        copies: dict[int, Tensor] = {}  # tied weights stay tied
        for name, live in exported.items():
            if isinstance(live, Tensor):
                if id(live) not in copies:
                    copies[id(live)] = averages.get(id(live), live).detach().clone()
                exported[name] = copies[id(live)]
        return exported

    def reset(self, optimizer: Optimizer) -> None:
        self.refuse_while_swapped("ema_reset")
        for state in (*optimizer.state.values(), *self.buffers.values()):
            if isinstance(state, dict) and AVERAGE_PRIMED in state:
                state[AVERAGE_PRIMED].zero_()

    def track(self, optimizer: Optimizer, model: nn.Module) -> None:
        self.refuse_while_swapped("ema_track_buffers")
        _require_decay(optimizer)
        saved = model.state_dict(keep_vars=True)  # leaves out caches, such as attention masks
        persistent = set(map(id, saved.values()))
        owners = [
            (name, model.get_submodule(name.rpartition(".")[0]), name.rpartition(".")[2])
            for name, buffer in model.named_buffers()
            if buffer.is_floating_point() and id(buffer) in persistent
        ]
        known = self.buffers
        if self.model is not None:  # the model has been edited: what no longer fits starts again
            shapes = {name: getattr(module, at).shape for name, module, at in owners}
            known = {name: x for name, x in known.items() if x[AVERAGE].shape == shapes.get(name)}
        self.buffers = _fitted(known, owners)
        self.model, self._owners = model, owners

    def fitted(self, saved: Mapping[str, Mapping[str, Tensor]]) -> dict[str, dict[str, Tensor]]:
        """A checked copy of a checkpoint's buffer averages."""
        copies = {
            name: {key: x.clone() for key, x in state.items()} for name, state in saved.items()
        }
        return copies if self.model is None else _fitted(copies, self._owners)

    @torch.no_grad()
    def update_buffers(self, optimizer: Optimizer, norm: float | Tensor | None) -> None:
        """`norm` is the step's gradient norm, if known: a skipped step leaves no trace."""
        taken = norm.isfinite() if isinstance(norm, Tensor) else math.isfinite(norm or 0.0)
        if (decay := _decay_of(optimizer)) is None or taken is False:
            return
        for name, module, attribute in self._owners:
            average, primed = self.buffers[name][AVERAGE], self.buffers[name][AVERAGE_PRIMED]
            live = getattr(module, attribute).to(average)
            if primed.is_cpu and taken is True and primed:
                average.lerp_(live, 1 - decay)
                torch.where(average.isnan(), live, average, out=average)  # as in a mask of -inf
                continue
            # A GPU decides for itself, so that the host need not wait.
            here = torch.ones_like(primed).bool() if taken is True else taken.to(primed.device)
            new = average.lerp(live, 1 - decay)
            new = torch.where((primed > 0) & ~new.isnan(), new, live)
            average.copy_(torch.where(here, new, average))
            primed.masked_fill_(here, 1)

    def _pairs(self, optimizer: Optimizer) -> list[tuple[Tensor, Tensor]]:
        """Each averaged tensor with its average. Before the first step there are none."""
        kept = [(x, state) for x, state in optimizer.state.items() if isinstance(x, Tensor)]
        states = [(param, state) for param, state in kept if AVERAGE in state]
        if not states:
            _require_decay(optimizer)
        self._refuse_unowned_buffers()
        states += [(getattr(module, at), self.buffers[name]) for name, module, at in self._owners]
        for live, state in states:
            if live.shape != state[AVERAGE].shape:
                raise MismatchError(
                    f"a tensor of shape {tuple(live.shape)} has an average of shape "
                    f"{tuple(state[AVERAGE].shape)}"
                )
        return [(live, state[AVERAGE]) for live, state in states if state[AVERAGE_PRIMED]]


def _decay_of(optimizer: Optimizer) -> float | None:
    """For buffers, which are in no group: that of the first group which has one."""
    decays = (group["ema_decay"] for group in optimizer.param_groups)
    return next((decay for decay in decays if decay is not None), None)


def _require_decay(optimizer: Optimizer) -> None:
    if _decay_of(optimizer) is None:
        raise RuntimeError("there is no average: construct the optimizer with ema_decay")


def _fitted(
    saved: Mapping[str, Mapping[str, Tensor]], owners: list[tuple[str, nn.Module, str]]
) -> dict[str, dict[str, Tensor]]:
    """An average for each buffer: the saved one, or one that the next step starts."""
    if strangers := sorted(saved.keys() - {name for name, _, _ in owners}):
        raise MismatchError(f"the model has no buffer for the saved average of {strangers[0]!r}")
    fitted = {}
    for name, module, attribute in owners:
        live = getattr(module, attribute).detach()
        average = live.to(torch.promote_types(live.dtype, torch.float32), copy=True)
        primed = torch.zeros((), dtype=torch.float32, device=live.device)
        if name in saved:
            if saved[name][AVERAGE].shape != live.shape:
                raise MismatchError(f"the saved average of buffer {name!r} has another shape")
            _copy([(average, saved[name][AVERAGE]), (primed, saved[name][AVERAGE_PRIMED])])
        fitted[name] = {AVERAGE: average, AVERAGE_PRIMED: primed}
    return fitted


@torch.no_grad()
def _copy(pairs: list[tuple[Tensor, Tensor]]) -> None:
    for target, source in pairs:
        target.copy_(source)
