"""The "triton" backend, for CUDA tensors.

`source` prints a kernel, `compiler` builds it, `check` tries it out, and `sweep` launches it once
`uploads` has brought the step's addresses to the card.
"""

from inertial.engine.backends.triton.check import triton_obstacle
from inertial.engine.backends.triton.sweep import TritonSweep

__all__ = ["TritonSweep", "triton_obstacle"]
