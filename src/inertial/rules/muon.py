"""Muon (Jordan et al., 2024): momentum, with each matrix of it made nearly orthogonal."""

import math

from inertial.rules import Buffer, Namespace, Update, Value, average, rule, whole
from inertial.rules.newton_schulz import orthogonalize


def direction(stack: Value, options: Namespace) -> Value:
    """Orthogonalise each matrix in a stack of parameters, and scale it for its shape."""
    matrices = stack.flatten(0, 1) if getattr(options, "stacked", False) else stack
    matrices = matrices.flatten(2)  # a convolution is the matrix (out, everything else)
    rows, columns = matrices.shape[1:]
    if options.adjust_lr_fn == "match_rms_adamw":
        scale = 0.2 * math.sqrt(max(rows, columns))
    else:
        scale = math.sqrt(max(1, rows / columns))
    triples = options.ns_coefficients
    if not hasattr(triples[0], "__len__"):
        triples = [triples] * int(options.ns_steps)
    return orthogonalize(matrices, triples, options.eps).mul_(scale).reshape(stack.shape)


@rule(momentum_buffer=Buffer())
def muon(weight: Value, grad: Value, state: Namespace, options: Namespace) -> Update:
    mean = average(state.momentum_buffer, grad, options.momentum)
    ahead = average(mean, grad, options.momentum) if options.nesterov else mean
    if options.weight_decay:
        weight = weight * (1 - options.lr * options.weight_decay)
    return weight - options.lr * whole(direction, ahead, options), {"momentum_buffer": mean}
