"""A rule traced with clipping, averaging and the number formats around it."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cache, cached_property
from sys import intern
from types import SimpleNamespace
from typing import Any

import torch

from inertial.engine.formats import Blocks, Floats, Noise, Precision
from inertial.engine.programs.average import update_average
from inertial.engine.programs.group_values import Advance, compile_advance, group_stores
from inertial.engine.tracing import (
    CLIPPING,
    COEFFICIENTS,
    OPTIONS,
    SUMS,
    TOTALS,
    Cut,
    Scope,
    Signature,
    Stage,
    Traced,
    assemble,
    clamp,
    lift,
    load,
    pointers,
    split,
    store,
    trace_options,
)
from inertial.rules import Rule, Scalar, global_sum


@dataclass(frozen=True, eq=False)
class Program:
    """All that a step does to one kind of parameter.

    Attributes:
        stages: Its sweeps, in order, where it has a gradient.
        idle: Its sweep where it has none: the average still moves.
        scalars: The counts and flags that it keeps.
        state_keys: The keys of the state that matter to it.
        advance: Works out the options that the rule updates, if there are any.
    """

    precision: Precision
    stages: tuple[Stage, ...]
    idle: Stage | None
    scalars: Mapping[str, Scalar]
    state_keys: tuple[str, ...]
    advance: Advance | None

    @cached_property
    def clips(self) -> bool:
        return self.stages[0].turn == CLIPPING

    @cached_property
    def uses_stacks(self) -> bool:
        return any(stage.functions for stage in self.stages)

    @cached_property
    def pointers(self) -> frozenset[str]:
        """The names of all the memory that its stages touch, the average's included."""
        return frozenset().union(*(stage.kernel.pointers for stage in self.stages))

    def cells_for(self, cut: Cut) -> int:
        """How many cells, or stacks, its cuts of one kind need."""
        return max((x.slots.stop for x in self.stages if x.turn.cut is cut), default=0)

    def __str__(self) -> str:
        cuts = [f"\nthen {x.turn.cut.name.lower()}, and\n" for x in self.stages[:-1]]
        return "".join(f"{x.kernel}{cut}" for x, cut in zip(self.stages, [*cuts, ""], strict=True))


@cache
def build(rule: Rule, signature: Signature, precision: Precision) -> Program:
    options = trace_options(signature)
    weights, compute = precision.weights, precision.weights.compute_dtype
    grad, clipping = Floats("grad", precision.grad).read(), None
    if options.max_grad_norm is not None:
        wide = grad.to(torch.float64)  # no float32 overflows when squared here
        clipping = global_sum(wide * wide)  # the step replaces this total by the clipping factor
        grad = grad * clipping

    step = _read_scalar("step", precision) + 1
    state = _read_state(rule, precision, step, options)
    weight, kept = rule(weights.read(), grad.to(compute), state, options)
    if undeclared := kept.keys() - rule.state.keys() - rule.group_values.keys() - {"step"}:
        raise TypeError(f"the rule returns state that it does not declare: {sorted(undeclared)}")
    for_group = group_stores({name: x for name, x in kept.items() if name in rule.group_values})

    noise = Noise(step)
    effects, stored_weight = weights.write(lift(weight, compute), noise)
    for name, value in kept.items():
        if name in rule.buffers:
            buffer = precision.format_of(name, rule.buffers[name])
            effects += buffer.write(lift(value, compute), noise)
        elif name in rule.scalars:
            effects.append(_write_scalar(name, value, precision))

    used = pointers(effects + for_group)
    scalars = {name: spec for name, spec in rule.scalars.items() if name in used}
    if "step" in used or "step" in kept:
        # A count that only seeds the noise may start again; a rule's own may not.
        needed = "step" in pointers(lift(value, compute) for value in (weight, *kept.values()))
        scalars = {"step": Scalar(assumed=None if needed else 0.0), **scalars}
        effects.append(_write_scalar("step", step, precision))

    idle = None
    if options.ema_decay is not None:
        effects += update_average(stored_weight, options, precision)
        idle = Stage(assemble(update_average(weights.read(), options, precision)), idle=True)
    # Even a rule that ignores the gradient skips a step in which it is not finite.
    stages, known = split([*effects, *for_group, grad], clipping)
    stages.append(Stage(assemble(effects, known)))
    touched = {name for stage in stages for name in stage.kernel.pointers}
    # Hand edits come under a buffer's own name, whatever key it is kept under.
    keys = (touched | rule.buffers.keys()) - {"weight", "grad", OPTIONS, COEFFICIENTS, TOTALS, SUMS}
    advance = compile_advance(for_group, known)
    return Program(
        precision, tuple(stages), idle, scalars, tuple(sorted(map(intern, keys))), advance
    )


def _read_state(rule: Rule, precision: Precision, step: Traced, options: Any) -> SimpleNamespace:
    values = {"step": step}
    values |= {name: _read_scalar(name, precision) for name in rule.scalars}
    formats = {name: precision.format_of(name, spec) for name, spec in rule.buffers.items()}
    values |= {name: x.read().to(precision.weights.compute_dtype) for name, x in formats.items()}
    unlimited = SimpleNamespace(**values)
    for name, spec in rule.buffers.items():
        if spec.limit and isinstance(formats[name], Blocks):
            limit = spec.limit(unlimited, options)
            values[name] = clamp(values[name], -limit, limit)
    return SimpleNamespace(**values)


def _read_scalar(name: str, precision: Precision) -> Traced:
    return load(name, precision.scalars, Scope.TENSOR).to(torch.float64)


def _write_scalar(name: str, value: Traced | float, precision: Precision) -> Traced:
    value = lift(value, precision.scalars)
    if value.scope != Scope.TENSOR:
        raise TypeError(f"{name!r} is declared a Scalar, but the rule makes it differ by weight")
    return store(name, value, Scope.TENSOR)
