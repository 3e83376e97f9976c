"""Tries each Triton kernel on the user's own card before it touches real weights.

It runs on scratch tensors with guard zones around them, beside the "torch" backend on the CPU.
"""

import math
from functools import cache

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from inertial.engine.backends.fallback import InterpretedSweep
from inertial.engine.backends.queueing import refuse_capture
from inertial.engine.backends.sweep import Addresses, Job, Sweep, Workspace, clip_factor
from inertial.engine.backends.triton.source import Source, print_prepare, print_sweep
from inertial.engine.backends.triton.sweep import TritonSweep, compiler
from inertial.engine.params import Geometry, Task
from inertial.engine.programs import Program
from inertial.engine.tracing import (
    BLOCK,
    CLIP_SLOT,
    CLIPPING,
    COEFFICIENTS,
    OPTIONS,
    SUMS,
    TOTALS,
    Cut,
    GroupOptions,
    Scope,
    Stage,
)

GUARD = 64  # elements on each side of a tensor
# Rows, their length, and the elements by which the tensors are off their alignment. The second
# has a whole tile and a ragged tail. The last is one that the kernel must leave alone.
_TENSORS = ((2, BLOCK, 0), (1, 1027, 0), (2, 37, 1), (1, 4, 0))
_CPU = torch.device("cpu")

_verdicts: dict[tuple[Source, Source, torch.device], str | None] = {}


def triton_obstacle(program: Program, options: GroupOptions, device: torch.device) -> str | None:
    """Why Triton cannot run this program on the device, or None if it has shown that it can."""
    if device.type not in ("cuda", "cpu"):
        return f"it is on {device.type}"
    if failure := _import_failure():
        return failure
    if device.type == "cpu" and not compiler().is_interpreting():
        return "it is on cpu, where Triton runs only under TRITON_INTERPRET=1"
    if device.type == "cuda" and compiler().is_interpreting():
        return "it is on cuda, which Triton cannot reach under TRITON_INTERPRET=1"
    for stage in filter(None, (*program.stages, program.idle)):
        key = print_prepare(stage), print_sweep(stage), device
        if key not in _verdicts:
            refuse_capture()
            _verdicts[key] = _try(program, stage, options, device)
        if _verdicts[key]:
            return _verdicts[key]
    return None


@cache
def _import_failure() -> str | None:
    try:
        compiler()
    except Exception as error:  # a broken install raises all sorts
        return f"Triton cannot be imported ({error})"
    return None


def _try(program: Program, stage: Stage, options: GroupOptions, device: torch.device) -> str | None:
    """What went wrong in one stage's trial, or None."""
    # Numbers of our own: with the user's, such as a rate of 0, a wrong kernel might look right.
    options = options.with_numbers(np.linspace(0.3, 0.9, len(options.numbers)))
    expected = _outcome(InterpretedSweep, program, stage, options, _CPU)
    try:
        found = _outcome(TritonSweep, program, stage, options, device)
    except Exception as error:  # from Triton, ptxas, the C compiler or the driver
        return f"Triton cannot compile or run its kernel ({type(error).__name__}: {error})"
    for name, values in expected.items():
        # A GPU's `pow` and the order of a sum may differ in the last bits of a float64.
        tolerance = {torch.float64: 1e-11, torch.float32: 1e-6}.get(values.dtype, 0)
        if not torch.allclose(found[name], values, tolerance, tolerance, equal_nan=True):
            return f"Triton's kernel gave a wrong {name!r} in a trial on {device}"
    return None


def _outcome(
    kind: type[Sweep], program: Program, stage: Stage, options: GroupOptions, device: torch.device
) -> dict[str, Tensor]:
    """All the memory that one run of the stage could have changed, guard zones included."""
    memory, tensors = _scratch(stage, device)
    addresses = Addresses.blank(len(_TENSORS))
    counts = program.cells_for(Cut.GLOBAL_SUM), program.cells_for(Cut.TENSOR_SUM)
    workspace = Workspace(tensors[0]["weight"], [options], addresses, *counts)
    workspace.totals.fill_(0.75)
    workspace.sums[:-1] = 1.5  # the last tensor's sums mean nothing, and may be set to 0
    jobs, grads = [], []
    for slot, own in enumerate(tensors):
        weight, has_grad = own.pop("weight"), stage.idle == (own is tensors[-1])
        grads.append(own["grad"] if has_grad else None)
        addresses.grads[slot] = has_grad * own.pop("grad").data_ptr()
        addresses.weights[slot] = weight.data_ptr()
        task = Task(slot, Geometry(weight, weight, (0, 1), first=slot), options, program, True)
        jobs.append(Job(task, stage, own))  # as scratch, its state needs no dict
    sweep = kind(workspace)
    sweep.add(jobs)
    for start in workspace.on_start.values():
        start()
    share = torch.as_tensor(sweep.run(grads, {}), dtype=torch.float64, device=device)
    if stage.turn == CLIPPING:
        memory["norm"] = tally = workspace.totals.new_zeros(2)
        if sweep.clips_by_itself:
            sweep.clip(tally)
        else:
            tally[0] = share[0].sqrt()
            limit = options.numbers[options.slot_of("max_grad_norm")].item()
            workspace.totals[CLIP_SLOT] = clip_factor(tally[0], limit)
    memory |= {"sum": share, SUMS: workspace.sums, TOTALS: workspace.totals}
    return {name: values.cpu() for name, values in memory.items()}


def _scratch(
    stage: Stage, device: torch.device
) -> tuple[dict[str, Tensor], list[dict[str, Tensor]]]:
    """One block of memory for each name that the stage uses, and each trial tensor's part of it."""
    kernel = stage.kernel
    uses = dict.fromkeys(("weight", "grad"), (torch.float32, Scope.ELEMENT))
    uses |= {
        op.detail[0]: (op.dtype, op.scope)
        for op in kernel.prepare + kernel.update
        if op.name in ("load", "store")
        and op.detail[0] not in (OPTIONS, COEFFICIENTS, TOTALS, SUMS)
    }
    room = sum(-(-(rows * length + off) // GUARD) + 1 for rows, length, off in _TENSORS) + 1
    random = np.random.default_rng(0)  # not torch's generator, which belongs to the user
    memory: dict[str, Tensor] = {}
    tensors: list[dict[str, Tensor]] = [{} for _ in _TENSORS]
    for name, (dtype, scope) in uses.items():
        memory[name] = _values(name, dtype, random.random(room * GUARD)).to(device)
        start = GUARD
        for own, (rows, length, off) in zip(tensors, _TENSORS, strict=True):
            shape = [(), (rows, -(-length // BLOCK)), (rows, length)][scope]
            own[name] = memory[name][start + off : start + off + math.prod(shape)].view(shape)
            start += GUARD * (-(-(rows * length + off) // GUARD) + 1)
    return memory, tensors


def _values(name: str, dtype: torch.dtype, uniform: NDArray[np.float64]) -> Tensor:
    """Numbers that make sense in any format. Only weights and gradients take both signs."""
    is_signed = name in ("weight", "grad")
    if name == "step":
        values = np.ceil(20 * uniform)
    elif dtype == torch.int16:  # the bits of a modest number, both as bfloat16 and as float16
        values = 0x3D00 + np.floor(0x200 * uniform)
        values -= 0x8000 * (values % 2) * is_signed
    elif dtype == torch.int8:
        values = np.floor(64 * uniform)
    else:
        values = 2 * uniform - 1 if is_signed else 0.1 + 0.8 * uniform
    return torch.from_numpy(values).to(dtype)
