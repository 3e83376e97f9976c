"""The table through which compiled kernels reach tensors: a row of 64-bit integers for each."""

from functools import cache

from inertial.engine.backends.sweep import Job, Workspace
from inertial.engine.params import States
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


@cache
def columns(kernel: Kernel) -> tuple[str, ...]:
    return tuple(dict.fromkeys([*FIELDS, *kernel.pointers]))


def make_row(job: Job, states: States, workspace: Workspace) -> list[int]:
    """A job's row, in which backends set the gradient, weight, options and coefficients."""
    geometry, tensors, sums = job.task.geometry, job.tensors(states), workspace.sums
    return [
        *(geometry.local.numel(), geometry.row_length, *geometry.fields.values(), 0, 0, 0, 0),
        *(workspace.totals.data_ptr(), sums.data_ptr() + 8 * job.task.slot * sums.shape[1]),
        *[tensors[name].data_ptr() for name in columns(job.stage.kernel)[len(FIELDS) :]],
    ]


def units(kernel: Kernel, row: list[int]) -> int:
    """The length of a sweep. It counts blocks if the kernel has any, and otherwise elements."""
    size, row_length = row[SIZE], row[ROW_LENGTH]
    return size // row_length * -(-row_length // BLOCK) if size and kernel.blocked else size
