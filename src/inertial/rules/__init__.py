"""The update maths, each written once, in ordinary arithmetic and a few NumPy functions."""

from numpy import log, maximum, minimum, sign, sqrt, where

from inertial.rules.momentum import average
from inertial.rules.reductions import global_sum, tensor_sum, whole
from inertial.rules.rule import (
    Buffer,
    Dynamics,
    GroupValue,
    Namespace,
    Rule,
    Scalar,
    Update,
    Value,
    rule,
)

__all__ = [
    "Buffer",
    "Dynamics",
    "GroupValue",
    "Namespace",
    "Rule",
    "Scalar",
    "Update",
    "Value",
    "average",
    "global_sum",
    "log",
    "maximum",
    "minimum",
    "rule",
    "sign",
    "sqrt",
    "tensor_sum",
    "where",
    "whole",
]
