"""Checks one parameter with its gradient and state, and makes a task of it."""

from collections.abc import Hashable, Iterator
from contextlib import contextmanager, nullcontext
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.parameter import is_lazy

from inertial.engine.backends import Choice, TwinSweep, choose_backend
from inertial.engine.formats import NAMES, Weights
from inertial.engine.params import (
    Geometry,
    State,
    Task,
    choose_precision,
    fits_storage,
    is_ordinary,
    span_of,
)
from inertial.engine.programs import Program, build
from inertial.engine.state import Conformer, MismatchError, after_hand_edits
from inertial.engine.tracing import Group, GroupOptions

MOST_REMEMBERED = 4096  # decisions; a model whose shapes keep changing would have no end of them


class Proposal(NamedTuple):
    """A task, its backend, and the state that it needs, which the optimizer does not have yet."""

    task: Task
    choice: Choice
    state: State


def propose(
    slot: int, param: Tensor, grad: Tensor | None, options: GroupOptions, found: State
) -> Proposal:
    """Raises if the parameter cannot be stepped. `found`, its present state, is left as it is."""
    with naming(options.group, param):
        geometry, group, rule = Geometry.of(param), options.group, options.rule
        _check(geometry, grad, options)
        found, weight = after_hand_edits(found, rule), geometry.local
        formats = choose_precision(geometry, group, None if grad is None else grad.dtype)
        if grad is None and weight.itemsize == 2 and not any("residual_" in str(x) for x in found):
            formats = formats._replace(weights=Weights(weight.dtype, 16))  # it is frozen
        program = build(rule, options.signature, formats)
        if program.uses_stacks and weight.is_complex():
            raise TypeError("this optimizer does not support complex parameters")
        choice = choose_backend(geometry, grad, options, program)
        task = Task(slot, geometry, options, program, trains=grad is not None)
        if group.get("differentiable"):
            return _located(task, choice, dict(found), grad)
        if choice.sweep is TwinSweep and grad is not None and grad.layout != torch.strided:
            is_sparse = all(getattr(x, "is_sparse", False) for x in found.values())
            if is_sparse and not group["weight_decay"]:  # torch's SGD keeps its state sparse too
                return _located(task, choice, dict(found), grad)
            choice = Choice("torch", "only its gradient is sparse")
        counts_beside = group.get("capturable") or choice.sweep.counts_on_device(weight)
        device = weight.device if counts_beside else torch.device("cpu")
        state = Conformer(geometry).conform(found, rule, program, task.pointers, device)
        return _located(task, choice, state, grad)


def _located(task: Task, choice: Choice, state: State, grad: Tensor | None) -> Proposal:
    """The proposal, once its task knows where all its tensors lie."""
    tensors = task.tensors(state, task.pointers) | ({} if grad is None else {"grad": grad})
    task.spans = {name: span for name, x in tensors.items() if (span := span_of(x))}
    return Proposal(task, choice, state)


class _Decision(NamedTuple):
    """What `propose` found, without the tensors, to serve any parameter with the same `_basis`."""

    order: tuple[int, ...]
    program: Program
    choice: Choice
    sizes: dict[str, int]  # of the task's spans
    new_state: dict[str, Any]  # with a function that makes each tensor


class Proposer:
    """`propose`, which remembers what it decided for each arrangement of layouts and options."""

    def __init__(self) -> None:
        self._decisions: dict[Hashable, _Decision] = {}

    def __call__(
        self, slot: int, param: Tensor, grad: Tensor | None, options: GroupOptions, found: State
    ) -> Proposal:
        basis = _basis(param, grad, options, found)
        if known := self._decisions.get(basis):
            with (
                torch.inference_mode(False) if torch.is_inference_mode_enabled() else nullcontext()
            ):
                state = {key: x() if callable(x) else x for key, x in known.new_state.items()}
            state = state or dict(found)
            tensors: dict[str, Any] = state | {"weight": param, "grad": grad}
            spans = {x: ((at := tensors[x].data_ptr()), at + n) for x, n in known.sizes.items()}
            geometry = Geometry(param, param, known.order)
            task = Task(slot, geometry, options, known.program, grad is not None, spans)
            return Proposal(task, known.choice, state)

        task, choice, state = proposal = propose(slot, param, grad, options, found)
        if len(self._decisions) > MOST_REMEMBERED:
            self._decisions.clear()
        sizes = {name: stop - start for name, (start, stop) in task.spans.items()}
        decision = _Decision(task.geometry.order, task.program, choice, sizes, {})
        if basis and (settled := _basis(param, grad, options, state)):
            self._decisions[settled] = decision
            if not (found or any(x.starts_at_weight for x in options.rule.buffers.values())):
                self._decisions[basis] = decision._replace(new_state=_blanks(state, task.program))
        return proposal


def _blanks(state: State, program: Program) -> dict[str, Any]:
    """Fresh state, with a maker in place of each tensor."""
    blanks = dict(state)
    for key, x in state.items():
        if isinstance(x, Tensor) and not x.dim():
            start = program.scalars[key].start if key in program.scalars else 0.0
            blanks[key] = partial(_number, start, x.dtype, x.device, type(x))
        elif isinstance(x, Tensor):
            blanks[key] = partial(_zeros, x.shape, x.stride(), x.dtype, x.device)
    return blanks


def _number(value: float, dtype: torch.dtype, device: torch.device, kind: type[Tensor]) -> Tensor:
    number = torch.scalar_tensor(value, dtype=dtype, device=device)
    number.__class__ = kind
    return number


def _zeros(
    shape: torch.Size, stride: tuple[int, ...], dtype: torch.dtype, device: torch.device
) -> Tensor:
    return torch.empty_strided(shape, stride, dtype=dtype, device=device).zero_()


def _basis(param: Tensor, grad: Tensor | None, options: GroupOptions, state: State) -> Hashable:
    """All that `propose` looks at, or None where that is more than plain tensors' layouts."""
    basis = [options.signature_key, torch.get_default_dtype(), type(param), *state]
    basis += [(slot, x.dtype, x.device) for slot, x in options.on_device.items()]
    for x in (param, grad, *state.values()):
        if not isinstance(x, Tensor):
            basis.append(x if isinstance(x, str) else type(x))
        elif is_ordinary(x) and fits_storage(x):
            basis += x.shape, x.stride(), x.dtype, x.device
        else:
            return None
    return tuple(basis)


def is_averaged(param: Tensor, group: Group) -> bool:
    return (
        group["ema_decay"] is not None
        and (param.is_floating_point() or param.is_complex())
        and not is_lazy(param)
    )


@contextmanager
def naming(group: Group, param: Tensor) -> Iterator[None]:
    """Say in any error which parameter it is about."""
    try:
        yield
    except (RuntimeError, ValueError, TypeError) as error:
        place = next(i for i, other in enumerate(group["params"]) if other is param)
        names = group.get("param_names", ())
        name = repr(names[place]) if place < len(names) else f"{place} of its group"
        shape = "no shape yet" if is_lazy(param) else f"shape {tuple(param.shape)}"
        error.args = (f"parameter {name}, of {shape}: {error}",)
        raise


def _check(geometry: Geometry, grad: Tensor | None, options: GroupOptions) -> None:
    weight = geometry.local
    if weight.layout != torch.strided:
        raise TypeError("sparse parameters cannot be optimized")
    dims = zip(weight.shape, weight.stride(), strict=True)
    if weight.numel() and any(size > 1 and stride == 0 for size, stride in dims):
        raise MismatchError("several of its elements are one place in memory; clone it first")
    for name, tensor in (("its", weight), ("its gradient's", grad)):
        if tensor is not None and is_ordinary(tensor) and not fits_storage(tensor):
            raise MismatchError(f"{name} memory has been freed or resized")
    if grad is None:
        return
    if (grad.shape, grad.device) != (weight.shape, weight.device):
        raise MismatchError(
            f"it is on {weight.device}, and its gradient, of shape {tuple(grad.shape)}, "
            f"is on {grad.device}"
        )
    if grad.is_complex() != weight.is_complex() or grad.dtype.to_real() not in NAMES:
        raise MismatchError(f"it is {weight.dtype}, but its gradient is {grad.dtype}")
    twin = options.algorithm.twin
    if grad.layout != torch.strided and twin and twin is not torch.optim.SGD:
        raise RuntimeError(
            f"{twin.__name__} does not support sparse gradients, please consider SparseAdam instead"
        )
