"""Prodigy (Mishchenko and Defazio, 2024): Adam, at a rate that it finds by itself.

The rate is d, a lower bound on the distance from the first weights to the solution. It grows for
as long as gradients keep pointing the way that the weights have come.
"""

from inertial.rules import (
    Buffer,
    GroupValue,
    Namespace,
    Update,
    Value,
    average,
    global_sum,
    maximum,
    minimum,
    rule,
    sqrt,
    where,
)
from inertial.rules.adam import MEAN, SQUARE


def next_estimate(numerator: Value, denominator: Value, options: Namespace) -> dict[str, Value]:
    """The group's new values. Without any gradient to go by, they stay."""
    bound = options.d_coef * numerator / where(denominator > 0, denominator, 1)
    d_max = maximum(options.d_max, bound)
    d = where(options.d == options.d0, maximum(options.d, bound), options.d)  # a free first rise
    d = minimum(d_max, d * options.growth_rate)
    new = {"d": d, "d_max": d_max, "d_numerator": numerator, "k": options.k + 1}
    return {name: where(denominator == 0, getattr(options, name), new[name]) for name in new}


@rule(
    exp_avg=MEAN,
    exp_avg_sq=SQUARE,
    s=Buffer(),
    p0=Buffer(starts_at_weight=True, narrow=False),
    d=GroupValue(),
    d_max=GroupValue(),
    d_numerator=GroupValue(),
    k=GroupValue(int),
)
def prodigy(weight: Value, grad: Value, state: Namespace, options: Namespace) -> Update:
    d, (beta1, beta2) = options.d, options.betas
    beta3 = sqrt(beta2) if options.beta3 is None else options.beta3
    rate = d * options.lr
    if options.use_bias_correction:
        rate = rate * sqrt(1 - beta2 ** (options.k + 1)) / (1 - beta1 ** (options.k + 1))
    if options.weight_decay and not options.decouple:
        grad = grad + options.weight_decay * weight

    live = where(options.lr > 0, 1.0, 0.0)  # a group with a rate of 0 is frozen, state and all
    keep1, keep2, keep3 = (where(live, beta, 1.0) for beta in (beta1, beta2, beta3))
    s = keep3 * state.s + d / options.d0 * (live * d if options.safeguard_warmup else rate) * grad
    progress = global_sum(d / options.d0 * rate * grad * (state.p0 - weight))
    denominator = global_sum(live * abs(s))
    kept = next_estimate(beta3 * options.d_numerator + progress, denominator, options)

    square = kept["exp_avg_sq"] = average(state.exp_avg_sq, (d * grad) ** 2, keep2)
    if beta1:
        mean = kept["exp_avg"] = average(state.exp_avg, d * grad, keep1)
    else:
        mean = kept["d"] * grad
    rate = where(denominator == 0, 0, rate)
    if options.weight_decay and options.decouple:
        weight = weight - rate * options.weight_decay * weight
    return weight - rate * mean / (sqrt(square) + kept["d"] * options.eps), {"s": s, **kept}
