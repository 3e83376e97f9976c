"""Life inside torch's ZeroRedundancyOptimizer, which gives each rank only its own parameters."""

import weakref
from typing import TYPE_CHECKING, Any

from inertial.optim.hosts import caller

if TYPE_CHECKING:
    from inertial.optim.base import FusedOptimizer


def attach(optimizer: "FusedOptimizer") -> Any:
    """The ZeroRedundancyOptimizer that is constructing this optimizer, or None."""
    frame = caller("torch.distributed.optim.zero_redundancy_optimizer", "__init__")
    if frame is None:
        return None
    if optimizer.gradients == "replicated":
        raise ValueError(
            "ZeroRedundancyOptimizer gives each rank only its own parameters: "
            'pass gradients="partitioned"'
        )
    from inertial.optim.zero_host import adapted  # only ZeRO's users pay for importing it

    zero = frame.f_locals["self"]
    zero.__class__ = adapted(zero.__class__)  # as `fully_shard` does to a module
    return weakref.proxy(zero)
