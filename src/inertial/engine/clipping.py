"""What `max_grad_norm` has seen: the last norm, and the steps that it skipped."""

import math
import warnings

import torch
from torch import Tensor


class ClipRecord:
    """A GPU counts its own skips. The host hears of them a step or two later, without waiting."""

    def __init__(self) -> None:
        self._norm: float | Tensor | None = None
        self._skipped = 0
        self._skipped_on_device: Tensor | None = None
        self._warned = False

    @property
    def norm(self) -> Tensor | None:
        if self._norm is None:
            return None
        return (
            self._norm.clone()
            if isinstance(self._norm, Tensor)
            else torch.tensor(self._norm, dtype=torch.float64, device="cpu")
        )

    @property
    def skipped(self) -> int:
        on_device = self._skipped_on_device
        return self._skipped + (0 if on_device is None else int(on_device))

    def note(self, norm: float | Tensor) -> None:
        if isinstance(norm, float):
            self._norm = norm
            if not norm < math.inf:
                self._skipped += 1
                self._warn()
            return
        if self._skipped_on_device is None or self._skipped_on_device.device != norm.device:
            self._skipped = self.skipped
            with torch.inference_mode(False):
                self._norm_on_device = torch.empty_like(norm)
                self._skipped_on_device = torch.zeros((), dtype=torch.int64, device=norm.device)
                self._news = torch.zeros(
                    (), dtype=torch.int64, device="cpu", pin_memory=norm.is_cuda
                )
        # Always in one place, which a CUDA graph's replays write too.
        self._norm = self._norm_on_device.copy_(norm)
        self._skipped_on_device += ~(norm < math.inf)
        if not self._warned:
            self._news.copy_(self._skipped_on_device, non_blocking=True)
            if self._news.item():  # whichever earlier copy has landed
                self._warn()

    def __getstate__(self) -> dict[str, object]:
        return {**vars(self), "_skipped": self.skipped, "_skipped_on_device": None, "_news": None}

    def _warn(self) -> None:
        if not self._warned:
            self._warned = True
            warnings.warn(
                "a step was skipped because its gradient was not finite. "
                "optimizer.skipped_steps counts these; there is no further warning",
                RuntimeWarning,
                stacklevel=6,
            )
