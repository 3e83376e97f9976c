"""What a step does to one parameter."""

from collections.abc import Callable, Set
from dataclasses import dataclass
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from inertial.engine.kernel import Kernel
from inertial.engine.options import Group, GroupOptions
from inertial.engine.program import Program
from inertial.engine.site import Layout, Site, layout_of, local
from inertial.engine.state import State
from inertial.rules import Rule


@dataclass(frozen=True)
class Algorithm:
    """What the engine needs to know of an optimizer.

    Attributes:
        rule_of: Gives a group's rule. It may look only at the group's flags.
        option_names: The keys of a group that rules read. A group may lack some.
        twin: torch's class for the same update, if there is one.
        ema_warmup: Whether an average that starts now warms up.
    """

    rule_of: Callable[[Group], Rule]
    option_names: tuple[str, ...]
    twin: type[torch.optim.Optimizer] | None
    ema_warmup: bool = False


class Choice(NamedTuple):
    """The backend that updates a parameter, and why."""

    backend: str
    reason: str
    twin: str | None = None  # "default" or "fused", where torch's own optimizer does the work
    provisional: bool = False  # there is a faster way from the next step on


@dataclass(eq=False)
class Task:
    """A parameter, checked and ready.

    Attributes:
        slot: Its place in the step's list of gradients.
        trains: False if it has had no gradient yet, so that only its average moves.
    """

    slot: int
    site: Site
    options: GroupOptions
    program: Program
    trains: bool
    choice: Choice
    state: State
    shares_memory: bool = False

    @property
    def layout(self) -> Layout:
        return layout_of(self.site.param)

    @property
    def kernels(self) -> list[Kernel]:
        kernels = self.program.update if self.trains else None, self.program.idle
        return [kernel for kernel in kernels if kernel]

    @property
    def rests_untouched(self) -> bool:
        """Whether a step that has no gradient for it is sure to touch none of its memory."""
        return self.choice.backend == "numba" and not self.program.idle

    @property
    def pointers(self) -> Set[str]:
        """What its kernels touch. An update's include those of the average."""
        return self.kernels[0].pointers.keys()

    @property
    def tensors(self) -> dict[str, Tensor]:
        """The local tensors that its kernels may write, by name."""
        names = self.pointers
        kept = {key: local(x) for key, x in self.state.items() if key in names}
        return {"weight": self.site.local, **kept}


Grads = list[Tensor | None]
# What to multiply gradients by. A tensor is a float64 on the device, and NaN there means "skip".
Clip = float | Tensor


class Runner(Protocol):
    """A backend, set up for some tasks on one device.

    Building one may fail; using it must not. A compiled one is given the plan's `grad_addresses`,
    which always holds this step's address for each slot, and 0 for a missing gradient.
    """

    def sum_squares(self, grads: Grads) -> float | Tensor: ...

    def update(self, grads: Grads, clip: Clip) -> None: ...
