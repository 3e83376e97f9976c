"""A rule traced with clipping, averaging and the number formats around it."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cache, cached_property
from types import SimpleNamespace
from typing import Any, NamedTuple

import torch

from inertial.engine.formats import Blocks, Floats, Format, Weights, floats
from inertial.engine.kernel import COEFFICIENTS, Kernel, assemble
from inertial.engine.noise import Noise
from inertial.engine.options import Number, Signature
from inertial.engine.trace import Scope, Traced, clamp, constant, lift, load, store, total, where
from inertial.rules import Buffer, Rule, Scalar

AVERAGE, AVERAGE_PRIMED = "ema", "ema_primed"


class Precision(NamedTuple):
    """How one parameter's numbers are stored."""

    weights: Weights
    grad: torch.dtype
    state: torch.dtype  # int8 stands for `Blocks`
    scalars: torch.dtype
    block_order: tuple[int, ...] = ()

    def format_of(self, name: str, buffer: Buffer) -> Format:
        if self.state == torch.int8:
            return Blocks(name, buffer.signed, self.block_order)
        return floats(name, self.state, self.weights.dtype)

    @property
    def average(self) -> Floats:
        return Floats(AVERAGE, self.weights.compute_dtype)


@dataclass(frozen=True, eq=False)
class Program:
    """All that a step does to one kind of parameter."""

    precision: Precision
    update: Kernel  # where it has a gradient
    idle: Kernel | None  # where it has none: the average still moves
    squares: Kernel | None  # its share of the gradient norm
    scalars: Mapping[str, Scalar]

    def __str__(self) -> str:
        return str(self.update)

    @cached_property
    def keeps_state(self) -> bool:
        stored = {
            op.detail[0] for op in self.update.prepare + self.update.update if op.name == "store"
        }
        return bool(stored - {"weight", COEFFICIENTS})


@cache
def build(rule: Rule, signature: Signature, precision: Precision) -> Program:
    options = SimpleNamespace(**{name: _trace_option(value) for name, value in signature})
    weights, compute = precision.weights, precision.weights.compute_dtype
    grad = Floats("grad", precision.grad).read()
    squares = None
    if options.max_grad_norm is not None:
        wide = grad.to(torch.float64)  # no float32 overflows when squared here
        squares = assemble([total(wide * wide)])
        grad = grad * load("clip", torch.float64, Scope.TENSOR)

    step = _read_scalar("step", precision) + 1
    state = _read_state(rule, precision, step, options)
    weight, kept = rule(weights.read(), grad.to(compute), state, options)
    if undeclared := set(kept) - set(rule.state):
        raise TypeError(f"the rule returns state that it does not declare: {sorted(undeclared)}")

    noise = Noise(step)
    effects, stored_weight = weights.write(lift(weight, compute), noise)
    for name, value in kept.items():
        if name in rule.buffers:
            buffer = precision.format_of(name, rule.buffers[name])
            effects += buffer.write(lift(value, compute), noise)
        else:
            effects.append(_write_scalar(name, value, precision))

    used = assemble(effects).pointers
    scalars = {name: spec for name, spec in rule.scalars.items() if name in used}
    if "step" in used:
        outputs = [store("", lift(value, compute)) for value in (weight, *kept.values())]
        # A count that only seeds the noise may start again; a rule's own may not.
        needed = "step" in assemble(outputs).pointers
        scalars = {"step": Scalar(assumed=None if needed else 0.0), **scalars}
        effects.append(_write_scalar("step", step, precision))

    idle = None
    if options.ema_decay is not None:
        effects += _average(stored_weight, options.ema_decay, precision)
        idle = assemble(_average(weights.read(), options.ema_decay, precision))
    return Program(precision, assemble(effects), idle, squares, scalars)


@cache
def converter(source: Format | Weights, target: Format) -> Kernel:
    """Reads a buffer in one format and writes it in another."""
    return assemble(target.write(source.read(), Noise(constant(0, torch.int32))))


def _trace_option(value: Any) -> Any:
    if isinstance(value, Number):
        return Traced(
            "load", (), torch.float64, Scope.TENSOR, ("options", value.slot), value.nonzero
        )
    return tuple(map(_trace_option, value)) if isinstance(value, tuple) else value


def _read_state(rule: Rule, precision: Precision, step: Traced, options: Any) -> SimpleNamespace:
    values = {"step": step}
    values |= {name: _read_scalar(name, precision) for name in rule.scalars}
    for name, spec in rule.buffers.items():
        values[name] = precision.format_of(name, spec).read().to(precision.weights.compute_dtype)
    unlimited = SimpleNamespace(**values)
    for name, spec in rule.buffers.items():
        if precision.state == torch.int8 and spec.limit:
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


def _average(weight: Traced, decay: Traced, precision: Precision) -> list[Traced]:
    """As torch's AveragedModel: the first update is a copy."""
    old = precision.average.read()
    primed = _read_scalar(AVERAGE_PRIMED, precision) > 0
    new = where(primed, old + (1 - decay) * (weight - old), weight)
    return [store(AVERAGE, new), _write_scalar(AVERAGE_PRIMED, 1.0, precision)]
