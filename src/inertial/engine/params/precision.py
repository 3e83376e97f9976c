"""Which number formats a parameter gets."""

import torch

from inertial.engine.formats import NAMES, Precision, Weights
from inertial.engine.params.geometry import Geometry, has_float64
from inertial.engine.tracing import Group

SHORTEST_BLOCKED_ROW = 32  # in shorter rows the scales would eat the saving
_STATE_DTYPES = {32: torch.float32, 16: torch.bfloat16, 8: torch.int8}
STATE_BITS, WEIGHT_BITS = tuple(_STATE_DTYPES), (32, 24, 16)


def choose_precision(
    geometry: Geometry, group: Group, grad_dtype: torch.dtype | None = None
) -> Precision:
    """The formats for a parameter, from its type, its whole shape and its group's options."""
    param, state_bits, weight_bits = geometry.param, group["state_bits"], group["weight_bits"]
    check_widths(state_bits, weight_bits)
    dtype = param.dtype.to_real()
    if dtype not in NAMES or param.dtype == torch.complex32:
        raise TypeError(f"cannot optimize a parameter of dtype {param.dtype}")
    is_half = dtype.itemsize == 2
    weights = Weights(dtype, (weight_bits or 32) if is_half else 8 * dtype.itemsize)

    # Never float16: Adam's first variance would be 0 at a gradient of 1e-3.
    state = _STATE_DTYPES.get(state_bits, torch.bfloat16 if is_half else dtype)
    if param.is_complex() and state != dtype:
        raise ValueError(f"state_bits={state_bits} is not available for {param.dtype} parameters")
    if state == torch.int8 and not _has_blocks(geometry):
        state = torch.bfloat16
    reordered = state == torch.int8 and not geometry.is_row_major

    # torch counts in float32, which stops at 2²⁴; rounding noise must not. Frameworks move counts
    # and flags to the parameter's device, though, so they need a type that it has.
    wide_count = is_half or state.itemsize <= 2 or torch.get_default_dtype() == torch.float64
    scalars = torch.float64 if wide_count and has_float64(geometry.local.device) else torch.float32
    grad = (grad_dtype or dtype).to_real()
    return Precision(weights, grad, state, scalars, geometry.order if reordered else ())


def check_widths(state_bits: object, weight_bits: object) -> None:
    for name, bits, allowed in (
        ("state_bits", state_bits, STATE_BITS),
        ("weight_bits", weight_bits, WEIGHT_BITS),
    ):
        if bits is not None and bits not in allowed:
            raise ValueError(f"Invalid {name}: {bits!r}; it must be None or one of {allowed}")


def _has_blocks(geometry: Geometry) -> bool:
    rows_are_outermost = geometry.param.dim() > 1 and geometry.order[0] == 0
    return (
        rows_are_outermost and geometry.whole_rows and geometry.row_length >= SHORTEST_BLOCKED_ROW
    )
