"""The function `tune`: it checks its arguments, borrows the model and starts the search."""

from collections.abc import Iterable
from typing import Any

from torch import nn
from torch.optim import Optimizer
from tqdm.auto import tqdm

from inertial.tuning.run import (
    Batches,
    LossFn,
    OneOrMore,
    Optimizers,
    Schedule,
    borrow,
    read_schedule,
    require_counts,
)
from inertial.tuning.tune.advice import Advice
from inertial.tuning.tune.first_rate import first_rate
from inertial.tuning.tune.quadratic import solve_quadratic
from inertial.tuning.tune.search import leave_own_rate, search
from inertial.tuning.tune.trials import Trials

_DEFAULT_RUNS, _DEFAULT_CAP = 3, 1000
_FEWEST_STEPS = 30


def tune(
    model: nn.Module,
    loss_fn: LossFn,
    batches: Iterable[Any],
    optimizer: OneOrMore[Optimizer],
    steps: int,
    *,
    accumulate: int = 1,
    max_grad_norm: float | None = None,
    schedule: Schedule | None = None,
    budget: int | None = None,
    progress: bool = True,
) -> Advice:
    """Advise a peak learning rate and a momentum for the next `steps` optimizer steps.

    `loss_fn(model, batch)` returns a scalar, and `batches` is read again when it runs out.
    `optimizer` is any torch optimizer, or a list of them that keep the ratios of their rates.
    `accumulate`, `max_grad_norm` and `schedule` describe the run. A schedule is a scheduler for
    each optimizer, stepped with it, or a function from the step to a multiplier of the rate.
    `budget` is the most forward and backward passes to spend: by default three times the run's own,
    up to 1,000. The model, the optimizer and the random state are left as they were.
    """
    require_counts(steps=steps, accumulate=accumulate)
    budget = min(_DEFAULT_RUNS * steps * accumulate, _DEFAULT_CAP) if budget is None else budget
    require_counts(budget=budget)
    if budget < _FEWEST_STEPS * accumulate:
        raise ValueError(
            f"a budget of {budget} passes is too small for trial runs: "
            f"pass budget={_FEWEST_STEPS * accumulate} or more"
        )
    if max_grad_norm is not None and not max_grad_norm > 0:
        raise ValueError(f"max_grad_norm must be positive, not {max_grad_norm}")
    optimizers = Optimizers(optimizer)
    hidden = None if progress else True  # None shows the bar only on a terminal or in a notebook

    with (
        borrow(model, loss_fn, batches, optimizers) as objective,
        tqdm(total=budget, desc="Tuning", unit="pass", leave=False, disable=hidden) as bar,
    ):
        course = read_schedule(schedule, optimizers, steps)
        trials = Trials(
            objective, optimizers, Batches(batches), course, accumulate, max_grad_norm, budget, bar
        )
        start = first_rate(trials)
        decision, guess, max_guess = solve_quadratic(trials, start, steps), start.lr, start.max_lr
        del start  # it holds a gradient
        decision = decision or leave_own_rate(trials, steps)
        decision = decision or search(trials, guess, max_guess, steps)

    return Advice(
        **decision._asdict(),
        steps=steps,
        passes=objective.passes,
        trials=tuple(trials.done),
        cycles_momentum=course.momenta is not None,
    )
