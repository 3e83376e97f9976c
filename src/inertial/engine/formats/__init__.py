"""How weights and state are stored: plain floats, 16-bit floats with extra bits, and 8-bit blocks.

Reading and writing a format is traced arithmetic, as a rule is, so every backend gets them all.
"""

from inertial.engine.formats.buffers import NAMES, Blocks, Floats, Format, Part, find_renamed
from inertial.engine.formats.halves import SPARE, unkept
from inertial.engine.formats.noise import Noise
from inertial.engine.formats.precision import FLOAT32, Precision, converter
from inertial.engine.formats.weights import Weights

__all__ = [
    "FLOAT32",
    "NAMES",
    "SPARE",
    "Blocks",
    "Floats",
    "Format",
    "Noise",
    "Part",
    "Precision",
    "Weights",
    "converter",
    "find_renamed",
    "unkept",
]
