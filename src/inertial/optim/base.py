"""The base class: torch's optimizer protocol on one side, the engine on the other."""

from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from threading import RLock
from typing import Any, Unpack

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.optimizer import ParamsT

from inertial.engine import (
    Choice,
    Group,
    State,
    Stepper,
    choose_backends,
    decoded_state,
    group_of,
    program_of,
)
from inertial.optim import backward, checkpoint, hosts, rows
from inertial.optim.average import Average
from inertial.optim.clipping import ClipRecord
from inertial.optim.interrupts import finish
from inertial.optim.options import Configured, Extras, in_turn
from inertial.optim.wrappers import (
    Hooks,
    not_compiled,
    sees_gradients_first,
    wrap_step,
)

__all__ = ["Extras", "FusedOptimizer", "in_turn"]


def _complete_state_dict(optimizer: Any, packed: dict[str, Any]) -> None:
    checkpoint.complete(optimizer._contents(), packed)


class FusedOptimizer(Configured):
    """Applies `rule` to all parameters in one pass. Subclass it to make an optimizer.

    Args:
        params: Parameters or groups, as for any torch optimizer.
        defaults: The options that the rule reads.
        max_grad_norm: Clip the gradients' joint norm to this; skip steps where it is not finite.
        ema_decay: Keep a moving average of the weights; see `ema_weights`.
        ema_warmup: Start the average with a lower decay, at most (1+n)/(10+n) in its n-th update,
            so that the first weights soon leave it. False gives `AveragedModel`'s numbers.
        state_bits: 32, 16 or 8 bits for each number of state. By default, the weight's own width.
        weight_bits: For 16-bit weights, how many bits to keep in all: 32 (the default), 24 or 16.
        backend: "numba", "triton" or "torch". By default each parameter gets the best for it.
        gradients: For clipping plain tensors on several ranks: "replicated" or "partitioned".

    A subclass sets `rule`, and may set the other attributes that `Configured` lists.
    """

    def __init__(self, params: ParamsT, defaults: dict[str, Any], **extras: Unpack[Extras]) -> None:
        super().__init__(params, defaults, **extras)
        self._clipping, self._average = ClipRecord(), Average()
        self._hooks, self._notes = Hooks(self), checkpoint.Notes()
        self._start_afresh()

    @staticmethod
    def translate(group: Group, states: dict[Tensor, State]) -> None:
        """Override it to read another package's checkpoints.

        It gets copies of one saved group and of its parameters' states, to rewrite in our terms.
        """

    @wrap_step
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Update every parameter that has a gradient. Returns what `closure` does, if given."""
        loss = None
        if closure is not None:
            with torch.enable_grad():
                loss = closure()
        only_sets_up = hosts.checkpoint_is_calling
        with self._turn:
            self._complete_groups()
            self._get_ready_for("step", only_sets_up)
            had_state = bool(self.state)  # then this is no checkpoint's dummy step
            norm = self._stepper.step(self.param_groups, self.state, self.gradients, only_sets_up)
            if norm is not None:
                self._clipping.note(norm, self._stepper.tally)
            if self._average.tracks_buffers and (had_state or not only_sets_up()):
                self._average.update_buffers(self, norm, self._ema_warmup)
        return loss

    @not_compiled
    def zero_grad(self, set_to_none: bool = True) -> None:
        with self._turn:
            if not set_to_none or self._hooks.may_be_profiling():
                return super().zero_grad(set_to_none)
            for group in self.param_groups:  # without the profiler's label, which takes longer
                for param in group["params"]:
                    param.grad = None

    @not_compiled
    @in_turn
    def backward_step(self, loss: Tensor) -> None:
        """`loss.backward()`, `step()` and `zero_grad()`, holding one gradient at a time."""
        self._get_ready_for("backward_step")
        self._notes.refuse_thawed(lambda param: param.requires_grad)
        backward.check_possible(self.param_groups, sees_gradients_first(self, self._hooks))

        def run(self: FusedOptimizer) -> None:
            self._backward_stepper.step(self.param_groups, self.state, loss)
            self._average.update_buffers(self, None, self._ema_warmup)

        Optimizer.profile_hook_step(run)(self)
        self._opt_called = True  # as schedulers note of `step`

    @property
    def grad_norm(self) -> Tensor | None:
        """The gradients' norm at the last step, before clipping. It needs `max_grad_norm`."""
        return self._clipping.norm

    @property
    def skipped_steps(self) -> int:
        """How many steps `max_grad_norm` has skipped for a gradient that was not finite."""
        return self._clipping.skipped

    @contextmanager
    def ema_weights(self) -> Iterator[None]:
        """Within `with optimizer.ema_weights():`, the model holds its averaged weights."""
        swap_out = None

        def restore() -> None:
            if swap_out:
                with self._turn:
                    swap_out()
                    self._announce_weights()

        try:
            with self._turn:
                self._complete_groups()
                self._check_host()
                swap_in, swap_out = self._average.prepare_swap(self)
                swap_in()
                self._announce_weights()
            yield
            restore()
        except BaseException:
            finish(restore)
            raise

    @in_turn
    def ema_track_buffers(self, model: nn.Module) -> None:
        """Average the model's floating-point buffers too, such as batch norm's statistics."""
        self._average.track(self, model)

    @in_turn
    def ema_reset(self) -> None:
        """Start the average again: the next step sets it to the weights."""
        self._average.reset(self)

    @in_turn
    def ema_state_dict(self, model: nn.Module) -> dict[str, Any]:
        """A copy of `model.state_dict()` with the averages in it, at their own precision."""
        if self._zero:
            raise RuntimeError(
                "under ZeroRedundancyOptimizer a rank has only its own averages. On every rank, "
                "copy model.state_dict() inside `with zero.optim.ema_weights():`"
            )
        return self._average.export(self, model)

    @in_turn
    def edit_rows(
        self,
        param: Tensor,
        *,
        keep: Any = None,
        append: Tensor | None = None,
        reset: Any = None,
    ) -> None:
        """Prune or grow a parameter along its first dimension, in place, with all its state.

        Args:
            keep: A mask, indices or a slice: the rows that stay, in their new order.
            append: Weights to add as new rows, which start with no momentum.
            reset: The rows, numbered as before this call, whose momentum is cleared.
        """
        self._average.refuse_while_swapped("edit_rows")
        group, live = group_of(self.param_groups, param), self.state.get(param, {})
        rows.edit(self._algorithm, group, param, live, keep, append, reset)
        self._start_afresh()

    @in_turn
    def full_state(self, param: Tensor) -> dict[str, Tensor]:
        """A copy of a parameter's state under torch's keys, in float32 or wider."""
        return decoded_state(
            self.rule_of(group_of(self.param_groups, param)), param, self.state.get(param, {})
        )

    @in_turn
    def backends(self) -> dict[Tensor, Choice]:
        """For each parameter, the `.backend` that a step would use now, and the `.reason`."""
        return choose_backends(self._algorithm, self.param_groups, self.state)

    @in_turn
    def kernel(self, param: Tensor) -> str:
        """The operations that a step applies to this parameter, as text."""
        group = group_of(self.param_groups, param)
        return str(program_of(self._algorithm, group, param, self.state.get(param, {})))

    @in_turn
    def state_dict(self) -> dict[str, Any]:
        hooks = self._hooks.after_saving  # ours runs first, so that users' hooks see everything
        hooks[__name__] = _complete_state_dict
        hooks.move_to_end(__name__, last=False)
        return super().state_dict()

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Load a checkpoint of ours, in any format, or of torch's. A wrong one changes nothing."""
        # If the caller does not keep it either, each tensor is freed as soon as it is copied.
        handed_over = [state_dict]
        del state_dict
        self._load(handed_over.pop)

    @not_compiled
    @in_turn
    def _load(self, take: Callable[[], dict[str, Any]]) -> None:
        self._average.refuse_while_swapped("load_state_dict")
        saved = take().copy()
        for hook in self._hooks.before_loading.values():
            saved = hook(self, saved) or saved
        contents = self._contents()
        saved = checkpoint.translated(contents, saved)
        loaded = checkpoint.read(contents, saved)
        averages = self._average.fitted(loaded.buffer_averages)

        def commit() -> None:
            self._average.buffers, self._notes.left_out = averages, loaded.left_out
            self.__setstate__({"state": loaded.state, "param_groups": loaded.groups})

        finish(commit)
        for hook in self._hooks.after_loading.values():
            hook(self)

    @in_turn
    def _load_share(self, all_groups: list[Group], state_dict: dict[str, Any]) -> None:
        """For ZeroRedundancyOptimizer: load this rank's part of a checkpoint of `all_groups`."""
        share, averages = checkpoint.read_share(self._contents(), all_groups, state_dict)
        averages = self._average.fitted(averages)
        self.load_state_dict(share)
        self._average.buffers = averages

    @in_turn
    def __getstate__(self) -> dict[str, Any]:
        self._average.refuse_while_swapped("copying the optimizer")
        kept = ("gradients", "_ema_warmup", "_options", "_clipping", "_average")
        return super().__getstate__() | {name: getattr(self, name) for name in kept}

    def __setstate__(self, state: dict[str, Any]) -> None:
        is_copy = "defaults" in state  # and not a loaded state dict
        if is_copy:  # a pickle in format 1 has neither
            state = {"_options": tuple(state["defaults"]), "_ema_warmup": False} | state
        # torch's classes would recast the counts, and expect one in every state.
        super().__setstate__({**state, "state": defaultdict(dict)})
        if "differentiable" not in self._options:  # torch adds it, but to no group
            del self.defaults["differentiable"]
        self.state = state["state"]
        if is_copy:
            self._turn, self._hooks, self._notes = RLock(), Hooks(self), checkpoint.Notes()
        self._start_afresh()

    def _get_ready_for(self, action: str, only_sets_up: Callable[[], bool] = bool) -> None:
        """Raise unless the weights may be stepped now. A step that `only_sets_up` moves none."""
        self._average.check_ready_for(action, only_sets_up)
        if self._may_be_flattened:
            self._check_host()
        if self._notes.left_out and not only_sets_up():
            self._notes.refuse_thawed(lambda param: param.grad is not None)

    def _start_afresh(self) -> None:
        super()._start_afresh()
        self._stepper = Stepper(self._algorithm)
        self._stepper.peers = self._zero and self._zero.process_group
        self._backward_stepper = backward.BackwardStepper(self._algorithm)

    def _contents(self) -> checkpoint.Contents:
        return checkpoint.Contents(
            name=type(self).__name__,
            algorithm=self._algorithm,
            options=self._options,
            check_group=partial(self._check, unchecked="lr"),  # schedules take it anywhere
            translate=self.translate,
            groups=self.param_groups,
            state=self.state,
            buffer_averages=self._average.buffers,
            notes=self._notes,
            is_flattened=hosts.is_flattened(self.param_groups),
            is_template=hosts.checkpoint_is_calling(),
        )

    def _announce_weights(self) -> None:
        """Tell all that keeps copies of the weights that they have changed outside a step."""
        torch.clear_autocast_cache()
        hosts.drop_gathered_weights()
        if self._zero:
            self._zero.send_weights()
