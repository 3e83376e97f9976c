"""AdEMAMix (Pagliardini et al., 2024): Adam with a second, much slower average of the gradients."""

import math

from inertial.rules import Buffer, Namespace, Update, Value, average, log, minimum, rule, sqrt
from inertial.rules.adam import MEAN, SQUARE, decayed, scaling


def largest_gradient(state: Namespace, options: Namespace) -> Value:
    """The largest gradient that v can have seen last. A slow average above it is a wild step."""
    return sqrt(state.exp_avg_sq) * (1 - options.betas[1]) ** -0.5


def slow_beta(step: Value, options: Namespace) -> Value:
    """β₃. Its half-life, which goes as 1/log β, rises linearly from that of β₁."""
    beta1, _, beta3 = options.betas
    if not options.beta3_warmup:
        return beta3
    done = minimum(step / options.beta3_warmup, 1)
    return math.e ** (1 / ((1 - done) / log(beta1) + done / log(beta3)))


@rule(exp_avg=MEAN, exp_avg_sq=SQUARE, exp_avg_slow=Buffer(limit=largest_gradient))
def ademamix(weight: Value, grad: Value, state: Namespace, options: Namespace) -> Update:
    beta1, beta2, _ = options.betas
    alpha = options.alpha
    if options.alpha_warmup:
        alpha = alpha * minimum(state.step / options.alpha_warmup, 1)
    weight, grad = decayed(weight, grad, options)
    fast = average(state.exp_avg, grad, beta1)
    slow = average(state.exp_avg_slow, grad, slow_beta(state.step, options))
    square = beta2 * state.exp_avg_sq + (1 - beta2) * grad * grad
    mix = options.lr / (1 - beta1**state.step) * fast + options.lr * alpha * slow
    weight = weight - mix / scaling(square, state, options)
    return weight, {"exp_avg": fast, "exp_avg_sq": square, "exp_avg_slow": slow}
