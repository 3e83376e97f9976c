"""The user's model, batches, optimizers and schedule: reading them, and putting them back."""

from inertial.tuning.run.objective import Batches, LossFn, Objective, borrow, require_counts
from inertial.tuning.run.optimizers import OneOrMore, Optimizers
from inertial.tuning.run.randomness import RandomState
from inertial.tuning.run.schedule import Course, Schedule, apply_settings, read_schedule
from inertial.tuning.run.snapshot import HALF
from inertial.tuning.run.vectors import chunks, dot, norm, relative_gap, zeros

__all__ = ["HALF", "Batches", "Course", "LossFn", "Objective", "OneOrMore", "Optimizers"]
__all__ += ["RandomState", "Schedule", "apply_settings", "borrow", "read_schedule"]
__all__ += ["chunks", "dot", "norm", "relative_gap", "require_counts", "zeros"]
