"""Pickles of a ZeroRedundancyOptimizer in checkpoint format 1 look for `_blank` here."""

from inertial.optim.hosts.zero_class import _blank

__all__ = ["_blank"]
