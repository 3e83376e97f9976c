"""The "triton" backend: two launches for each kind of kernel, however many tensors it serves.

A launch runs many *programs*, as Triton calls them, each on one tile of one tensor. For a sum, each
program leaves a partial sum, and one more launch *folds* those together in a fixed order.
"""

from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import cache, partial
from importlib import import_module
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from inertial.engine.backends import table
from inertial.engine.backends.sweep import Job, Share, Sweep, Workspace
from inertial.engine.backends.table import COEFFICIENTS_AT, GRAD, OPTIONS_AT, SUMS_AT, WEIGHT
from inertial.engine.backends.triton.source import Source, print_fold, print_prepare, print_sweep
from inertial.engine.backends.triton.uploads import Inbox
from inertial.engine.params import Grads, States
from inertial.engine.tracing import CLIPPING, Cut, Turn

Launch = Callable[..., object]


@cache
def compiler() -> Any:
    """The one module that imports Triton, which takes a while and may be missing."""
    return import_module("inertial.engine.backends.triton.compiler")


class _Fold(NamedTuple):
    """One sum, of `terms` float64s that lie `stride` apart. `first` and `target` are addresses."""

    first: int
    terms: int
    stride: int
    target: int


class _Kind:
    """Jobs whose stages print the same source, so that they can share their launches.

    Attributes:
        rows: Their table.
        programs: For each row, how many programs sweep it.
        firsts: For each row, the number of the first of those.
        partial_count: How many partial sums all the programs leave.
    """

    def __init__(self, members: list[tuple[Job, list[int]]]) -> None:
        self.jobs, self.stage = [job for job, _ in members], members[0][0].stage
        rows = np.array([row for _, row in members])
        self.programs = -(-rows[:, -1] // print_sweep(self.stage).share)
        self.firsts = self.programs.cumsum() - self.programs
        self.rows = np.column_stack([rows, self.firsts])
        self.partial_count = int(self.programs.sum()) * self.stage.sum_count

    def tensor_folds(self, partials: int) -> list[_Fold]:
        """One for each sum of each tensor, given the address of this kind's partial sums."""
        width = self.stage.sum_count
        return [
            _Fold(partials + 8 * (first * width + at), count, width, row[SUMS_AT] + 8 * slot)
            for job, row, first, count in zip(
                self.jobs, self.rows, self.firsts, self.programs, strict=True
            )
            for at, slot in enumerate(job.stage.slots)
        ]


class TritonSweep(Sweep):
    clips_by_itself = True

    def __init__(self, workspace: Workspace) -> None:
        super().__init__(workspace)
        self._rows: dict[tuple[int, bool], tuple[Job, list[int]]] = {}

    def add(self, jobs: list[Job]) -> None:
        self._inbox = inbox = Inbox.of(self.workspace, jobs[0].task.geometry.local.device)
        for job in jobs:
            row = table.make_row(job, self.workspace)
            row[GRAD], row[WEIGHT], row[OPTIONS_AT] = inbox.addresses(job.task)
            row.append(table.units(job.stage.kernel, row))
            self._rows[job.task.slot, job.stage.idle] = job, row
        # Stages that differ only in their group's numbers print the same source.
        alike: dict[tuple[Source, Source], list[tuple[Job, list[int]]]] = defaultdict(list)
        for _, (job, row) in sorted(self._rows.items()):
            alike[print_prepare(job.stage), print_sweep(job.stage)].append((job, row))
        self._plan_launches([*map(_Kind, alike.values())], jobs[0].stage.turn)

    def run(self, grads: Grads, states: States) -> Share:
        self._launch([*self._sweeps, *self._folds])
        return self._share

    def clip(self, tally: Tensor) -> None:
        self._launch([*self._sweeps, partial(self._clip, tally)])

    def _launch(self, launches: list[Launch]) -> None:
        with self._inbox.current_device():
            for launch in launches:
                launch()

    def _plan_launches(self, kinds: list[_Kind], turn: Turn) -> None:
        # The kinds' partial sums lie end to end. One spare cell gives every launch an address.
        total = sum(kind.partial_count for kind in kinds)
        partials = self._inbox.place(np.zeros(total + 1))
        self._coefficients: list[Tensor] = []
        self._sweeps: list[Launch] = []
        self._share: Share = []
        folds, rest = [], partials
        for kind in kinds:
            self._sweeps += [partial(launch, rest) for launch in self._launches_for(kind)]
            if turn.cut is Cut.TENSOR_SUM:
                folds += kind.tensor_folds(rest.data_ptr())
            rest = rest[kind.partial_count :]

        if turn.cut is Cut.GLOBAL_SUM:  # all kinds take the same sums, so one fold spans them
            width = kinds[0].stage.sum_count
            self._share = self._inbox.place(np.zeros(width))
            first, terms, target = partials.data_ptr(), total // width, self._share.data_ptr()
            folds = [_Fold(first + 8 * at, terms, width, target + 8 * at) for at in range(width)]
        self._folds = [partial(self._bind_folds(folds), partials)] if folds else []
        if turn == CLIPPING:
            limit = self._inbox.option_address(kinds[0].jobs[0].task.options, "max_grad_norm")
            to_factor = folds[0]._replace(target=self.workspace.totals.data_ptr())
            self._clip = self._bind_folds([(*to_factor, limit)], clips=True)

    def _launches_for(self, kind: _Kind) -> list[Launch]:
        """One that works out the coefficients and one that sweeps, where there is work for each."""
        stage, count = kind.stage, len(kind.rows)
        numbers, width = np.arange(count, dtype=np.int32), stage.kernel.coefficient_count
        self._coefficients.append(cells := self._inbox.place(np.zeros((count, width))))
        kind.rows[:, COEFFICIENTS_AT] = cells.data_ptr() + 8 * width * np.arange(count)
        rows, launches = self._inbox.place(kind.rows), []
        if stage.kernel.prepare:
            prepare = print_prepare(stage)
            owners = np.pad(numbers, (0, -count % prepare.share), constant_values=-1)
            launches.append(self._bind(prepare, len(owners) // prepare.share, rows, owners))
        if len(owners := numbers.repeat(kind.programs)):
            launches.append(self._bind(print_sweep(stage), len(owners), rows, owners))
        return launches

    def _bind_folds(self, folds: Sequence[tuple[int, ...]], clips: bool = False) -> Launch:
        rows, unused = self._inbox.place(np.array(folds)), np.zeros(1, np.int32)
        return self._bind(print_fold(clips), len(folds), rows, unused)

    def _bind(
        self, source: Source, programs: int, rows: Tensor, owners: NDArray[np.int32]
    ) -> Launch:
        """A launch that lacks only its last argument. It looks up the current stream each time."""
        launch = compiler().load(source, self._inbox.device)[programs, 1, 1]
        return partial(launch, rows, self._inbox.place(owners))
