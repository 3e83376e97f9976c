"""Deciding when a run is over, and why.

`Progress` watches the values at every step, cheaply. When they settle, or the method stalls,
`Review` measures the function to see whether the point is a minimum, to within `Tolerance`.
`explain_stall` names the cause if it is not and nothing helps.
"""

from inertial.solve.stopping.progress import Progress
from inertial.solve.stopping.review import Review, Verdict
from inertial.solve.stopping.stall import explain_stall
from inertial.solve.stopping.tolerance import Tolerance

__all__ = ["Progress", "Review", "Tolerance", "Verdict", "explain_stall"]
