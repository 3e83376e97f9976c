"""Entries of a state that tell code which takes them for per-weight tensors what to do instead.

Code that prunes or grows a parameter, as in Gaussian splatting, indexes and concatenates them.
Saved or copied, each becomes a plain value again.
"""

from typing import Any, NoReturn

import torch
from torch import Tensor

_ADVICE = "To prune or grow a parameter with all its state, use optimizer.edit_rows"


class Note(str):
    """The text that stands under torch's key while a buffer is kept under another."""

    __slots__ = ()

    def __getitem__(self, index: object) -> NoReturn:
        raise TypeError(self._complaint())

    def __getattr__(self, name: str) -> NoReturn:
        raise AttributeError(self._complaint())

    @classmethod
    def __torch_function__(cls, *_: object, **__: object) -> NoReturn:
        raise TypeError(cls("kept in a narrow format")._complaint())

    def __reduce__(self) -> tuple[Any, ...]:
        return str, (str(self),)

    def _complaint(self) -> str:
        return f"this entry of the state is no tensor: it is {self}. {_ADVICE}"


class Count(Tensor):
    """The average's count: one number in the state, where torch's optimizers have only "step"."""

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        try:
            return Tensor.__torch_function__(func, (), args, kwargs)  # type: ignore[no-untyped-call]
        except (IndexError, RuntimeError) as error:
            if func in (Tensor.__getitem__, Tensor.__setitem__, torch.cat):
                error.args = (f"'ema_primed' is one number for the whole parameter. {_ADVICE}",)
            raise

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.detach().__reduce_ex__(protocol)

    def __deepcopy__(self, memo: object) -> Tensor:
        return self.clone()
