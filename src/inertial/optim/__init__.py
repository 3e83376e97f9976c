"""Drop-in PyTorch optimizers. Any name that is not defined here is `torch.optim`'s own."""

import sys
from types import ModuleType
from typing import Any

import inertial.engine  # noqa: F401  (says what to install if torch is missing)

# isort: split
import torch

from inertial.optim import recipes
from inertial.optim.adaptive import AdEMAMix, RAdam, RMSprop
from inertial.optim.base import Extras, FusedOptimizer
from inertial.optim.classes import QHM, SGD, Adam, AdamW, Lion, NAdam
from inertial.optim.layerwise import LAMB, LARS
from inertial.optim.memory import memory_report
from inertial.optim.muon import Muon
from inertial.optim.prodigy import Prodigy
from inertial.optim.ranges import Range
from inertial.optim.schedule_free import AdamWScheduleFree, SGDScheduleFree

__all__ = [
    "LAMB",
    "LARS",
    "QHM",
    "SGD",
    "AdEMAMix",
    "Adam",
    "AdamW",
    "AdamWScheduleFree",
    "Extras",
    "FusedOptimizer",
    "Lion",
    "Muon",
    "NAdam",
    "Prodigy",
    "RAdam",
    "RMSprop",
    "Range",
    "SGDScheduleFree",
    "memory_report",
    "recipes",
]
__all__ += [name for name in torch.optim.__all__ if name not in __all__]


def _mirror_modules() -> None:
    """Make `from inertial.optim.adamw import AdamW` work, as it does for torch's modules."""
    for path, theirs in list(sys.modules.items()):
        package, _, name = path.rpartition(".")
        if package != "torch.optim" or name.startswith("_"):
            continue
        mirror = theirs
        if replaced := {x: globals()[x] for x in __all__ if x in globals() and x.lower() == name}:
            mirror = ModuleType(name)
            vars(mirror).update({x: getattr(theirs, x) for x in theirs.__all__} | replaced)
        globals()[name] = sys.modules.setdefault(f"{__name__}.{name}", mirror)


_mirror_modules()


def __getattr__(name: str) -> Any:
    if name.startswith("_") or not hasattr(torch.optim, name):
        raise AttributeError(f"module 'inertial.optim' has no attribute {name!r}")
    return getattr(torch.optim, name)


def __dir__() -> list[str]:
    return __all__
