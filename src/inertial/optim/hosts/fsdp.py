"""Life under FSDP, which keeps gathered copies of the weights that an optimizer has shards of."""

import sys

from inertial.engine import private


def drop_gathered_weights() -> None:
    """Make the next forward pass gather the weights again, after their shards have changed.

    After a forward pass with no backward, FSDP keeps a module's weights and uses them again.
    """
    if fsdp := sys.modules.get("torch.distributed.fsdp"):
        for module in list(private.need("fsdp2_modules", "ema_weights beside FSDP")):
            if isinstance(module, fsdp.FSDPModule):
                module.reshard()
