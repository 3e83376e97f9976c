"""Which backend serves a parameter. Its number formats have been settled before."""

import warnings
from typing import NamedTuple

import torch
from torch import Tensor

from inertial.engine import native, private
from inertial.engine.backends.cpu import NumbaSweep
from inertial.engine.backends.fallback import FusedSweep, InterpretedSweep, TwinSweep
from inertial.engine.backends.sweep import Sweep
from inertial.engine.backends.triton import TritonSweep, triton_obstacle
from inertial.engine.params import Geometry, is_ordinary
from inertial.engine.programs import Program
from inertial.engine.tracing import Group, GroupOptions

BACKENDS = ("numba", "triton", "torch")
_ASKED = "it was asked for"

_warnings_given: list[str] = []


class Choice(NamedTuple):
    """The backend that updates a parameter, and why."""

    backend: str
    reason: str
    sweep: type[Sweep] = InterpretedSweep


def check_backend(backend: object) -> None:
    if backend is not None and backend not in BACKENDS:
        raise ValueError(f"Invalid backend: {backend!r}; it must be None or one of {BACKENDS}")


def check_differentiable(group: Group) -> None:
    for name in ("max_grad_norm", "ema_decay", "state_bits", "weight_bits"):
        if group[name] is not None:
            raise ValueError(f"differentiable=True runs torch's own step, which has no {name}")


def choose_backend(
    geometry: Geometry, grad: Tensor | None, options: GroupOptions, program: Program
) -> Choice:
    group, weight = options.group, geometry.local
    check_backend(asked := group["backend"])
    obstacle = _layout_obstacle(geometry, grad, group)
    twin = _twin(weight, grad, options, program, is_dense=obstacle is None)
    if asked == "torch":
        reason = _ASKED
    elif obstacle:
        reason = obstacle
    elif not asked and twin is FusedSweep and not (program.clips or program.idle):
        reason = "it is a plain step"
    elif asked == "triton" or (not asked and weight.is_cuda):
        if not (failure := triton_obstacle(program, options, weight.device)):
            return Choice("triton", _ASKED if asked else "it is a dense CUDA tensor", TritonSweep)
        reason = failure
        if not asked:
            _warn_once(reason)
    elif not weight.is_cpu:
        reason = f"it is on {weight.device.type}"
    elif options.on_device:
        reason = "it is on the CPU, and one of its options is not"
    elif not native.CAN_COMPILE:
        reason = "NUMBA_DISABLE_JIT is set"
    else:
        return Choice("numba", "it is a dense tensor on the CPU", NumbaSweep)
    refuse_if_asked(group, reason)
    if twin:
        mode = "fused" if twin is FusedSweep else "default"
        return Choice("torch", f"{reason}; torch's own {mode} step serves it", twin)
    return Choice("torch", reason)


def refuse_if_asked(group: Group, reason: str) -> None:
    """Raise if the group names a compiled backend, which is never quietly replaced."""
    if group["backend"] in ("numba", "triton"):
        raise RuntimeError(f"backend={group['backend']!r} cannot serve it, because {reason}")


def _twin(
    weight: Tensor, grad: Tensor | None, options: GroupOptions, program: Program, is_dense: bool
) -> type[Sweep] | None:
    """The way in which torch's own optimizer can do the work with the same result, if any."""
    group, kind, precision = options.group, options.algorithm.twin, program.precision
    if group.get("differentiable"):
        check_differentiable(group)
        return TwinSweep
    if kind is None or grad is None:
        return None
    if (
        weight.is_cpu
        and grad.layout == torch.strided
        and (group["backend"] or group.get("capturable"))
    ):
        return None  # the interpreter was asked for, or torch would refuse
    is_torchs_format = precision.state == precision.grad == precision.weights.dtype
    # torch would take our fresh buffer of zeros for one that has started.
    marks_start = any(x.assumed is not None for x in program.scalars.values())
    if not is_torchs_format or precision.state.itemsize == 2 or marks_start:
        return None
    fused_devices = private.find("fused_devices") or tuple
    readable = all(  # by the fused kernel, without waiting for the device
        x is group["lr"] and x.dtype == torch.float32 and x.device == weight.device
        for x in options.on_device.values()
    )
    if (
        is_dense
        and not weight.is_cpu
        and readable
        and issubclass(kind, (torch.optim.SGD, torch.optim.Adam))
        and weight.device.type in fused_devices()
        and precision.scalars == torch.float32
    ):
        return FusedSweep
    # torch's other steps would wait for options on the device, or refuse them.
    takes_options = group.get("capturable") or not options.on_device
    return TwinSweep if takes_options and not (program.idle or program.clips) else None


def _warn_once(reason: str) -> None:
    if not _warnings_given:
        _warnings_given.append(reason)
        warnings.warn(
            f"inertial is not using its fused GPU kernel, because {reason}. Ordinary torch "
            "operations give the same results, more slowly. optimizer.backends() says where",
            RuntimeWarning,
            stacklevel=2,
        )


def _layout_obstacle(geometry: Geometry, grad: Tensor | None, group: Group) -> str | None:
    """Why no compiled kernel can reach these tensors by their addresses, or None if one can."""
    if group.get("differentiable"):
        return "differentiable=True needs autograd"
    if geometry.local.is_complex():
        return "it is complex"
    for name, tensor in (("it", geometry.local), ("its gradient", grad)):
        if tensor is not None and not is_ordinary(tensor):
            return f"{name} is sparse, a lazy view or a tensor subclass"
    if not geometry.in_order(geometry.local):
        return "its elements are not packed together in memory"
    if grad is not None and not geometry.in_order(grad):
        return "its gradient is laid out differently in memory"
    return None
