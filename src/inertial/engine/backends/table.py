"""The table through which compiled kernels reach tensors: a row of 64-bit integers for each."""

from functools import cache

from inertial.engine.backends.sweep import Job, Workspace
from inertial.engine.params import span_of
from inertial.engine.tracing import BLOCK, COEFFICIENTS, OPTIONS, SUMS, TOTALS, Kernel

# Every row starts with these. "size" and "row_length" count elements; the rest of the row, from
# "grad" on, is addresses.
FIELDS = (
    "size",
    "row_length",
    "key",
    "first",
    "grad",
    "weight",
    OPTIONS,
    COEFFICIENTS,
    TOTALS,
    SUMS,
)
SIZE, ROW_LENGTH, _, _, GRAD, WEIGHT, OPTIONS_AT, COEFFICIENTS_AT, _, SUMS_AT = range(len(FIELDS))
_NOWHERE = 0, 0  # the span of a tensor with no elements


@cache
def columns(kernel: Kernel) -> tuple[str, ...]:
    return tuple(dict.fromkeys([*FIELDS, *kernel.pointers]))


def make_row(job: Job, workspace: Workspace) -> list[int]:
    """A job's row, in which backends set the gradient, weight, options and coefficients."""
    task, geometry = job.task, job.task.geometry
    spans = (
        task.spans | {x: span_of(y) or _NOWHERE for x, y in job.scratch.items()}
        if job.scratch
        else task.spans
    )
    return [
        *(geometry.local.numel(), geometry.row_length, *geometry.fields.values(), 0, 0, 0, 0),
        *workspace.cell_addresses(task.slot),
        *[spans.get(name, _NOWHERE)[0] for name in columns(job.stage.kernel)[len(FIELDS) :]],
    ]


def units(kernel: Kernel, row: list[int]) -> int:
    """The length of a sweep. It counts blocks if the kernel has any, and otherwise elements."""
    size, row_length = row[SIZE], row[ROW_LENGTH]
    return size // row_length * -(-row_length // BLOCK) if size and kernel.blocked else size
