"""The optimizers of other packages that ours follow. The tests compare results with them too."""

import sys
from importlib import import_module
from importlib.util import find_spec
from types import ModuleType
from typing import Any

PLACES = {
    "RMSprop": ("torch.optim", "RMSprop"),
    "RAdam": ("torch.optim", "RAdam"),
    "AdEMAMix": ("pytorch_optimizer", "AdEMAMix"),
    "SGDScheduleFree": ("schedulefree", "SGDScheduleFree"),
    "AdamWScheduleFree": ("schedulefree", "AdamWScheduleFree"),
    "Prodigy": ("prodigyopt", "Prodigy"),
    "LAMB": ("timm_optim.lamb", "Lamb"),
    "LARS": ("timm_optim.lars", "Lars"),
    "Muon": ("timm_optim.muon", "Muon"),  # for speed only: torch's multiplies in bfloat16
}


def reference(name: str) -> Any:
    """The class that `inertial.optim`'s class of that name is compared with."""
    module, attribute = PLACES[name]
    if module.startswith("timm_optim."):
        _expose_timms_optimizers()
    return getattr(import_module(module), attribute)


def _expose_timms_optimizers() -> None:
    """Make timm/optim a package by itself: `import timm` needs torchvision, and it does not."""
    if (timm := find_spec("timm")) is None:
        raise ModuleNotFoundError("timm is not installed: pip install --no-deps timm")
    package = sys.modules.setdefault("timm_optim", ModuleType("timm_optim"))
    package.__path__ = [f"{folder}/optim" for folder in timm.submodule_search_locations or ()]
