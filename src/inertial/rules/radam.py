"""RAdam (Liu et al., 2020): Adam, held back while its average of squares has seen few gradients."""

from inertial.rules import Dynamics, Namespace, Update, Value, average, maximum, rule, sqrt, where
from inertial.rules.adam import MEAN, SQUARE, decayed


def rectified_scale(square: Value, state: Namespace, options: Namespace) -> Value:
    """1 until the average of squares is worth five gradients. Then it rises towards 1/√v̂."""
    beta2, step = options.betas[1], state.step
    longest = 2 / (1 - beta2) - 1
    length = longest - 2 * step * beta2**step / (1 - beta2**step)
    now, limit = maximum(length, 5), maximum(longest, 5)
    rectifier = (now - 4) * (now - 2) * limit / ((limit - 4) * (limit - 2) * now)
    return where(length > 5, sqrt(rectifier * (1 - beta2**step)) / (sqrt(square) + options.eps), 1)


def radam_dynamics(state: Namespace, options: Namespace) -> Dynamics:
    scale = rectified_scale(state.exp_avg_sq, state, options)
    decay = options.weight_decay, options.decoupled_weight_decay
    return Dynamics("adam", options.betas[0], scale, *decay)


@rule(exp_avg=MEAN, exp_avg_sq=SQUARE, dynamics=radam_dynamics)
def radam(weight: Value, grad: Value, state: Namespace, options: Namespace) -> Update:
    beta1, beta2 = options.betas
    weight, grad = decayed(weight, grad, options)
    mean = average(state.exp_avg, grad, beta1)
    square = beta2 * state.exp_avg_sq + (1 - beta2) * grad * grad
    rate = options.lr / (1 - beta1**state.step)
    weight = weight - rate * mean * rectified_scale(square, state, options)
    return weight, {"exp_avg": mean, "exp_avg_sq": square}
