"""Checks one parameter with its gradient and state, and makes a task of it."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor
from torch.nn.parameter import is_lazy

from inertial.engine import precision
from inertial.engine.choice import choose
from inertial.engine.formats import NAMES, Weights
from inertial.engine.options import Group, GroupOptions
from inertial.engine.program import build
from inertial.engine.site import Site, fits_storage, is_ordinary
from inertial.engine.state import Conformer, MismatchError, State, after_hand_edits
from inertial.engine.task import Algorithm, Choice, Task
from inertial.engine.torch_backend import as_torch_keeps


def make_task(
    algorithm: Algorithm,
    slot: int,
    param: Tensor,
    grad: Tensor | None,
    options: GroupOptions,
    found: State,
) -> Task:
    site, group, rule = Site.of(param), options.group, algorithm.rule_of(options.group)
    _check(site, grad, algorithm)
    found = after_hand_edits(found, rule)
    formats = precision.choose(site, group, None if grad is None else grad.dtype)
    if grad is None and site.local.itemsize == 2 and not any("residual_" in key for key in found):
        formats = formats._replace(weights=Weights(site.local.dtype, 16))  # it is frozen
    program = build(rule, options.signature, formats)
    choice = choose(algorithm, site, grad, group, program, found)
    if choice.twin or choice.provisional:
        program = build(rule, options.signature, as_torch_keeps(formats))
    task = Task(slot, site, options, program, grad is not None, choice, dict(found))
    if not group.get("differentiable"):
        state = Conformer(site).conform(found, rule, program, task.pointers, _scalar_device(task))
        if not (choice.twin and grad is not None and grad.layout != torch.strided):
            task.state = state
        elif group["weight_decay"] or not all(
            getattr(x, "is_sparse", False) for x in found.values()
        ):
            task.state, task.choice = state, Choice("torch", "only its gradient is sparse")
    return task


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


def _check(site: Site, grad: Tensor | None, algorithm: Algorithm) -> None:
    weight = site.local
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
    if grad.layout != torch.strided and algorithm.twin not in (None, torch.optim.SGD):
        raise RuntimeError(
            "Adam does not support sparse gradients, please consider SparseAdam instead"
        )


def _scalar_device(task: Task) -> torch.device:
    """Counts stay on the host, where arithmetic on them is cheap, unless the device needs them."""
    device, choice = task.site.local.device, task.choice
    needed = (
        choice.backend == "triton"
        or choice.twin == "fused"
        or task.options.group.get("capturable")
        or (device.type == "cuda" and not choice.twin)  # a CUDA graph would freeze host counts
    )
    return device if needed else torch.device("cpu")
