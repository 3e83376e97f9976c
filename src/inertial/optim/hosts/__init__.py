"""What torch's distributed tools do around an optimizer without telling it, and our answers.

`callers` finds out which tool is calling: it is the only code that reads the call stack. `zero`
serves ZeroRedundancyOptimizer, and `fsdp` both kinds of FSDP.
"""

from inertial.optim.hosts.callers import checkpoint_is_calling
from inertial.optim.hosts.fsdp import check_flattened, drop_gathered_weights, is_flattened
from inertial.optim.hosts.zero import Zero, enclosing_zero

__all__ = [
    "Zero",
    "check_flattened",
    "checkpoint_is_calling",
    "drop_gathered_weights",
    "enclosing_zero",
    "is_flattened",
]
