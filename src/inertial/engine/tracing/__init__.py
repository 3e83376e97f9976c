"""Turns a rule's arithmetic into lists of typed operations.

`trace` records the arithmetic, `stages` cuts it where it looks across weights, and `kernel`
flattens each piece. `options` says which of a group's values shape the result.
"""

from inertial.engine.tracing.kernel import BLOCK, COEFFICIENTS, Kernel, Op, Ops, assemble
from inertial.engine.tracing.options import (
    OPTIONS,
    Algorithm,
    Group,
    GroupOptions,
    Signature,
    trace_options,
)
from inertial.engine.tracing.stages import (
    CLIP_SLOT,
    CLIPPING,
    FINAL,
    SUMS,
    TOTALS,
    Cut,
    Stage,
    Turn,
    split,
    stack_name,
)
from inertial.engine.tracing.trace import (
    COMPARISONS,
    Scope,
    Traced,
    apply,
    block_max,
    clamp,
    constant,
    field,
    lift,
    load,
    pointers,
    position,
    store,
    where,
)

__all__ = [
    "BLOCK",
    "CLIPPING",
    "CLIP_SLOT",
    "COEFFICIENTS",
    "COMPARISONS",
    "FINAL",
    "OPTIONS",
    "SUMS",
    "TOTALS",
    "Algorithm",
    "Cut",
    "Group",
    "GroupOptions",
    "Kernel",
    "Op",
    "Ops",
    "Scope",
    "Signature",
    "Stage",
    "Traced",
    "Turn",
    "apply",
    "assemble",
    "block_max",
    "clamp",
    "constant",
    "field",
    "lift",
    "load",
    "pointers",
    "position",
    "split",
    "stack_name",
    "store",
    "trace_options",
    "where",
]
