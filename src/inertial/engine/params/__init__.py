"""One parameter: where its elements lie, which formats it gets, and what a step does to it."""

from inertial.engine.params.geometry import (
    Geometry,
    Span,
    fits_storage,
    has_float64,
    is_ordinary,
    span_of,
)
from inertial.engine.params.precision import check_widths, choose_precision
from inertial.engine.params.shards import (
    DTensor,
    Sharding,
    is_distributed,
    local,
    local_grad,
    local_grads,
    on_shard,
    shard_getter,
    sharding_of,
    share_like,
    world_size,
)
from inertial.engine.params.task import Grads, State, States, Task

__all__ = [
    "DTensor",
    "Geometry",
    "Grads",
    "Sharding",
    "Span",
    "State",
    "States",
    "Task",
    "check_widths",
    "choose_precision",
    "fits_storage",
    "has_float64",
    "is_distributed",
    "is_ordinary",
    "local",
    "local_grad",
    "local_grads",
    "on_shard",
    "shard_getter",
    "sharding_of",
    "share_like",
    "span_of",
    "world_size",
]
