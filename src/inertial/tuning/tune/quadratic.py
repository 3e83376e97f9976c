"""Recognise a noiseless quadratic, for which the best settings are known exactly."""

import math
from itertools import islice

from torch import Tensor
from torch.optim import SGD

from inertial import theory
from inertial.tuning.curvature import TOLERANCE, estimates
from inertial.tuning.run import norm, relative_gap
from inertial.tuning.tune.first_rate import Start
from inertial.tuning.tune.search import Decision
from inertial.tuning.tune.trials import Trials


def solve_quadratic(trials: Trials, start: Start, steps: int) -> Decision | None:
    """None unless it is one, under plain SGD. Saying so costs one pass if the batches differ."""
    objective, optimizers = trials.objective, trials.optimizers
    sgd, group = optimizers.dynamics(optimizers.lead_param), optimizers.lead
    options = ("lr", "weight_decay", "dampening", "nesterov")
    is_sgd = len(optimizers.members) == 1 and isinstance(optimizers.members[0], SGD)
    is_uniform = all(g.get(key) == group.get(key) for g in optimizers.groups for key in options)
    if not (sgd and is_sgd and is_uniform and trials.course.is_constant) or group["dampening"]:
        return None
    if trials.max_grad_norm or group.get("max_grad_norm"):
        return None
    batches = islice(trials.rewind(), 1, None)
    if not math.isclose(trials.loss(next(batches)), start.loss, rel_tol=1e-5):
        return None

    def change(direction: Tensor, distance: float) -> Tensor:
        """Of the gradient, for each unit of distance: on a quadratic, the Hessian's product."""
        objective.move(direction, distance)
        finite = math.isfinite(trials.loss(next(batches), backward=True))
        gradient = objective.flat(objective.take_grads()).mul_(trials.accumulate)
        return gradient.sub_(start.gradient).div_(distance if finite else math.nan)

    def is_straight(direction: Tensor, distance: float) -> bool:
        ahead, behind = change(direction, distance), change(direction, -distance / 3)
        return relative_gap(ahead, behind) < TOLERANCE

    trials.rewind()
    origin, direction = objective.weights(), objective.random_direction()
    reach = norm(origin) + start.lr * norm(start.gradient)  # long, so that rounding is negligible
    if not is_straight(direction, reach):
        return None
    spectrum = estimates(lambda vector: change(vector, reach), direction)
    for estimate in islice(spectrum, max(1, trials.steps_left * trials.accumulate // 3)):
        if estimate.settled(0) and estimate.settled(-1):
            break
    # The best settings survive an L that is too large, but not one that is too small.
    L = float(estimate.values[-1] + estimate.residuals[-1]) + sgd.decay
    mu = float(estimate.values[0]) + sgd.decay
    if L <= 0 or mu < -TOLERANCE * L:
        return None
    # They also overshoot by up to 2k·exp(−2k/√κ) at step k, which must have passed by the end.
    mu = max(mu, L * min(1, math.log(200 * steps) / (2 * steps)) ** 2)
    best = theory.optimal(mu, L, sgd.method)

    last = trials.run(
        best.lr, best.momentum, max(2, min(steps, trials.steps_left // 4)), may_swing=True
    )
    if last.diverged or not is_straight(objective.weights() - origin, 1.0):
        return None
    evidence = (
        "The loss is a quadratic without noise, so these are the best settings in theory for "
        f"curvatures from {mu:.4g} to {L:.4g}. They multiply the error by {best.rate:.4g} a step, "
        "though the loss may rise at first."
    )
    return Decision(best.lr, best.momentum, (best.lr, best.lr), None, (evidence,))
