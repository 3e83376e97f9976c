"""Checks, at every step, that all that a plan was made from is still there."""

from array import array
from collections.abc import Iterable
from typing import Any

import numpy as np
from torch import Tensor

from inertial.engine.backends import Addresses
from inertial.engine.params import (
    Grads,
    Span,
    State,
    States,
    Task,
    fits_storage,
    is_ordinary,
    local,
)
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
from inertial.engine.step.guard.overlap import WrittenMemory


class Guard:
    """Remembers how each task's tensors were, without keeping its state or gradient alive.

    Weights and state must keep their identity, layout and address, and gradients their layout.
    Gradients may come, go and move. Of a parameter that a step leaves alone, nothing is checked.

    Attributes:
        addresses: Each check brings them up to date.
    """

    def __init__(self, params: list[Tensor], repeated: list[int]) -> None:
        self.addresses, self._written = Addresses.blank(len(params)), WrittenMemory()
        self._rows = np.zeros((len(params), fingerprint.ROW), np.int64)
        self._rows[:, fingerprint.PARAM] = list(map(id, params))
        self._rows[repeated, fingerprint.FLAGS] = REPEATED
        self._params = params  # no other object can take the id of one that is alive
        self._tasks: dict[int, Task] = {}
        self._prints: dict[int, tuple[object, object]] = {}  # for the check in Python
        self._all_slots, self._fresh_slots = np.arange(len(params), dtype=np.int64), array("q")
        self._compiled = fingerprint.compiled_check()
        tables = (x.ctypes.data for x in (self._rows, *self.addresses))
        constants = self._compiled.constants if self._compiled else ()
        self._everything = len(params), self._all_slots.ctypes.data
        self._header = array("q", [0, *self._everything, 0, 0, 0, *tables, *constants])
        self._header_address = self._header.buffer_info()[0]

    def enrol(self, tasks: list[Task]) -> bool:
        """Watch these tasks from `settle` on, in place of any for the same slots.

        Returns whether some of the step's memory now overlaps.
        """
        written, (grads, weights) = [], self.addresses
        for task in tasks:
            slot, program, spans = task.slot, task.program, task.spans
            if slot in self._tasks:
                self._written.remove(_written_by(self._tasks[slot]))
            self._tasks[slot] = task
            self._fresh_slots.append(slot)
            written += _written_by(task)
            start, stop = spans.get("grad", (0, 0))
            flags = (
                FRESH | IDLES * bool(program.idle) | task.trains * (TRAINS | OPAQUE * (not start))
            )
            row = flags, id(program.state_keys), stop - start
            self._rows[slot, fingerprint.FLAGS : fingerprint.GRAD_PRINT] = row
            grads[slot], weights[slot] = start or task.trains, spans.get("weight", (0, 0))[0]
        return self._add_written(written)

    def follow_weights(self) -> bool:
        """Take in the weights' new addresses. False if the plan cannot hold for them."""
        addresses = self.addresses.weights.tolist()
        moved = [
            x
            for slot, x in self._tasks.items()
            if "weight" in x.spans and x.spans["weight"][0] != addresses[slot]
        ]
        if not all(is_ordinary(x := task.geometry.local) and fits_storage(x) for task in moved):
            return False
        self._written.remove(task.spans["weight"] for task in moved)
        for task in moved:
            start, stop = task.spans["weight"]
            task.spans["weight"] = addresses[task.slot], addresses[task.slot] + stop - start
        return not self._add_written(task.spans["weight"] for task in moved)

    def _add_written(self, spans: Iterable[Span]) -> bool:
        overlaps, header = self._written.add(spans), self._header
        header[fingerprint.SPAN_STARTS], header[fingerprint.SPAN_COUNT] = (
            self._written.starts.buffer_info()
        )
        header[fingerprint.SPAN_STOPS] = self._written.stops.buffer_info()[0]
        return overlaps or self._gradients_overlap()

    def _gradients_overlap(self) -> bool:
        slots = self.present()
        starts, sizes = (
            self.addresses.grads[slots].tolist(),
            self._rows[slots, fingerprint.GRAD_BYTES].tolist(),
        )
        return any(
            size and self._written.meets(x, x + size) for x, size in zip(starts, sizes, strict=True)
        )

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

    def settle(self, grads: Grads, states: States, pins: list[Any]) -> None:
        """Take the fingerprints of the tasks that were enrolled, and forget the findings."""
        header = self._header
        header[fingerprint.FOUND] = 0
        if self._fresh_slots:
            header[fingerprint.SLOTS], header[fingerprint.SLOT_COUNT] = (
                self._fresh_slots.buffer_info()
            )
            self.check(self._params, grads, states, pins)
            header[fingerprint.SLOT_COUNT], header[fingerprint.SLOTS] = self._everything
            header[fingerprint.FOUND], self._fresh_slots = 0, array("q")

    def present(self) -> list[int]:
        """The slots that have a gradient."""
        slots: list[int] = (self.addresses.grads != 0).nonzero()[0].tolist()
        return slots

    def arrivals(self) -> list[int]:
        """Those of them that have no task that trains."""
        return [x for x in self.present() if not (x in self._tasks and self._tasks[x].trains)]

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
            weight, values = (
                local(params[slot]),
                [state.get(name) for name in self._tasks[slot].program.state_keys],
            )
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
        return found | MOVED * self._gradients_overlap()


def _written_by(task: Task) -> list[Span]:
    return [span for name, span in task.spans.items() if name != "grad"]


def _layout(x: object) -> object:
    if not isinstance(x, Tensor):
        return type(x)
    return type(x), x.shape, x.dtype, x.device, is_ordinary(x) and (x.stride(), fits_storage(x))


def _address(x: object) -> int:
    return (x.data_ptr() or 1) if isinstance(x, Tensor) and is_ordinary(x) else -1
