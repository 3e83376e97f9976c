"""Quasi-hyperbolic momentum (Ma and Yarats, 2019): a mix of the gradient and its average."""

from inertial.rules import Buffer, Dynamics, Namespace, Update, Value, average, rule


def qhm_dynamics(state: Namespace, options: Namespace) -> Dynamics:
    return Dynamics("nadam", options.momentum, decay=options.weight_decay, lean=options.nu)


@rule(momentum_buffer=Buffer(), dynamics=qhm_dynamics)
def qhm(weight: Value, grad: Value, state: Namespace, options: Namespace) -> Update:
    if options.weight_decay:
        grad = grad + options.weight_decay * weight
    mean = average(state.momentum_buffer, grad, options.momentum)
    return weight - options.lr * average(mean, grad, options.nu), {"momentum_buffer": mean}
