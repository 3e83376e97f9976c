"""A first guess at the learning rate, from the curvature along the optimizer's first step."""

import math
from dataclasses import dataclass
from itertools import islice

from torch import Tensor

from inertial.tuning.run import dot, norm
from inertial.tuning.tune.trials import Trials

_MAX_PROBES = 6
_MAX_GROWTH, _MAX_SHRINK = 8, 30
_MAX_FLAT_BATCHES = 4
_LONGEST_STEP = 1 / 8  # of the weights' norm
_NO_MOMENTUM = 0.01  # some rules divide by it


@dataclass(frozen=True)
class Start:
    lr: float  # at which one step without momentum would lower the loss most
    max_lr: float  # above which that step is long beside the weights, and may wreck the model
    loss: float
    gradient: Tensor


def first_rate(trials: Trials) -> Start:
    """Fit a parabola to the loss along the step, over a distance near that of its minimum."""
    objective = trials.objective
    for index, batch in enumerate(islice(trials.rewind(), _MAX_FLAT_BATCHES)):
        random = objective.snapshot.random_now()
        loss = objective.checked_loss(batch, index)
        grads = objective.checked_grads(loss, index)
        if (gradient := objective.flat(grads)).any():
            break
    else:
        raise ValueError(
            "the gradient is zero on the first batches, so no rate would move the model"
        )
    origin = objective.weights()

    def step(lr: float) -> float:
        """Step from the user's weights, and return how far the loss's tangent falls."""
        objective.snapshot.rewind_weights()
        scratch = trials.optimizers.scratch(objective.model)
        scratch.set(lr, _NO_MOMENTUM)
        trials.step(scratch, [None if grad is None else grad.clone() for grad in grads])
        return -dot(gradient, objective.weights().sub_(origin))

    # Without any pass, find the power of 2 at which that is a tenth of the loss.
    lr, start = 1.0, loss.item()
    for _ in range(_MAX_PROBES):
        share = abs(step(lr)) / (abs(start) / 10 or 1)
        power = -round(math.log2(share)) if 0 < share < math.inf else -20 if share else 20
        if not power:
            break
        lr *= 2.0 ** max(-20, min(power, 20))

    step(lr)
    moved = norm(objective.weights().sub_(origin))
    max_lr = lr * _LONGEST_STEP * norm(origin) / moved if moved and origin.any() else math.inf

    too_long = math.inf
    for _ in range(_MAX_PROBES):
        fall = step(lr)
        objective.snapshot.rewind_modules()
        random.restore()
        bend = trials.loss(batch) - start + fall  # the loss above its tangent
        jump = 0 if not math.isfinite(bend) else abs(fall) / (2 * bend) if bend > 0 else math.inf
        # A loss that levels off, as under normalisation, gives a jump of 1/2 however far one goes.
        if jump < 2 / 3:
            too_long, lr = lr, lr * min(max(jump, 1 / _MAX_SHRINK), 1 / 4)
        elif jump < _MAX_GROWTH or lr * _MAX_GROWTH >= too_long:
            return Start(min(lr * jump, math.sqrt(lr * too_long)), max_lr, start, gradient)
        else:
            lr *= _MAX_GROWTH
    return Start(lr, max_lr, start, gradient)
