"""How a rule looks across weights. On NumPy arrays these act at once; the engine traces them."""

from collections.abc import Callable
from functools import singledispatch
from typing import TypeAlias

import numpy as np

from inertial.rules.rule import Namespace, Value

# Maps a torch tensor of shape (n, *parameter's shape) to another, given the group's options.
StackFunction: TypeAlias = Callable[[Value, Namespace], Value]


@singledispatch
def tensor_sum(x: Value) -> Value:
    """The sum of `x` over one parameter, in float64."""
    return np.sum(x, dtype=np.float64)


@singledispatch
def global_sum(x: Value) -> Value:
    """The sum of `x` over every parameter that has a gradient, on every rank, in float64."""
    return tensor_sum(x)


def whole(function: StackFunction, x: Value, options: Namespace = None) -> Value:
    """`function(stack, options)` of `x` as a whole tensor, for work such as matrix products.

    The function gets a torch tensor in which several parameters of one shape are stacked along a
    new first dimension. It treats each by itself, and may overwrite the stack.
    """
    return apply_to_whole(x, function, options)


@singledispatch
def apply_to_whole(x: Value, function: StackFunction, options: Namespace) -> Value:
    import torch  # only for rules that have a torch function in them

    return function(torch.tensor(x)[None], options)[0].numpy()
