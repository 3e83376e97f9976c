"""What `max_grad_norm` has seen: the last norm, and the steps that it skipped."""

import math
import warnings

import torch
from torch import Tensor


class ClipRecord:
    """A GPU counts its own skips. The CPU hears of them a step or two later, without waiting."""

    _tally: Tensor | None = (
        None  # the GPU's last norm and its count, which graphs' replays write too
    )

    def __init__(self) -> None:
        self._norm: float | Tensor | None = None
        self._skipped = 0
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
        return self._skipped + (0 if self._tally is None else int(self._tally[1]))

    def note(self, norm: float | Tensor, tally: Tensor | None) -> None:
        self._norm = norm
        if isinstance(norm, float) or tally is None:
            if not norm < math.inf:
                self._skipped += 1
                self._warn()
            return
        if tally is not self._tally:
            self._skipped, self._tally = self.skipped, tally
            with torch.inference_mode(False):
                self._news = torch.zeros(
                    2, dtype=tally.dtype, device="cpu", pin_memory=tally.is_cuda
                )
        if not self._warned:
            self._news.copy_(tally, non_blocking=True)
            if self._news.tolist()[1]:  # whichever earlier copy has landed
                self._warn()

    def __getstate__(self) -> dict[str, object]:
        return {"_norm": self.norm, "_skipped": self.skipped, "_warned": self._warned}

    def _warn(self) -> None:
        if not self._warned:
            self._warned = True
            warnings.warn(
                "a step was skipped because its gradient was not finite. "
                "optimizer.skipped_steps counts these; there is no further warning",
                RuntimeWarning,
                stacklevel=6,
            )
