"""Refuses a parameter's saved state if it is only partly there, or is another algorithm's."""

from functools import cached_property

import torch
from torch import Tensor

from inertial.engine import (
    AVERAGE,
    AVERAGE_PRIMED,
    Group,
    MismatchError,
    State,
    starting_state,
    stored_format,
)
from inertial.optim.checkpoint.contents import Contents


class Wholeness:
    """Checks the keys of the saved states of one group. The engine checks their tensors."""

    def __init__(self, ours: Contents, group: Group) -> None:
        self._name, self._algorithm, self._group = ours.name, ours.algorithm, group
        self._buffers = ours.algorithm.rule_of(group).buffers

    def check(self, found: State, is_as_saved: bool) -> None:
        """`is_as_saved` says that whatever is missing had been cleared before saving."""
        present = self._buffers_in(found)
        for name in self._buffers.keys() - present:
            if isinstance(value := found.get(name), int):  # what saving makes of the note
                raise MismatchError(f"its {name!r} was saved in a narrow format, which is missing")
            if value is not None:
                raise MismatchError(f"its state has no tensor for {name!r}, but {value!r:.40}")
        if not present and AVERAGE not in found:
            tensors = [key for key, x in found.items() if isinstance(x, Tensor) and x.dim()]
            if strangers := [key for key in tensors if not str(key).startswith("residual_")]:
                raise MismatchError(f"its state is not {self._name}'s: it has {strangers}")

        lacking = set()
        if len(present) < len(self._buffers) and (present or "step" in found):
            lacking = self._buffers_in_use - present
        if is_as_saved:
            # Even so, a mean without the squares that divide it would throw the weights far off.
            has_bare_mean = present and all(self._buffers[name].signed for name in present)
            lacking = {name for name in lacking if has_bare_mean and not self._buffers[name].signed}
        if AVERAGE_PRIMED in found and AVERAGE not in found:
            lacking.add(AVERAGE)
        if lacking:
            raise MismatchError(f"its state is only partly there: it lacks {sorted(lacking)}")

    def _buffers_in(self, state: State) -> set[str]:
        return {name for name, x in self._buffers.items() if stored_format(state, name, x)}

    @cached_property
    def _buffers_in_use(self) -> set[str]:
        """Those that the group's options call for."""
        like = torch.empty(1, 1, dtype=torch.float32, device="meta")
        group = self._group | {"params": [like], "backend": None, "differentiable": False}
        return self._buffers_in(starting_state(self._algorithm, group, like, {}))
