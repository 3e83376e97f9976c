"""What every backend provides, a `Sweep`, and what it is given."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from types import MappingProxyType
from typing import ClassVar, NamedTuple, TypeVar

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from inertial.engine.backends.queueing import Keeper
from inertial.engine.params import Grads, States, Task
from inertial.engine.tracing import GroupOptions, Stage

# A part of each of some global sums. It is a tensor where reading it might mean waiting for a GPU.
Share = list[float] | Tensor
Number = TypeVar("Number", float, Tensor)


class Job(NamedTuple):
    """One stage for one parameter, with the parameter's place in each scratch stack."""

    task: Task
    stage: Stage
    scratch: Mapping[str, Tensor] = MappingProxyType({})

    def tensors(self, states: States) -> dict[str, Tensor]:
        """Only those that this stage touches: clipping runs before new state is in place."""
        state = states.get(self.task.geometry.param, {})
        tensors = self.task.tensors(state, self.stage.kernel.pointers)
        tensors.update(self.scratch)
        return tensors


class Addresses(NamedTuple):
    """Where each slot's gradient and weight are in this step. 0 stands for a missing gradient."""

    grads: NDArray[np.int64]
    weights: NDArray[np.int64]

    @staticmethod
    def blank(slots: int) -> "Addresses":
        return Addresses(np.zeros(slots, np.int64), np.zeros(slots, np.int64))


class Workspace:
    """What the sweeps on one device share.

    Args:
        like: A weight on that device.

    Attributes:
        is_remote: The cells are on a GPU, so the CPU would have to wait to read them.
        totals: The cells for global sums. The first is the clipping factor.
        sums: The cells for tensor sums, with a row for each slot.
        keeper: Is told of all memory on the GPU that a sweep holds from step to step.
        on_start: What backends need done once in each step, before their first sweep.
    """

    def __init__(
        self,
        like: Tensor,
        options: list[GroupOptions],
        addresses: Addresses,
        totals: int,
        sums: int,
    ) -> None:
        self.options, self.addresses, self.is_remote = options, addresses, like.is_cuda
        device = like.device if self.is_remote else torch.device("cpu")
        with torch.inference_mode(False):
            self.totals = torch.ones(max(1, totals), dtype=torch.float64, device=device)
            self.sums = self.totals.new_zeros(len(addresses.grads), sums)
        self.keeper = Keeper(device)
        self.keeper.add(self.totals, self.sums)
        self.on_start: dict[type, Callable[[], None]] = {}
        if self.is_remote:
            self.on_start[Keeper] = self.keeper
        self._sums_per_slot = sums
        self._near_totals = None if self.is_remote else self.totals.numpy()

    def cell_addresses(self, slot: int) -> tuple[int, int]:
        """Of the totals, and of one slot's sums."""
        return self.totals.data_ptr(), self.sums.data_ptr() + 8 * slot * self._sums_per_slot

    def set_totals(self, first: int, values: Share) -> None:
        if isinstance(values, Tensor):
            self.totals[first : first + len(values)].copy_(values)
        elif self._near_totals is None:
            for slot, value in enumerate(values, first):
                self.totals[slot].fill_(value)
        else:
            for slot, value in enumerate(values, first):
                self._near_totals[slot] = value


class Sweep(ABC):
    """Runs the stages that have one turn, for the parameters on one device that one backend serves.

    Adding jobs may fail; running them must not. A sweep keeps no state alive.
    """

    # Whether it has `clip`.
    clips_by_itself: ClassVar[bool] = False

    def __init__(self, workspace: Workspace) -> None:
        self.workspace = workspace

    @staticmethod
    def counts_on_device(weight: Tensor) -> bool:
        """Whether step counts belong beside the weight. A CUDA graph would freeze the CPU's."""
        return weight.is_cuda

    @abstractmethod
    def add(self, jobs: list[Job]) -> None:
        """Take on more jobs. One replaces any earlier job of its kind for the same parameter."""

    @abstractmethod
    def run(self, grads: Grads, states: States) -> Share:
        """Do the jobs that suit these gradients.

        Tensor sums go to the workspace. For global sums it returns its share.
        """

    def clip(self, tally: Tensor) -> None:
        """`run`, for a sweep that sees every gradient, and then set the clipping factor.

        Args:
            tally: Gets the norm, and after it one more skipped step if the norm is not finite.
        """
        raise NotImplementedError


def clip_factor(norm: Number, limit: float | Tensor) -> Number:
    """What to multiply the gradients by, as in `clip_grad_norm_`; NaN where the step is skipped."""
    if isinstance(norm, Tensor):
        return torch.where(norm < math.inf, (limit / (norm + 1e-6)).clamp(max=1.0), math.nan)
    return min(1.0, float(limit) / (norm + 1e-6)) if norm < math.inf else math.nan
