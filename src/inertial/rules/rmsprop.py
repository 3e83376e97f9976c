"""RMSprop (Tieleman and Hinton, 2012), and its centred form (Graves, 2013)."""

from inertial.rules import (
    Buffer,
    Dynamics,
    Namespace,
    Update,
    Value,
    average,
    maximum,
    rule,
    sqrt,
)
from inertial.rules.momentum import gradient_descent, heavy_ball


def variance(state: Namespace) -> Value:
    return maximum(state.square_avg - state.grad_avg**2, 0)


def rmsprop_dynamics(state: Namespace, options: Namespace) -> Dynamics:
    scale = 1 / (sqrt(variance(state) if options.centered else state.square_avg) + options.eps)
    return Dynamics("heavy-ball", options.momentum, scale, options.weight_decay)


@rule(
    square_avg=Buffer(signed=False),
    momentum_buffer=Buffer(),
    grad_avg=Buffer(),
    dynamics=rmsprop_dynamics,
)
def rmsprop(weight: Value, grad: Value, state: Namespace, options: Namespace) -> Update:
    alpha = options.alpha
    if options.maximize:
        grad = -grad
    if options.weight_decay:
        grad = grad + options.weight_decay * weight
    spread = average(state.square_avg, grad * grad, alpha)
    kept = {"step": state.step, "square_avg": spread}  # torch's class needs the count
    if options.centered:
        kept["grad_avg"] = average(state.grad_avg, grad, alpha)
        # The new variance, in a form that rounding cannot make negative.
        spread = alpha * (variance(state) + (1 - alpha) * (grad - state.grad_avg) ** 2)
    direction = grad / (sqrt(spread) + options.eps)
    if not options.momentum:
        return gradient_descent(weight, direction, options.lr), kept
    weight, kept["momentum_buffer"] = heavy_ball(
        weight, direction, state.momentum_buffer, options.lr, options.momentum
    )
    return weight, kept
