"""`diagnose`: where a run stands against the stability limit at its present weights."""

from inertial.tuning.diagnose.diagnosis import Diagnosis, diagnose

__all__ = ["Diagnosis", "diagnose"]
