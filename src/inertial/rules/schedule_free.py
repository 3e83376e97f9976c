"""Schedule-free SGD and AdamW (Defazio et al., 2024).

There are three sequences: z takes plain steps, x is a running average of z, and gradients are
taken at y = βx + (1−β)z. The weights hold y and the state holds z, so x need not be stored.
"""

from inertial.rules import (
    Buffer,
    GroupValue,
    Namespace,
    Update,
    Value,
    maximum,
    minimum,
    rule,
    sqrt,
    where,
)
from inertial.rules.adam import SQUARE

STATE: dict[str, Buffer | GroupValue] = {
    "z": Buffer(starts_at_weight=True, narrow=False),
    "k": GroupValue(int),  # steps taken
    "scheduled_lr": GroupValue(),
    "lr_max": GroupValue(),
    "weight_sum": GroupValue(),  # of the weights that x has given to each z
}


def descend(y: Value, direction: Value, z: Value, beta: Value, options: Namespace) -> Update:
    """z ← z − αu, then x ← (1−c)x + cz, written for y."""
    count, lr = options.k + 1, options.lr
    if options.warmup_steps:
        lr = lr * minimum(count / options.warmup_steps, 1)
    lr_max = maximum(lr, options.lr_max)
    newest = count**options.r * lr_max**options.weight_lr_power
    weight_sum = options.weight_sum + newest
    share = newest / where(weight_sum > 0, weight_sum, 1)
    if options.weight_decay:
        direction = direction + options.weight_decay * y
    y = y + (share * (z - y) - lr * (1 - beta * (1 - share)) * direction)
    kept = {"k": count, "scheduled_lr": lr, "lr_max": lr_max, "weight_sum": weight_sum}
    return y, {"z": z - lr * direction, **kept}


@rule(dynamics=None, **STATE)
def sgd_schedule_free(weight: Value, grad: Value, state: Namespace, options: Namespace) -> Update:
    return descend(weight, grad, state.z, options.momentum, options)


@rule(dynamics=None, exp_avg_sq=SQUARE, **STATE)
def adamw_schedule_free(weight: Value, grad: Value, state: Namespace, options: Namespace) -> Update:
    beta1, beta2 = options.betas
    square = beta2 * state.exp_avg_sq + (1 - beta2) * grad * grad
    direction = grad / (sqrt(square) * (1 - beta2 ** (options.k + 1)) ** -0.5 + options.eps)
    weight, kept = descend(weight, direction, state.z, beta1, options)
    return weight, {"exp_avg_sq": square, **kept}
