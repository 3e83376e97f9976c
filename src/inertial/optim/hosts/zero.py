"""Life inside torch's ZeroRedundancyOptimizer, which gives each rank only its own parameters."""

import weakref
from typing import Any

from inertial.engine import private
from inertial.optim.hosts.callers import zero_under_construction


class Zero:
    """The ZeroRedundancyOptimizer that holds one of our optimizers, as seen from inside."""

    def __init__(self, zero: Any) -> None:
        self._zero = weakref.ref(zero)
        self.process_group = zero.process_group

    def set_option(self, name: str, value: Any) -> None:
        """Set it in ZeRO's own groups, which it copies over the optimizer's at each step."""
        if zero := self._zero():
            for group in (zero.defaults, *zero.param_groups):
                group[name] = value

    def send_weights(self) -> None:
        """Give every rank the weights that the others own. All ranks must call it."""
        private.need("zero_sync_params", "ema_weights under ZeRO")(self._zero())


def enclosing_zero(gradients: str | None) -> Zero | None:
    """The ZeRO that is constructing the caller, if any. From now on it loads through the caller."""
    if (zero := zero_under_construction()) is None:
        return None
    if gradients == "replicated":
        raise ValueError(
            "ZeroRedundancyOptimizer gives each rank only its own parameters: "
            'pass gradients="partitioned"'
        )
    from inertial.optim.hosts.zero_class import adapted  # only ZeRO's users pay for importing it

    zero.__class__ = adapted(zero.__class__)  # as `fully_shard` does to a module
    return Zero(zero)
