"""LARS (You et al., 2017) and LAMB (You et al., 2020): steps in proportion to a tensor's norm."""

from inertial.rules import (
    Buffer,
    Namespace,
    Update,
    Value,
    average,
    minimum,
    rule,
    sqrt,
    tensor_sum,
    where,
)
from inertial.rules.adam import SQUARE, largest_mean, scaling
from inertial.rules.sgd import PRIMED, with_momentum


def norm(x: Value) -> Value:
    return sqrt(tensor_sum(x * x))


def ratio_or_one(is_defined: Value, above: Value, below: Value) -> Value:
    return where(is_defined, above, 1) / where(is_defined, below, 1)


@rule(momentum_buffer=Buffer(), primed=PRIMED)
def lars(weight: Value, grad: Value, state: Namespace, options: Namespace) -> Update:
    decay = options.weight_decay
    if decay or options.always_adapt:
        size, slope = norm(weight), norm(grad)
        above, below = options.trust_coeff * size, slope + decay * size + options.eps
        trust = ratio_or_one((size > 0) & (slope > 0), above, below)
        if options.trust_clip:
            trust = ratio_or_one(trust < options.lr, trust, options.lr)
        grad = trust * (grad + decay * weight)
    return with_momentum(weight, grad, state, options)


def largest_momentum(state: Namespace, options: Namespace) -> Value:
    limit = largest_mean(state, options)
    return limit if options.grad_averaging else limit * (1 / (1 - options.betas[0]))


@rule(exp_avg=Buffer(limit=largest_momentum), exp_avg_sq=SQUARE)
def lamb(weight: Value, grad: Value, state: Namespace, options: Namespace) -> Update:
    (beta1, beta2), decay = options.betas, options.weight_decay
    if options.grad_averaging:
        mean = average(state.exp_avg, grad, beta1)
    else:
        mean = beta1 * state.exp_avg + grad
    square = beta2 * state.exp_avg_sq + (1 - beta2) * grad * grad
    if options.bias_correction:
        direction = 1 / (1 - beta1**state.step) * mean / scaling(square, state, options)
    else:
        direction = mean / (sqrt(square) + options.eps)
    if decay and options.decoupled_decay:
        weight = weight * (1 - options.lr * decay)
    elif decay:
        direction = direction + decay * weight
    rate = options.lr
    if decay or options.always_adapt:
        size, length = norm(weight), norm(direction)
        trust = ratio_or_one((size > 0) & (length > 0), size, length)
        rate = rate * (minimum(trust, 1) if options.trust_clip else trust)
    return weight - rate * direction, {"exp_avg": mean, "exp_avg_sq": square}
