"""A GPU does its work after the CPU has queued it, and a CUDA graph does it again much later."""

from weakref import ref

import torch
from torch import Tensor

# A graph holds bare addresses and may outlive its plan, with no word of when it goes.
_in_graphs: dict[int, Tensor] = {}


def is_capturing() -> bool:
    """Whether work is being recorded in a CUDA graph, rather than done."""
    return torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()


def refuse_capture() -> None:
    """What a step sets up would be recorded, not done, and then done again at each replay."""
    if is_capturing():
        raise RuntimeError(
            "a step cannot be set up while a CUDA graph is being captured. Take a step first, "
            "with gradients for the same parameters, and another after loading a checkpoint or "
            "changing the groups"
        )


def keep_for_graphs(*tensors: Tensor) -> None:
    """Keep these alive until the process ends."""
    _in_graphs.update({id(tensor): tensor for tensor in tensors})


class Keeper:
    """Stops torch from reusing a plan's memory on one GPU while work that needs it may still run.

    Call it in each step, before the work is queued.
    """

    def __init__(self, device: torch.device) -> None:
        self._device = device
        # With no callbacks, in which Python would drop a signal's exception.
        self._references: list[ref[Tensor]] = []
        self._last_count = 0
        self._streams: set[torch.Stream] = set()  # those that torch knows to use all the tensors

    def add(self, *tensors: Tensor) -> None:
        """Watch over these for as long as their owner holds them."""
        self._references += map(ref, tensors)
        if len(self._references) > 2 * self._last_count:
            self._living()
        self._streams.clear()

    def _living(self) -> list[Tensor]:
        """The tensors that still exist. It forgets the others."""
        tensors = [x for reference in self._references if (x := reference()) is not None]
        self._references, self._last_count = list(map(ref, tensors)), len(tensors)
        return tensors

    def __call__(self) -> None:
        if is_capturing():
            keep_for_graphs(*self._living())
        elif self._device.type == "cuda":
            stream = torch.accelerator.current_stream(self._device)
            if stream not in self._streams:
                for tensor in self._living():
                    tensor.record_stream(stream)
                self._streams.add(stream)
