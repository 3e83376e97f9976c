"""Builds the program for one kind of parameter: its rule, clipping, average and number formats."""

from inertial.engine.programs.average import AVERAGE, AVERAGE_PRIMED, average_format, next_average
from inertial.engine.programs.group_values import advance_group
from inertial.engine.programs.program import Program, build

__all__ = [
    "AVERAGE",
    "AVERAGE_PRIMED",
    "Program",
    "advance_group",
    "average_format",
    "build",
    "next_average",
]
