"""The stability limit of a rule, also where its `lean` puts it between `theory`'s methods."""

import math

from inertial import theory
from inertial.rules import Dynamics


def max_lr(dynamics: Dynamics, curvature: float = 1.0, variance: float = 0.0) -> float:
    """The rate at which the mean square of the error stops shrinking along a noisy curvature."""
    beta, lean = dynamics.momentum, dynamics.lean
    if curvature <= 0:
        return math.inf
    if lean is None:
        return float(theory.max_lr(beta, curvature, dynamics.method, variance=variance))
    # The step is lr·(p·g − q·last g) + β·last step. As in `theory.max_lr`, the noise's gain round
    # the loop reaches 1 where a·s² + b·s = c, with s = lr·curvature.
    p, q, noise = 1 - lean * beta, beta * (1 - lean), variance / curvature / curvature
    a, c = q * (p + q) * (1 + noise), 2 * (1 - beta**2)
    b = noise * (1 - beta**2) + (1 - beta) * (p + q) - 2 * (1 + beta) * q
    return 2 * c / (b + math.sqrt(b**2 + 4 * a * c)) / curvature


def regime(dynamics: Dynamics, lr: float, curvature: float) -> str:
    """How the error along a curvature moves, as `theory.regime` names it."""
    beta, lean = dynamics.momentum, dynamics.lean
    if lean is None:
        return str(theory.regime(lr, beta, curvature, dynamics.method))
    carried = beta * (1 - lr * max(curvature, 0) * (1 - lean))  # heavy ball's with the same roots
    if carried >= 0:
        return str(theory.regime(lr * (1 - beta), carried, curvature))
    return "alternating" if lr < max_lr(dynamics, curvature) else "unstable"
