"""How the Triton backend's tables, addresses and options reach a GPU.

The CPU runs ahead of the GPU. So it never writes what a queued step may still read: an upload
leaves from a pinned buffer whose last copy has run, and the stream puts it after the kernels of the
step before.
"""

from collections import deque
from contextlib import AbstractContextManager
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from inertial.engine import private
from inertial.engine.backends.queueing import is_capturing, keep_for_graphs
from inertial.engine.backends.sweep import Workspace
from inertial.engine.params import Task
from inertial.engine.tracing import GroupOptions


class Inbox:
    """Calling it sends the device what changes from step to step, as one array of 64-bit words.

    The gradients' addresses come first, then the weights', and then each group's options.
    """

    def __init__(self, workspace: Workspace, device: torch.device) -> None:
        self.device, self._is_cuda = device, device.type == "cuda"
        self._keeper = workspace.keeper
        self._slots, self._parts = len(workspace.addresses.grads), [*workspace.addresses]
        self._starts: dict[GroupOptions, int] = {}
        for options in workspace.options:
            self._starts[options] = sum(map(len, self._parts))
            self._parts.append(options.numbers.view(np.int64))
        self._words = self.place(np.zeros(sum(map(len, self._parts)), np.int64))
        self._numbers = self._words.view(torch.float64)
        self._staging = Staging(self._words)
        self._delivered = b""  # the last upload
        self._in_graph = False  # then a replay may overwrite that at any time

    @staticmethod
    def of(workspace: Workspace, device: torch.device) -> "Inbox":
        """The one that all the workspace's sweeps share."""
        inbox = workspace.on_start.get(Inbox)
        if not isinstance(inbox, Inbox):
            inbox = workspace.on_start[Inbox] = Inbox(workspace, device)
        return inbox

    def current_device(self) -> AbstractContextManager[Any]:
        return torch.cuda.device(self.device.index if self._is_cuda else -1)  # -1 does nothing

    def place(self, values: NDArray[Any]) -> Tensor:
        """A table on the device. Whoever uses it keeps it alive."""
        with self.current_device(), torch.inference_mode(False):
            source = torch.from_numpy(values)
            table = torch.empty(source.shape, dtype=source.dtype, device=self.device)
            table.copy_(source.pin_memory() if self._is_cuda else source, non_blocking=True)
        self._keeper.add(table)
        return table

    def addresses(self, task: Task) -> tuple[int, int, int]:
        """Where the device finds its gradient's address, its weight's address and its options."""
        words = task.slot, self._slots + task.slot, self._starts[task.options]
        grad, weight, options = (self._words.data_ptr() + 8 * word for word in words)
        return grad, weight, options

    def option_address(self, options: GroupOptions, name: str) -> int:
        return self._words.data_ptr() + 8 * (self._starts[options] + options.slot_of(name))

    def __call__(self) -> None:
        with self.current_device():
            capturing = is_capturing()
            self._in_graph |= capturing
            words = b"".join(self._parts)  # type: ignore[arg-type]
            if self._in_graph or words != self._delivered:
                self._staging.upload(words, capturing)
                self._delivered = words
            cells, values = [], []
            for options, start in self._starts.items():
                for slot, value in options.on_device.items():
                    cells.append(self._numbers[start + slot])
                    values.append(value.detach().reshape(()))
            if cells:
                private.need("foreach_copy", "an option that is on the GPU")(cells, values)


class Staging:
    """The pinned buffers from which one tensor on the device is filled, the oldest first."""

    def __init__(self, target: Tensor) -> None:
        self._target = target
        # One is always spare, so that a capture need not ask about events, which it may not.
        self._spare: Tensor | None = self._allocate()
        self._used: deque[tuple[Tensor, Any]] = deque()

    def upload(self, words: bytes, capturing: bool) -> None:
        event = None
        if capturing:  # each replay copies from it again
            buffer, self._spare = self._allocate() if self._spare is None else self._spare, None
            keep_for_graphs(buffer)
        elif self._used and self._used[0][1].query():
            buffer, event = self._used.popleft()
        else:
            buffer, event = self._allocate(), torch.Event(self._target.device)
        buffer.numpy()[:] = np.frombuffer(words, np.int64)
        self._target.copy_(buffer, non_blocking=True)
        if event is not None:
            if self._target.is_cuda:
                event.record(torch.accelerator.current_stream(self._target.device))
            self._used.append((buffer, event))
            self._spare = self._allocate() if self._spare is None else self._spare

    def _allocate(self) -> Tensor:
        pinned = self._target.is_cuda
        return torch.empty(len(self._target), dtype=torch.int64, device="cpu", pin_memory=pinned)
