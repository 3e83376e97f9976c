"""Guards against loaders that pour a checkpoint into the receiver's own state dict.

torch.distributed.checkpoint uses that dict as a template. Without a word, it casts to the
template's types, drops what the template lacks, and may leave in what the checkpoint lacks. So each
parameter's state is stamped with a checksum of its keys and types, which arrives with the values.

A frozen parameter's momentum is dropped with its stamp. So above the checksum's 32 bits, each stamp
also counts the parameters that had momentum; 0 means that they were not counted.
"""

import zlib
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from inertial.engine import (
    AVERAGE,
    VERSION,
    VERSION_KEY,
    Group,
    MismatchError,
    State,
    private,
)
from inertial.optim.checkpoint.contents import BUFFER_AVERAGES, Contents, Stamp
from inertial.rules import Rule

CHECKSUM_KEY = "format_checksum"


def stamp(rule: Rule, state: State, started: int) -> Stamp:
    """The entries that saving adds to a parameter's state."""
    with torch.inference_mode(False):
        numbers = {VERSION_KEY: VERSION, CHECKSUM_KEY: started << 32 | _checksum(rule, state)}
        entries = {key: torch.tensor(number, device="cpu") for key, number in numbers.items()}
    return entries | {key: state[key] for key in state.keys() & {BUFFER_AVERAGES}}


def filled_stamps(ours: Contents, states: Iterable[Any]) -> dict[int, Stamp]:
    """The stamps that a loader has written into, if these states come from that same load."""
    own = {id(x) for state in ours.state.values() for x in _tensors(state).values()}
    if not (own and any(id(x) in own for state in states for x in _tensors(state).values())):
        return {}
    version = private.need("version", "loading into the optimizer's own state dict").__get__
    return {key: x for key, x in ours.notes.stamps.items() if version(x[CHECKSUM_KEY])}


def is_leftover(param: Tensor, found: State, live: State) -> bool:
    """Whether `found` is only the receiver's own state, which was never in the checkpoint.

    `set_state_dict` puts that in a frozen parameter's place when it loads a full state dict.
    """
    is_live = any(x is live.get(key) for key, x in _tensors(found).items())
    return is_live and not param.requires_grad


class Arrival(NamedTuple):
    """One parameter's entry in a checkpoint.

    Attributes:
        state: As it was saved, without the checksum.
        is_whole: Whether the checksum shows that no key has gone since it was saved.
        started: How many parameters had momentum when it was saved, or 0 if that is not known.
    """

    state: State
    is_whole: bool = False
    started: int = 0


def as_saved(rule: Rule, found: State, live: State, filled: Stamp | None, group: Group) -> Arrival:
    """Read a parameter's stamp. Raises if the loader has cast or dropped some of its state."""
    # `set_state_dict` leaves out frozen parameters and, if flattened, the keys that are not live.
    is_left_out = not found
    found = (filled or {}) | (found or live)
    saved = found.pop(CHECKSUM_KEY, None)
    if saved is None or saved.dtype != torch.int64:  # torch's optimizers cast it
        return Arrival(found)
    started, checksum = divmod(int(saved), 2**32)
    is_whole = checksum == _checksum(rule, found)
    poured = filled or (live and live.keys() <= found.keys())
    if is_whole or is_left_out or not poured or checksum == _checksum(rule, live):
        return Arrival(found, is_whole, started)
    # A full state dict arrives whole, in new tensors, with the template's own left beside them.
    arrived = {key: x for key, x in found.items() if x is not _tensors(live).get(key)}
    for state in (arrived, {key: x for key, x in arrived.items() if key != BUFFER_AVERAGES}):
        if checksum == _checksum(rule, state):
            return Arrival(state, True, started)
    raise _lost(group)


def check_stateless(ours: list[Group], theirs: list[Group]) -> None:
    """Refuse a distributed load that has dropped all the state, since the receiver keeps none.

    Plain SGD has nothing to stamp. Such a load is known by its naming the parameters.
    """
    for our, their in zip(ours, theirs, strict=True):
        by_name = any(isinstance(param, str) for param in their["params"])
        if by_name and any(their.get(x) and not our.get(x) for x in ("momentum", "ema_decay")):
            raise _lost(their)


def check_not_blank(ours: Contents, saved: Mapping[str, Any]) -> None:
    """Refuse the optimizer's own state dict from before it had state, if a loader has filled it.

    Such a loader found nowhere to put the state, and has replaced only the groups' values.
    """
    if ours.notes.blank and not saved["state"]:
        group, indices = ours.notes.blank
        keeps_state = any(x.get("momentum", True) for x in saved["param_groups"])  # not plain SGD
        if saved["param_groups"][0] is group and group["params"] is not indices and keeps_state:
            raise MismatchError(
                "this state dict was taken before the optimizer had any state, so none was loaded "
                "into it. Give dcp.load the optimizer itself, or what get_state_dict returns"
            )


def _lost(group: Group) -> MismatchError:
    settings = ", ".join(f"{x}={group.get(x)}" for x in ("state_bits", "weight_bits", "ema_decay"))
    return MismatchError(
        "loading has cast or dropped some state, because the checkpoint is in another format. "
        f"Load it into an optimizer built as the saved one was ({settings}), with the same "
        "options and weight dtype, after any call of ema_track_buffers. "
        "other.load_state_dict(optimizer.state_dict()) then converts it"
    )


def _checksum(rule: Rule, state: State) -> int:
    ours = (*rule.buffers, AVERAGE, "residual_")
    parts = [f"{key} {x.dtype}" for key, x in _tensors(state).items() if str(key).startswith(ours)]
    parts += state.get(BUFFER_AVERAGES, ())
    return zlib.crc32("\n".join(sorted(parts)).encode())


def _tensors(state: Any) -> dict[str, Tensor]:
    items = state.items() if isinstance(state, Mapping) else ()
    return {key: x for key, x in items if isinstance(x, Tensor)}
