"""Reads from the keys of a parameter's state which buffers it has, and in which format."""

from collections.abc import Mapping
from typing import Any

from torch import Tensor

from inertial.engine.formats import Floats, Format, find_renamed
from inertial.engine.params import State
from inertial.engine.state.signposts import Note
from inertial.rules import Buffer, Rule

VERSION_KEY, VERSION = "format_version", 2


class MismatchError(RuntimeError, ValueError):
    """State or a gradient that does not belong with its parameter."""


def stored_format(state: Mapping[str, Any], name: str, buffer: Buffer) -> Format | None:
    """The format in which the state holds a buffer, if it does.

    A tensor under torch's key wins: someone has put it there by hand.
    """
    if isinstance(state.get(name), Tensor):
        return Floats(name, state[name].dtype.to_real())
    return find_renamed(name, buffer.signed, state)


def without(state: Mapping[str, Any], name: str, buffer: Buffer) -> State:
    """The state with no trace of one buffer."""
    renamed = find_renamed(name, buffer.signed, state)
    keys = {name, *(renamed.parts if renamed else ())}
    return {key: value for key, value in state.items() if key not in keys}


def has_started(state: Mapping[str, Any], rule: Rule) -> bool:
    return any(stored_format(state, name, spec) for name, spec in rule.buffers.items())


def after_hand_edits(state: State, rule: Rule) -> State:
    """The state without the buffers that were cleared by deleting torch's key or setting None."""
    for name, spec in rule.buffers.items():
        if state.get(name) is None:
            state = without(state, name, spec)
        elif not isinstance(state[name], Tensor):
            stored = find_renamed(name, spec.signed, state)
            if stored is None or state[name] != note_for(stored):
                raise MismatchError(f"its {name!r} was set to {state[name]!r}: assign a tensor")
    if has_started(state, rule):
        return state
    about_buffers = [name for name, spec in rule.scalars.items() if spec.assumed is not None]
    return {key: value for key, value in state.items() if key not in about_buffers}


def note_for(stored: Format) -> str:
    """The text that stands under torch's key while the buffer is kept under another."""
    return Note(f"kept as {stored.key}; read it with optimizer.full_state(param)")
