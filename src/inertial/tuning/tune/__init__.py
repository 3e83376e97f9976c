"""`tune`: short trial runs choose a learning rate and a momentum."""

from inertial.tuning.tune.advice import Advice
from inertial.tuning.tune.tuner import tune

__all__ = ["Advice", "tune"]
