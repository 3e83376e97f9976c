"""Life under FSDP2 (`fully_shard`) and FSDP1 (`FullyShardedDataParallel`)."""

import sys

from inertial.engine import Algorithm, Group, looks_across_weights, private, world_size


def drop_gathered_weights() -> None:
    """Make the next forward pass gather the weights again, after their shards have changed.

    After a forward pass with no backward, FSDP2 keeps a module's weights and uses them again.
    """
    if fsdp := sys.modules.get("torch.distributed.fsdp"):
        for module in list(private.need("fsdp2_modules", "ema_weights beside FSDP")):
            if isinstance(module, fsdp.FSDPModule):
                module.reshard()


def is_flattened(groups: list[Group]) -> bool:
    """Whether FSDP1 manages any of the parameters. A rank then has 1-D slices of them."""
    test = private.find("is_fsdp1_flattened") if "torch.distributed.fsdp" in sys.modules else None
    return test is not None and any(test(param) for group in groups for param in group["params"])


def check_flattened(algorithm: Algorithm, group: Group, gradients: str | None) -> None:
    """Refuse the options that would be wrong on FSDP1's slices."""
    if looks_across_weights(algorithm, group):
        problem = "this optimizer", "its update looks across weights, and a rank has only slices"
    elif group["ema_decay"] is not None:
        problem = "ema_decay", "it would go on computing with the averages after ema_weights()"
    elif group["state_bits"] == 8:
        problem = "state_bits=8", "its slices have no rows to cut into blocks. Pass state_bits=16"
    elif "train_mode" in group:
        problem = "a schedule-free optimizer", "it would miss the change that train() makes"
    elif group["max_grad_norm"] is not None and gradients != "partitioned" and world_size() > 1:
        problem = (
            f"max_grad_norm with gradients={gradients!r}",
            'a rank has only its slice of the gradient. Pass gradients="partitioned" if no two '
            "ranks hold the same slice, or else clip with model.clip_grad_norm_",
        )
    else:
        return
    raise ValueError(
        f"{problem[0]} is not possible under FSDP1: {problem[1]}. FSDP2 (fully_shard) has no "
        "such limit"
    )
