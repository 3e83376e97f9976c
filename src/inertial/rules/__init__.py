"""The update maths, each written once, in ordinary arithmetic and a few NumPy functions."""

from numpy import maximum, minimum, sign, sqrt, where

from inertial.rules.momentum import average
from inertial.rules.rule import Buffer, Dynamics, Namespace, Rule, Scalar, Update, Value, rule

__all__ = [
    "Buffer",
    "Dynamics",
    "Namespace",
    "Rule",
    "Scalar",
    "Update",
    "Value",
    "average",
    "maximum",
    "minimum",
    "rule",
    "sign",
    "sqrt",
    "where",
]
