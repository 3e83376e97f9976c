"""Read the shape of a learning-rate schedule, and change settings so that it keeps them."""

import math
import warnings
from collections.abc import Callable
from copy import copy, deepcopy
from dataclasses import dataclass
from inspect import ismethod
from typing import Any, TypeAlias

from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler, ReduceLROnPlateau

from inertial.optim.rates import parts_of, rescale
from inertial.tuning.run.optimizers import OneOrMore, Optimizers, listed, momentum_of, unwrap

Schedule: TypeAlias = OneOrMore[LRScheduler] | Callable[[int], float]


@dataclass(frozen=True)
class Course:
    """The lead group's rate at each step, and its momentum if a scheduler moves that too."""

    rates: list[float]
    momenta: list[float | None] | None = None

    def __post_init__(self) -> None:
        if not (all(0 <= rate < math.inf for rate in self.rates) and any(self.rates)):
            raise ValueError("the schedule's values must be finite, not negative, and not all 0")

    @property
    def peak(self) -> float:
        return max(self.rates)

    @property
    def peak_momentum(self) -> float | None:
        return self.momenta[self.rates.index(self.peak)] if self.momenta else None

    @property
    def is_constant(self) -> bool:
        return self.momenta is None and min(self.rates) == self.peak

    def squeezed(self, steps: int) -> "Course":
        """The same shape over fewer steps, with a peak of 1.

        The warm-up keeps its length, up to half of the steps, because a run that warms up faster
        diverges at a lower peak rate.
        """
        peak, whole = self.peak, range(len(self.rates))
        rise = self.rates.index(peak) + 1
        kept = max(min(rise, steps // 2), rise * steps // len(whole))
        picks = _spread(whole[:rise], kept) + _spread(whole[rise:], steps - kept)
        if not any(self.rates[pick] for pick in picks):  # they all fell between its bursts
            picks[max(kept - 1, 0)] = rise - 1
        rates = [self.rates[pick] / peak for pick in picks]
        return Course(rates, self.momenta and [self.momenta[pick] for pick in picks])


def _spread(steps: range, count: int) -> list[int]:
    return [steps[(2 * index + 1) * len(steps) // (2 * count)] for index in range(count)]


def read_schedule(schedule: Schedule | None, optimizers: Optimizers, steps: int) -> Course:
    """The next `steps` of a schedule. Of several schedulers, the lead group's is read."""
    if schedule is None:
        return Course([1.0])
    if callable(schedule):
        try:
            return Course([float(schedule(step)) for step in range(steps)])
        except TypeError as error:
            error.add_note("schedule must be a scheduler, or a function from step to multiplier")
            raise
    owner = optimizers.owners[optimizers.lead_index]
    scheduler = _schedulers(schedule, optimizers)[owner]
    if isinstance(scheduler, ReduceLROnPlateau):
        return Course([optimizers.lr])

    # Rehearse on a copy, with an optimizer that has the settings but neither weights nor state.
    stand_in = copy(owner)
    stand_in.param_groups = [deepcopy(group | {"params": []}) for group in owner.param_groups]
    # A copy of a method would take its owner along, such as a trainer with its model.
    functions = [f for part in parts_of(scheduler) for f in getattr(part, "lr_lambdas", [])]
    kept = {id(function): function for function in functions if ismethod(function)}
    rehearsal = deepcopy(scheduler, {id(scheduler.optimizer): stand_in, **kept})
    lead = stand_in.param_groups[optimizers.lead_index - optimizers.owners.index(owner)]
    rates, momenta = [], []
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # it notices that its optimizer never steps
        for step in range(steps):
            if step:
                rehearsal.step()
            rates.append(float(lead["lr"]))
            momenta.append(momentum_of(lead))
    return Course(rates, momenta if len(set(momenta)) > 1 else None)


def apply_settings(
    optimizers: Optimizers,
    given: OneOrMore[LRScheduler] | None,
    steps: int,
    lr: float,
    momentum: float | None,
) -> None:
    """Make `lr` the peak of the next `steps`. A momentum also stops a scheduler that cycles it."""
    if given is None:
        if any("initial_lr" in group for group in optimizers.groups):
            raise ValueError(
                "the optimizer has a scheduler (its groups have initial_lr), which would undo the "
                "advice: call apply(optimizer, scheduler), or apply before making the scheduler"
            )
        return optimizers.set(lr, momentum)
    factor = lr / read_schedule(given, optimizers, steps).peak
    optimizers.set_momentum(momentum)
    for optimizer, scheduler in _schedulers(given, optimizers).items():
        rescale(optimizer.param_groups, scheduler, factor)
        for part in parts_of(scheduler):
            if momentum is not None and getattr(part, "cycle_momentum", False):
                part.cycle_momentum = False  # type: ignore[attr-defined]


def _schedulers(given: Any, optimizers: Optimizers) -> dict[Optimizer, LRScheduler]:
    """Each optimizer's scheduler."""
    schedulers = [getattr(each, "scheduler", each) for each in listed(given)]  # accelerate wraps it
    for scheduler in schedulers:
        if not isinstance(scheduler, LRScheduler):
            raise TypeError(f"expected a learning-rate scheduler, not {type(scheduler).__name__}")
        if unwrap(scheduler.optimizer) not in optimizers.members:
            raise ValueError("the scheduler belongs to another optimizer")
    found = {unwrap(scheduler.optimizer): scheduler for scheduler in schedulers}
    if not len(found) == len(schedulers) == len(optimizers.members):
        raise ValueError("pass one scheduler for each optimizer")
    return found
