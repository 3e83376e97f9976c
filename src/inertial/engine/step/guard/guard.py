"""Checks, at every step, that all that a plan was made from is still there."""

from typing import Any

import numpy as np
from torch import Tensor

from inertial.engine.backends import Addresses
from inertial.engine.params import Grads, State, States, Task, fits_storage, is_ordinary, local
from inertial.engine.step.guard import fingerprint
from inertial.engine.step.guard.fingerprint import (
    ARRIVED,
    CHANGED,
    FRESH,
    IDLES,
    MOVED,
    OPAQUE,
    PRESENCE,
    REPEATED,
    TRAINS,
)
from inertial.engine.step.guard.overlap import Spans, WrittenMemory


class Guard:
    """Remembers how each task's tensors were, without keeping its state or gradient alive.

    Weights and state must keep their identity, layout and address, and gradients their layout.
    Gradients may come, go and move. Of a parameter that a step leaves alone, nothing is checked.

    Attributes:
        addresses: Each check brings them up to date.
    """

    def __init__(self, params: list[Tensor], repeated: list[int]) -> None:
        self.addresses, self.written = Addresses.blank(len(params)), WrittenMemory()
        self._rows = np.zeros((len(params), fingerprint.ROW), np.int64)
        self._rows[:, fingerprint.PARAM] = list(map(id, params))
        self._rows[repeated, fingerprint.FLAGS] = REPEATED
        self._params = params  # no other object can take the id of one that is alive
        self._names: dict[int, tuple[str, ...]] = {}
        self._prints: dict[int, tuple[object, object]] = {}  # for the check in Python
        self._compiled = fingerprint.compiled_check()
        arrays = self._rows, *self.addresses
        constants = self._compiled.constants if self._compiled else ()
        header = [0, len(params), *(x.ctypes.data for x in arrays), 0, 0, *constants]
        self._header_array = np.array(header, np.int64)
        self._header, self._header_address = self._header_array.data, self._header_array.ctypes.data

    def enrol(self, task: Task, grad: Tensor | None, grad_span: tuple[int, int]) -> None:
        """Watch a task from the next check on, and until then give its gradient's address."""
        slot, (start, stop) = task.slot, grad_span
        names = self._names[slot] = task.program.state_keys
        flags = (
            FRESH
            | TRAINS * task.trains
            | IDLES * bool(task.program.idle)
            | OPAQUE * (task.trains and not start)
        )
        self._rows[slot, fingerprint.FLAGS : fingerprint.GRAD_PRINT] = (
            flags,
            id(names),
            stop - start,
        )
        self.addresses.grads[slot] = 0 if grad is None else start or 1

    def finds_overlaps(self) -> bool:
        """Whether what the step writes overlaps itself or a gradient."""
        slots = np.flatnonzero(self.addresses.grads > 1)
        starts = self.addresses.grads[slots]
        read = np.array([starts, starts + self._rows[slots, fingerprint.GRAD_BYTES]])
        return self.written.has_overlaps() or bool(self.written.overlaps(read).any())

    def add_written(self, spans: Spans) -> None:
        self.written.add(spans)
        self._header[fingerprint.SPAN_COUNT] = self.written.bounds.shape[1]
        self._header[fingerprint.SPANS] = self.written.bounds.ctypes.data

    def check(self, params: list[Tensor], grads: Grads, states: States, pins: list[Any]) -> int:
        """The findings since `settle`, as bits.

        Args:
            pins: Gets the tensors that the step will use, so that no other thread can free them.
        """
        if self._compiled and isinstance(states, dict):
            self._compiled(self._header_address, params, grads, states, pins)
        else:
            earlier = self._header[fingerprint.FOUND]
            self._header[fingerprint.FOUND] = CHANGED  # in case an interrupt cuts this short
            self._header[fingerprint.FOUND] = earlier | self._check_in_python(
                params, grads, states, pins
            )
        return self._header[fingerprint.FOUND]

    def settle(self) -> None:
        """Forget the findings, which have been dealt with."""
        self._header[fingerprint.FOUND] = 0

    def arrivals(self) -> list[int]:
        """The slots that have a gradient, and no task that trains."""
        present = np.flatnonzero(self.addresses.grads)
        slots: list[int] = present[self._rows[present, fingerprint.FLAGS] & TRAINS == 0].tolist()
        return slots

    def _check_in_python(
        self, params: list[Tensor], grads: Grads, states: States, pins: list[Any]
    ) -> int:
        """The same check without Numba or DLPack, at several microseconds a tensor."""
        if list(map(id, params)) != self._rows[:, fingerprint.PARAM].tolist():
            return CHANGED
        found, before = 0, self.addresses.grads != 0
        for slot, flags in enumerate(self._rows[:, fingerprint.FLAGS].tolist()):
            grad = None if flags & REPEATED else grads[slot]
            self.addresses.grads[slot] = 0 if grad is None else _address(grad)
            if grad is not None and not flags & TRAINS:
                found, grad = found | ARRIVED, None
            if grad is None and not flags & IDLES:
                continue
            state: State = states.get(params[slot], {})
            weight, values = local(params[slot]), [state.get(name) for name in self._names[slot]]
            pins += values
            kept = [local(x) if isinstance(x, Tensor) else x for x in values]
            prints = (
                _layout(grad),
                [id(weight), _layout(weight), *((id(x), _layout(x), _address(x)) for x in kept)],
            )
            if flags & FRESH:
                self._prints[slot], self._rows[slot, fingerprint.FLAGS] = prints, flags & ~FRESH
            elif prints[1] != self._prints[slot][1] or (
                grad is not None and prints[0] != self._prints[slot][0]
            ):
                return CHANGED
            elif self.addresses.weights[slot] != _address(weight):
                found |= MOVED
            self.addresses.weights[slot] = _address(weight)
        found |= PRESENCE * bool((before != (self.addresses.grads != 0)).any())
        return found | MOVED * (not self.written.has_overlaps() and self.finds_overlaps())


def _layout(x: object) -> object:
    if not isinstance(x, Tensor):
        return type(x)
    return type(x), x.shape, x.dtype, x.device, is_ordinary(x) and (x.stride(), fits_storage(x))


def _address(x: object) -> int:
    return (x.data_ptr() or 1) if isinstance(x, Tensor) and is_ordinary(x) else -1
