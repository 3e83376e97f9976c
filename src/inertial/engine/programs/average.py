"""The moving average of the weights."""

from typing import Any

import torch

from inertial.engine.formats import Floats, Precision
from inertial.engine.tracing import Scope, Traced, load, store, where
from inertial.rules import Value

# The second is 0 before the average starts, and then 1; or -n after n updates, if it warms up.
AVERAGE, AVERAGE_PRIMED = "ema", "ema_primed"


def _choose(condition: Any, then: Value, otherwise: Value) -> Value:
    if isinstance(condition, torch.Tensor):
        return torch.where(condition, then, otherwise)
    if isinstance(condition, Traced):
        return where(condition, then, otherwise)
    return then if condition else otherwise


def next_average(primed: Value, decay: Value, warmup: bool) -> tuple[Value, Value]:
    """The newest weight's share in the average, and the next value of `AVERAGE_PRIMED`.

    The first update is a copy. One that warms up then has a decay of at most (1+n)/(10+n) in its
    n-th update. It takes floats, tensors or traced values.
    """
    count = 1 - primed
    most = _choose(primed > 0, 1.0, (1 + count) / (10 + count))
    share = _choose(primed == 0, 1.0, 1 - _choose(most < decay, most, decay))
    warming = primed <= 0 if warmup else primed < 0
    return share, _choose(warming, -count, 1.0)


def average_format(precision: Precision) -> Floats:
    return Floats(AVERAGE, precision.weights.compute_dtype)


def update_average(weight: Traced, options: Any, precision: Precision) -> list[Traced]:
    """The stores that move the average towards `weight`."""
    old = average_format(precision).read()
    primed = load(AVERAGE_PRIMED, precision.scalars, Scope.TENSOR).to(torch.float64)
    share, next_primed = next_average(primed, options.ema_decay, options.ema_warmup)
    return [
        store(AVERAGE, where(primed != 0, old + share * (weight - old), weight)),
        store(AVERAGE_PRIMED, next_primed.to(precision.scalars), Scope.TENSOR),
    ]
