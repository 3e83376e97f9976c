"""The moving average of the weights, as users see it. The kernels keep it up to date."""

import math
import weakref
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from inertial.engine import AVERAGE, AVERAGE_PRIMED, MismatchError, State, next_average
from inertial.optim.interrupts import finish


class Average:
    """Swaps and exports the average, and keeps that of a model's buffers.

    Attributes:
        buffers: Their averages, by name, each with the same keys as a parameter's state.
        tracks_buffers: Whether a model has been given to `track`.
    """

    def __init__(self) -> None:
        self.buffers: dict[str, State] = {}
        self.tracks_buffers = False
        # The module that has each buffer. Weak, because it may hold the optimizer in turn.
        self._owners: dict[str, Callable[[], nn.Module | None]] = {}
        self._swapped = False

    def __getstate__(self) -> dict[str, Any]:
        owners = [(name, owner()) for name, owner in self._owners.items()]
        return {**vars(self), "_owners": owners}

    def __setstate__(self, state: dict[str, Any]) -> None:
        # A copy's modules may have no other holder.
        owners = {name: partial(_same, module) for name, module, *_ in state["_owners"]}
        vars(self).update(state, _owners=owners)
        vars(self).setdefault("tracks_buffers", vars(self).pop("model", None) is not None)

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
            for name, live in self._live_buffers().items():
                if live.shape != self.buffers[name][AVERAGE].shape:
                    raise MismatchError(
                        f"buffer {name!r} has changed shape: call ema_track_buffers(model) again"
                    )

    def _refuse_unowned_buffers(self) -> None:
        if self.buffers and not self.tracks_buffers:
            raise RuntimeError(
                "the checkpoint has averaged buffers: call optimizer.ema_track_buffers(model) first"
            )

    def _live_buffers(self) -> dict[str, Tensor]:
        """The tracked buffers. One whose module has been dropped is as its average left it."""
        live = {name: self.buffers[name][AVERAGE] for name in self._owners}
        for name, owner in self._owners.items():
            if (module := owner()) is not None:
                live[name] = getattr(module, name.rpartition(".")[2])
        return live

    def prepare_swap(self, optimizer: Optimizer) -> tuple[Callable[[], None], Callable[[], None]]:
        """A function that puts the averages in the model, and one that takes them out again."""
        self.refuse_while_swapped("ema_weights")
        pairs = self._pairs(optimizer)
        originals = [(live, live.detach().clone()) for live, _ in pairs]

        def swap_in() -> None:
            self._swapped = True
            _copy(pairs)

        def swap_out() -> None:
            _copy(originals)
            self._swapped = False

        return swap_in, swap_out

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
        states = *optimizer.state.values(), *self.buffers.values()
        flags = [x[AVERAGE_PRIMED] for x in states if isinstance(x, dict) and AVERAGE_PRIMED in x]
        finish(lambda: [flag.zero_() for flag in flags])

    def track(self, optimizer: Optimizer, model: nn.Module) -> None:
        self.refuse_while_swapped("ema_track_buffers")
        _require_decay(optimizer)
        saved = model.state_dict(keep_vars=True)  # leaves out caches, such as attention masks
        persistent = set(map(id, saved.values()))
        live = {
            name: buffer
            for name, buffer in model.named_buffers()
            if buffer.is_floating_point() and id(buffer) in persistent
        }
        known = self.buffers
        if self.tracks_buffers:  # the model has been edited: what no longer fits starts again
            shapes = {name: buffer.shape for name, buffer in live.items()}
            known = {name: x for name, x in known.items() if x[AVERAGE].shape == shapes.get(name)}
        owners = {name: weakref.ref(model.get_submodule(name.rpartition(".")[0])) for name in live}
        vars(self).update(buffers=_fitted(known, live), _owners=owners, tracks_buffers=True)

    def fitted(self, saved: Mapping[str, Mapping[str, Tensor]]) -> dict[str, dict[str, Tensor]]:
        """A checked copy of a checkpoint's buffer averages."""
        for name, state in saved.items():
            if lacking := sorted({AVERAGE, AVERAGE_PRIMED} - state.keys()):
                raise MismatchError(f"the saved average of buffer {name!r} lacks {lacking}")
        copies = {
            name: {key: x.clone() for key, x in state.items()} for name, state in saved.items()
        }
        return _fitted(copies, self._live_buffers()) if self.tracks_buffers else copies

    @torch.no_grad()
    def update_buffers(
        self, optimizer: Optimizer, norm: float | Tensor | None, warmup: bool
    ) -> None:
        """`norm` is the step's gradient norm, if known: a skipped step leaves no trace."""
        taken = norm.isfinite() if isinstance(norm, Tensor) else math.isfinite(norm or 0.0)
        if (decay := _decay_of(optimizer)) is None or taken is False:
            return
        for name, buffer in self._live_buffers().items():
            average, primed = self.buffers[name][AVERAGE], self.buffers[name][AVERAGE_PRIMED]
            live = buffer.to(average)
            if primed.is_cpu and taken is True:
                share, count = next_average(primed.item(), decay, warmup)
                if primed:
                    average.lerp_(live, share)
                    torch.where(average.isnan(), live, average, out=average)  # as in a mask of -inf
                else:
                    average.copy_(live)
                primed.fill_(count)
                continue
            # A GPU decides for itself, so that the CPU need not wait.
            here = torch.ones_like(primed).bool() if taken is True else taken.to(primed.device)
            share, count = next_average(primed, decay, warmup)
            new = average.lerp(live, share)
            new = torch.where((primed != 0) & ~new.isnan(), new, live)
            average.copy_(torch.where(here, new, average))
            primed.copy_(torch.where(here, count, primed))

    def _pairs(self, optimizer: Optimizer) -> list[tuple[Tensor, Tensor]]:
        """Each averaged tensor with its average. Before the first step there are none."""
        kept = [(x, state) for x, state in optimizer.state.items() if isinstance(x, Tensor)]
        states = [(param, state) for param, state in kept if AVERAGE in state]
        if not states:
            _require_decay(optimizer)
        self._refuse_unowned_buffers()
        states += [(live, self.buffers[name]) for name, live in self._live_buffers().items()]
        for live, state in states:
            if live.shape != state[AVERAGE].shape:
                raise MismatchError(
                    f"a tensor of shape {tuple(live.shape)} has an average of shape "
                    f"{tuple(state[AVERAGE].shape)}. To prune or grow a parameter, use "
                    "optimizer.edit_rows"
                )
        return [(live, state[AVERAGE]) for live, state in states if state[AVERAGE_PRIMED]]


def _same(module: nn.Module | None) -> nn.Module | None:
    return module


def _decay_of(optimizer: Optimizer) -> float | None:
    """For buffers, which are in no group: that of the first group which has one."""
    decays = (group["ema_decay"] for group in optimizer.param_groups)
    return next((decay for decay in decays if decay is not None), None)


def _require_decay(optimizer: Optimizer) -> None:
    if _decay_of(optimizer) is None:
        raise RuntimeError("there is no average: construct the optimizer with ema_decay")


def _fitted(
    saved: Mapping[str, Mapping[str, Tensor]], buffers: Mapping[str, Tensor]
) -> dict[str, dict[str, Tensor]]:
    """An average for each buffer: the saved one, or one that the next step starts."""
    if strangers := sorted(saved.keys() - buffers.keys()):
        raise MismatchError(f"the model has no buffer for the saved average of {strangers[0]!r}")
    fitted = {}
    for name, buffer in buffers.items():
        live = buffer.detach()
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
