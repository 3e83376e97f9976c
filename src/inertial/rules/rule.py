"""What a rule is: one pure update function, and the state it keeps."""

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, TypeAlias

# A float, a NumPy array, or a value that the engine is tracing.
Value: TypeAlias = Any
# Values by attribute: `state.exp_avg`, `options.lr`.
Namespace: TypeAlias = Any
# The new weight, and the new value of each piece of state in use.
Update: TypeAlias = tuple[Value, dict[str, Value]]
UpdateFunction: TypeAlias = Callable[[Value, Value, Namespace, Namespace], Update]

# The engine's own state, its kernels' other inputs, and the names of narrow formats.
_RESERVED = re.compile(
    r"weight|master_weight|grad|step|ema|ema_primed|ema_buffers|(format|residual)_.*"
    r"|size|row_length|key|first|options|clip|coefficients|sums|totals|stack_\d+"
    r"|.*_(fp64|fp32|bf16|fp16|q8.*)"
)


@dataclass(frozen=True)
class Buffer:
    """State with one number for each weight.

    Args:
        signed: False if it is never negative, which buys range at 8 bits.
        limit: `limit(state, options)` is a size that the exact buffer never exceeds. At 8 bits
            it is clamped to that, so that rounding noise cannot cause a wild step.
        starts_at_weight: It starts as a copy of the weight, rather than at zero.
        narrow: False keeps it in float32 or wider, whatever `state_bits` says.
    """

    signed: bool = True
    limit: Callable[[Namespace, Namespace], Value] | None = None
    starts_at_weight: bool = False
    narrow: bool = True


@dataclass(frozen=True)
class Scalar:
    """State with one number for each parameter tensor.

    Args:
        start: Its value before the first update.
        assumed: Its value where a checkpoint has the buffers without it. None refuses that.
    """

    start: float = 0.0
    assumed: float | None = None


@dataclass(frozen=True)
class GroupValue:
    """An option that the rule updates: one number for each group, kept in `param_groups`.

    The rule reads it as `options.name` and returns its next value with the state. That value may
    depend only on options and on `global_sum`s.

    Args:
        type: What to store it as: `float` or `int`.
    """

    type: Callable[[float], float] = float


@dataclass(frozen=True)
class Dynamics:
    """What a rule does while its preconditioner is frozen. `diagnose` finds its limit from this.

    Args:
        method: How the momentum acts. "heavy-ball" and "nesterov" keep a sum of the gradients;
            "adam" and "nadam" do the same with their average.
        momentum: β.
        scale: The preconditioner: what multiplies each weight's step, beside the learning rate.
        decay: Weight decay, the multiple of the weight that is added to the gradient.
        decoupled: Whether the decay shrinks the weight directly instead.
        lean: The share of the step that comes from the momentum's buffer, the rest being the
            newest gradient, if it is not the method's own (1, or β with Nesterov's look-ahead).
    """

    method: str
    momentum: float
    scale: Value = 1.0
    decay: float = 0.0
    decoupled: bool = False
    lean: float | None = None


# Given a parameter's state after an update, as NumPy arrays, and its group's options.
DynamicsFunction: TypeAlias = Callable[[Namespace, Namespace], Dynamics]


@dataclass(frozen=True, eq=False)
class Rule:
    """`rule(weight, grad, state, options)` returns the new weight and state.

    Besides the declared state, `state.step` counts this parameter's updates, this one included.
    """

    update: UpdateFunction
    state: Mapping[str, Buffer | Scalar]
    dynamics: DynamicsFunction | None = None
    group_values: Mapping[str, GroupValue] = field(default_factory=dict)

    @property
    def buffers(self) -> dict[str, Buffer]:
        return {name: spec for name, spec in self.state.items() if isinstance(spec, Buffer)}

    @property
    def scalars(self) -> dict[str, Scalar]:
        return {name: spec for name, spec in self.state.items() if isinstance(spec, Scalar)}

    def __call__(self, weight: Value, grad: Value, state: Namespace, options: Namespace) -> Update:
        return self.update(weight, grad, state, options)


def rule(
    *, dynamics: DynamicsFunction | None = None, **state: Buffer | Scalar | GroupValue
) -> Callable[[UpdateFunction], Rule]:
    """Make a `Rule` of an update function, given the state that it may keep.

    `dynamics(state, options)` returns its `Dynamics`. Leave it out if the step is not linear in the
    gradient even with the preconditioner frozen, as with a sign or a norm.
    """
    if not (dynamics is None or callable(dynamics)):
        raise ValueError("`dynamics` must be a function: call that state another name")
    for name in state:
        if _RESERVED.fullmatch(name):
            raise ValueError(f"the engine uses the name {name!r} itself: call that state another")
    in_groups = {name: x for name, x in state.items() if isinstance(x, GroupValue)}
    in_state = {name: x for name, x in state.items() if not isinstance(x, GroupValue)}
    return lambda update: Rule(update, in_state, dynamics, in_groups)
