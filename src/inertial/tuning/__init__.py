"""Measure a real model's curvature, and advise its learning rate and momentum.

`diagnose/` and `tune/` hold the two functions, whose names hide the folders' here. Both stand on
`curvature/`, that on `run/`, and `summary.py` lays out their results.
"""

from inertial._extras import require

require("torch", extra="torch")

from inertial.tuning.diagnose import Diagnosis, diagnose  # noqa: E402
from inertial.tuning.tune import Advice, tune  # noqa: E402

__all__ = ["Advice", "Diagnosis", "diagnose", "tune"]
