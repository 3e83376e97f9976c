"""What torch's distributed tools do around an optimizer without telling it."""

import sys
from traceback import walk_stack
from types import FrameType

from torch.distributed._composable_state import _module_state_mapping


def caller(module: str, function: str) -> FrameType | None:
    """The running call of that function, if it has led here."""
    for frame, _ in walk_stack(sys._getframe()):
        if frame.f_code.co_name == function and frame.f_globals.get("__name__") == module:
            return frame
    return None


def checkpoint_is_calling() -> bool:
    """Whether anything in torch.distributed.checkpoint has led here.

    A step that it takes, with lr=0 and zero gradients, only makes state to load into. The values
    alone do not show that: LoRA's first step under a warm-up looks the same on a rank that owns
    only A matrices.
    """
    modules = (frame.f_globals.get("__name__") for frame, _ in walk_stack(sys._getframe()))
    return any(str(name).startswith("torch.distributed.checkpoint.") for name in modules)


def drop_gathered_weights() -> None:
    """After a forward pass with no backward, FSDP2 keeps a module's weights and uses them again."""
    if fsdp := sys.modules.get("torch.distributed.fsdp"):
        for module in list(_module_state_mapping):
            if isinstance(module, fsdp.FSDPModule):
                module.reshard()
