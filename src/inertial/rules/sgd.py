"""Stochastic gradient descent, with heavy-ball or Nesterov momentum."""

from inertial.rules import Buffer, Dynamics, Namespace, Scalar, Update, Value, rule, where
from inertial.rules.momentum import gradient_descent, heavy_ball, nesterov

PRIMED = Scalar(start=0.0, assumed=1.0)  # whether the buffer has had its first update


def sgd_dynamics(state: Namespace, options: Namespace) -> Dynamics:
    scale = 1 - options.dampening if options.momentum else 1.0
    method = "nesterov" if options.nesterov else "heavy-ball"
    return Dynamics(method, options.momentum, scale, options.weight_decay)


@rule(momentum_buffer=Buffer(), primed=PRIMED, dynamics=sgd_dynamics)
def sgd(weight: Value, grad: Value, state: Namespace, options: Namespace) -> Update:
    if options.maximize:
        grad = -grad
    if options.weight_decay:
        grad = grad + options.weight_decay * weight
    return with_momentum(weight, grad, state, options)


def with_momentum(weight: Value, grad: Value, state: Namespace, options: Namespace) -> Update:
    """A step along `grad`, with torch's `momentum`, `dampening` and `nesterov`."""
    if not options.momentum:
        return gradient_descent(weight, grad, options.lr), {}

    kept = {}
    if options.dampening:  # which spares a buffer's first update
        damping = where(state.primed > 0, options.dampening, 0.0)
        if options.nesterov:  # torch damps the buffer, but not the gradient added to it
            weight = gradient_descent(weight, damping * grad, options.lr)
        grad, kept = (1 - damping) * grad, {"primed": 1.0}
    method = nesterov if options.nesterov else heavy_ball
    weight, velocity = method(weight, grad, state.momentum_buffer, options.lr, options.momentum)
    return weight, {"momentum_buffer": velocity, **kept}
