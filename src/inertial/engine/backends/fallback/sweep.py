"""The "torch" backend: a kernel as ordinary torch operations, on any device and any layout."""

from collections import defaultdict
from collections.abc import Hashable, Iterable, Iterator
from itertools import accumulate
from typing import Any

import numpy as np
import torch
from torch import Tensor

from inertial.engine import private
from inertial.engine.backends.fallback.interpreter import Values, interpreters, sent
from inertial.engine.backends.fallback.pieces import (
    Joined,
    Tensors,
    copy_all,
    field_values,
    integers,
    sizes_for,
    sweep_slices,
)
from inertial.engine.backends.queueing import refuse_capture
from inertial.engine.backends.sweep import Job, Share, Sweep, Workspace
from inertial.engine.params import Grads, States, has_float64, is_ordinary
from inertial.engine.tracing import (
    CLIP_SLOT,
    CLIPPING,
    COEFFICIENTS,
    OPTIONS,
    SUMS,
    TOTALS,
    Cut,
    Op,
)


class InterpretedSweep(Sweep):
    """Makes its batches at the first run, and again whenever other parameters have gradients."""

    def __init__(self, workspace: Workspace) -> None:
        super().__init__(workspace)
        self.jobs: dict[tuple[int, bool], Job] = {}
        self._present = b""

    def add(self, jobs: list[Job]) -> None:
        self.jobs |= {(job.task.slot, job.stage.idle): job for job in jobs}
        self._present = b""

    def run(self, grads: Grads, states: States) -> Share:
        if (present := bytes([x is not None for x in grads])) != self._present:
            self._active = [x for key, x in sorted(self.jobs.items()) if present[key[0]] != key[1]]
            self._batches: list[_Batch] | None = None
            self._present = present
        if not self._active:
            return []
        with torch.no_grad(), np.errstate(all="ignore"):
            weight, turn = self._active[0].task.geometry.local, self._active[0].stage.turn
            if turn == CLIPPING and not weight.is_cpu:
                return _sum_squares([grads[job.task.slot] for job in self._active], weight.device)
            if self._batches is None:
                self._batches = self._make_batches(grads, states)
            shares = [x for batch in self._batches if (x := batch.run(grads, states)) is not None]
        return sum(shares[1:], shares[0]) if turn.cut is Cut.GLOBAL_SUM else []

    def _make_batches(self, grads: Grads, states: States) -> list["_Batch"]:
        refuse_capture()
        alike: dict[Hashable, list[Job]] = defaultdict(list)
        for job in self._active:  # tasks that share memory go one by one, in order
            alike[job.task if job.task.shares_memory else (job.stage, job.task.options)].append(job)
        room: dict[Any, Tensor] = {}
        with torch.inference_mode(False):
            return [_Batch(jobs, self.workspace, grads, states, room) for jobs in alike.values()]


class _Batch:
    """Jobs with one stage and one group. Their coefficients are worked out together."""

    def __init__(
        self,
        jobs: list[Job],
        workspace: Workspace,
        grads: Grads,
        states: States,
        room: dict[Any, Tensor],
    ) -> None:
        self._workspace, self._stage, self._options = workspace, jobs[0].stage, jobs[0].task.options
        self._skips = workspace.is_remote and jobs[0].task.program.clips
        kernel, sizes = self._stage.kernel, sizes_for(jobs[0].task.geometry.local)
        by_width: dict[int, list[Job]] = defaultdict(list)
        alone = []
        for job in jobs:
            geometry = job.task.geometry
            is_small = 0 < geometry.local.numel() <= sizes.largest_joined
            if is_small and all(map(_is_plain, _tensors(job, grads, states).values())):
                by_width[geometry.row_length if kernel.blocked else 1].append(job)
            else:
                alone.append(job)
        groups = [x for small in by_width.values() for x in in_portions(small, sizes.piece)]
        alone += [group[0] for group in groups if len(group) == 1]
        groups = [group for group in groups if len(group) > 1]
        self._jobs = [job for group in groups for job in group] + alone
        self._joined = [
            Joined(
                kernel,
                [job.task.geometry for job in group],
                _tensors(group[0], grads, states),
                room,
            )
            for group in groups
        ]
        self._device = workspace.totals.device
        self._fields = field_values([job.task.geometry for job in self._jobs], self._device)
        self._slots = integers([job.task.slot for job in self._jobs], self._device)
        joined_memory = (tensor for joined in self._joined for tensor in joined.memory)
        workspace.keeper.add(self._slots, *self._fields.values(), *joined_memory)

    def run(self, grads: Grads, states: States) -> Tensor | None:
        stage, workspace = self._stage, self._workspace
        members: list[Tensors] = [_tensors(job, grads, states) for job in self._jobs]
        skip = workspace.totals[CLIP_SLOT].isnan() if self._skips else None
        coefficients = self._prepare(members, skip)
        sums = (
            workspace.totals.new_zeros(len(members), stage.sum_count) if stage.sum_count else None
        )
        start = 0
        for joined in self._joined:
            stop = start + len(joined.lengths)
            own = {key: x[start:stop] if x.dim() else x for key, x in coefficients.items()}
            for slot, value in joined.sweep(members[start:stop], own, skip).items():
                assert sums is not None
                lengths = joined.lengths if stage.turn.cut is Cut.TENSOR_SUM else [value.numel()]
                sums[start : start + len(lengths), slot] = _add_up(value, lengths, self._device)
            start = stop
        for at in range(start, len(members)):
            task = self._jobs[at].task
            own = {key: x[at] if x.dim() else x for key, x in coefficients.items()}
            for values in sweep_slices(
                stage.kernel, task.geometry, members[at], own, skip, task.shares_memory
            ):
                for slot, value in values.items():
                    assert sums is not None
                    sums[at : at + 1, slot] += _add_up(value, [value.numel()], self._device)
        if sums is not None and stage.turn.cut is Cut.TENSOR_SUM:
            workspace.sums[self._slots, stage.slots.start : stage.slots.stop] = sums
        return None if sums is None else sums.sum(dim=0)

    def _prepare(self, members: list[Tensors], skip: Tensor | None) -> Values:
        """Advance the counts. Returns each coefficient, for all the members or for each."""
        prepare = interpreters(self._stage.kernel)[0]
        inputs = {op.detail: self._read(op, members) for op in prepare.inputs}
        results = prepare.run(inputs)
        for key in [key for key in results if key[0] != COEFFICIENTS]:
            value, targets = sent(results.pop(key), self._device), [x[key[0]] for x in members]
            if skip is not None:
                value = torch.where(skip, torch.stack(targets), value)
            copy_all(targets, value.unbind() if value.dim() else [value] * len(targets))
        return results

    def _read(self, op: Op, members: list[Tensors]) -> Tensor:
        if op.name == "field":
            return self._fields[op.detail]
        name, slot = op.detail
        if name == OPTIONS:
            return self._options.as_tensor(slot, self._device)
        if name == TOTALS:
            return self._workspace.totals[slot]
        if name == SUMS:
            return self._workspace.sums[self._slots, slot]
        counts = [tensors[name] for tensors in members]
        if (
            not self._workspace.is_remote
            and counts[0].is_cpu
            and len({*map(Tensor.item, counts)}) == 1
        ):
            return counts[0]
        return torch.stack(counts).to(self._device)


def _tensors(job: Job, grads: Grads, states: States) -> Tensors:
    tensors = job.tensors(states)
    if (grad := grads[job.task.slot]) is not None:
        tensors["grad"] = grad if grad.layout == torch.strided else grad.to_dense()
    return tensors


def _is_plain(tensor: Tensor) -> bool:
    return is_ordinary(tensor) and not tensor.is_complex()


def _add_up(value: Tensor, lengths: list[int], device: torch.device) -> Tensor:
    """The sum of each stretch. Unlike torch's, NumPy's is the same for any thread count."""
    if type(value) is Tensor and value.is_cpu:
        starts = [0, *accumulate(lengths[:-1])]
        return torch.from_numpy(np.add.reduceat(value.numpy().reshape(-1), starts))
    return torch.stack([part.sum() for part in value.reshape(-1).split(lengths)]).to(device)


def _sum_squares(grads: list[Any], device: torch.device) -> Tensor:
    """The clipping stage in one pass and a few launches, where the interpreter would take three."""
    norms_of = private.need("foreach_norm", "clipping without Triton")
    wide = torch.float64 if has_float64(device) else torch.float32
    by_dtype = defaultdict(list)
    for grad in map(Tensor.to_dense, grads):
        by_dtype[grad.dtype].append(grad.abs() if grad.is_complex() else grad)
    norms = [norm for alike in by_dtype.values() for norm in norms_of(alike, 2, wide)]
    return torch.stack(norms).square().sum(dim=0, keepdim=True)


def in_portions(jobs: Iterable[Job], most: int) -> Iterator[list[Job]]:
    """The jobs in order, up to `most` elements at a time, unless one has more."""
    portion: list[Job] = []
    size = 0
    for job in jobs:
        if portion and size + job.task.geometry.local.numel() > most:
            yield portion
            portion, size = [], 0
        portion.append(job)
        size += job.task.geometry.local.numel()
    if portion:
        yield portion
