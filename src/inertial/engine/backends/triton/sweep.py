"""The "triton" backend: two launches for each kind of kernel, however many tensors it serves."""

from collections import defaultdict
from collections.abc import Callable
from functools import cache, partial
from importlib import import_module
from typing import Any

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from inertial.engine.backends import table
from inertial.engine.backends.sweep import Job, Share, Sweep, Workspace
from inertial.engine.backends.table import COEFFICIENTS_AT, GRAD, OPTIONS_AT, SUMS_AT, WEIGHT
from inertial.engine.backends.triton.source import Source, print_fold, print_prepare, print_sweep
from inertial.engine.backends.triton.uploads import Inbox
from inertial.engine.params import Grads, States
from inertial.engine.tracing import CLIPPING, Cut, Stage

Launch = Callable[..., object]


@cache
def compiler() -> Any:
    """The one module that imports Triton, which takes a while and may be missing."""
    return import_module("inertial.engine.backends.triton.compiler")


class TritonSweep(Sweep):
    """Each program leaves partial sums, and one more launch adds them up in a fixed order."""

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
        kinds: dict[tuple[Source, Source], list[tuple[Job, list[int]]]] = defaultdict(list)
        for _, (job, row) in sorted(self._rows.items()):
            kinds[print_prepare(job.stage), print_sweep(job.stage)].append((job, row))
        self._plan_launches(list(kinds.values()))

    def run(self, grads: Grads, states: States) -> Share:
        self._launch([*self._sweeps, *self._folds])
        return self._share if len(self._share) else []

    def clip(self, tally: Tensor) -> None:
        self._launch([*self._sweeps, partial(self._clip, tally)])

    def _launch(self, launches: list[Launch]) -> None:
        with self._inbox.current_device():
            for launch in launches:
                launch()

    def _plan_launches(self, kinds: list[list[tuple[Job, list[int]]]]) -> None:
        place = self._inbox.place
        stages = [members[0][0].stage for members in kinds]
        tables = [np.array([row for _, row in members]) for members in kinds]
        programs = [
            -(-x[:, -1] // print_sweep(stage).share)
            for x, stage in zip(tables, stages, strict=True)
        ]
        sizes = [int(x.sum()) * stage.sum_count for x, stage in zip(programs, stages, strict=True)]
        partials = place(np.zeros(sum(sizes) + 1))
        is_global = stages[0].turn.cut is Cut.GLOBAL_SUM
        self._share = place(np.zeros(stages[0].sum_count if is_global else 0))
        self._sweeps: list[Launch] = []
        self._coefficients: list[Tensor] = []
        folds: list[
            tuple[int, ...]
        ] = []  # the first partial sum, their number and stride, the result
        for members, stage, rows, counts, own in zip(
            kinds, stages, tables, programs, partials.split([*sizes, 1]), strict=False
        ):
            firsts = counts.cumsum() - counts
            self._plan_kind(
                stage, np.column_stack([rows, firsts]), counts, own if len(own) else partials
            )
            width, start = stage.sum_count, own.data_ptr()
            for (job, row), first, count in zip(members, firsts, counts, strict=True):
                slots = job.stage.slots if stage.turn.cut is Cut.TENSOR_SUM else ()
                folds += [
                    (start + 8 * (first * width + at), count, width, row[SUMS_AT] + 8 * slot)
                    for at, slot in enumerate(slots)
                ]
        width, start = len(self._share), partials.data_ptr()
        folds += [
            (start + 8 * at, sum(sizes) // width, width, self._share.data_ptr() + 8 * at)
            for at in range(width)
        ]

        self._folds = []
        if folds:
            self._folds.append(
                partial(self._bind(print_fold(), len(folds), np.array(folds)), partials)
            )
        if stages[0].turn == CLIPPING:
            limit = self._inbox.option_address(kinds[0][0][0].task.options, "max_grad_norm")
            row = [*folds[0][:3], self.workspace.totals.data_ptr(), limit]
            self._clip = self._bind(print_fold(clips=True), 1, np.array([row]))

    def _plan_kind(
        self, stage: Stage, rows: NDArray[np.int64], counts: NDArray[np.int64], partials: Tensor
    ) -> None:
        """`counts` has the number of programs that sweep each row."""
        numbers, slots = np.arange(len(rows), dtype=np.int32), stage.kernel.coefficient_count
        self._coefficients.append(self._inbox.place(np.zeros((len(rows), slots))))
        rows[:, COEFFICIENTS_AT] = self._coefficients[-1].data_ptr() + 8 * slots * np.arange(
            len(rows)
        )
        placed = self._inbox.place(rows)
        if stage.kernel.prepare:
            prepare = print_prepare(stage)
            padded = np.pad(numbers, (0, -len(rows) % prepare.share), constant_values=-1)
            self._sweeps.append(
                partial(self._bind(prepare, len(padded) // prepare.share, placed, padded), partials)
            )
        if counts.any():
            self._sweeps.append(
                partial(
                    self._bind(
                        print_sweep(stage), int(counts.sum()), placed, numbers.repeat(counts)
                    ),
                    partials,
                )
            )

    def _bind(
        self,
        source: Source,
        programs: int,
        rows: Tensor | NDArray[np.int64],
        owners: NDArray[np.int32] | None = None,
    ) -> Launch:
        """A launch that lacks only its last argument. It looks up the current stream each time."""
        place = self._inbox.place
        launch = compiler().load(source, self._inbox.device)[programs, 1, 1]
        owners = np.zeros(1, np.int32) if owners is None else owners
        return partial(launch, rows if isinstance(rows, Tensor) else place(rows), place(owners))
