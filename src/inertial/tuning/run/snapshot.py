"""Borrow a model, and give it back exactly as it was."""

from collections import OrderedDict
from collections.abc import Callable, Iterator
from copy import copy
from types import TracebackType
from typing import Any, Self

import torch
from torch import Tensor, nn
from torch.autograd.graph import get_gradient_edge
from torch.utils.weak import WeakTensorKeyDictionary

from inertial.engine import private
from inertial.tuning.run.randomness import RandomState, generators_in

HALF = (torch.float16, torch.bfloat16)
_TENSOR_TABLES = ("_parameters", "_buffers")


class Snapshot:
    """Inside its `with` block the model is in training mode and may be changed at will.

    Weights are changed in place, because a loss may hold its own reference to them, and through
    `.data`, so that a graph that awaits its backward pass stays valid. Buffers are replaced by
    copies. With `widen`, half-precision weights and buffers are replaced by float32 copies.
    """

    def __init__(
        self, model: nn.Module, trained: list[Tensor], batches: object, widen: bool = False
    ) -> None:
        self._model = model
        self._widen = widen
        self._modules = [
            (module, module.training, dict(vars(module)), dict(module._buffers.items()))
            for module in model.modules()
        ]
        # Hooks and caches that a forward pass adds to must go when its attributes do.
        self._containers = [
            (value, copy(value))
            for module in model.modules()
            for name, value in vars(module).items()
            if type(value) in (dict, OrderedDict, list, set) and name not in _TENSOR_TABLES
        ]
        # Tensors that are plain attributes, which a forward pass may change in place.
        self._loose = [
            (value, _version(value), value.to("cpu", copy=True))
            for module in model.modules()
            for value in vars(module).values()
            if type(value) is Tensor
            and not (value.requires_grad or value.is_inference() or value.is_meta)
        ]
        self._slots = [
            (module, name, param)
            for module in model.modules()
            for name, param in module.named_parameters(recurse=False, remove_duplicate=False)
        ]
        params = dict.fromkeys([*model.parameters(), *trained])
        self._values = {param: param.detach().to("cpu", copy=True) for param in params}
        self._memory = {param: param.data for param in params}  # a forward pass may rebind it
        # Weak, because a loss may make new leaves at every call.
        self._grads: Any = WeakTensorKeyDictionary()
        self._hooks_of = private.need("grad_hooks", "tune or diagnose").__get__
        self._hooks: list[tuple[dict[Any, Any], dict[Any, Any]]] = []
        self.wide: dict[Tensor, Tensor] = {
            param: nn.Parameter(param.detach().float(), param.requires_grad)
            for param in model.parameters()
            if widen and param.dtype in HALF
        }
        self._generators = list(generators_in([*model.modules(), batches]))
        self._devices = {param.device for param in params}
        self.random = self.random_now()

    def __enter__(self) -> Self:
        try:
            for param in self._values:
                self._shield(param)
            self._set_parameters(self.wide)
            self.rewind_modules()
        except BaseException:
            _uninterrupted(self._restore)
            raise
        return self

    def __exit__(
        self, kind: type | None, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        _uninterrupted(self._restore)

    def random_now(self) -> RandomState:
        return RandomState(self._devices, self._generators)

    def shield_leaves(self, loss: Tensor) -> None:
        """Protect the gradients of what the loss reaches outside the model, such as a critic."""
        for leaf in _leaves(loss):
            if leaf not in self._grads:
                self._shield(leaf)

    def rewind_weights(self) -> None:
        for param, value in self._values.items():
            self.wide.get(param, param).data.copy_(value)

    def rewind_modules(self) -> None:
        """Undo what forward passes leave behind: running statistics, caches and counters."""
        copies: dict[int, Tensor] = {}  # so that a shared buffer stays shared

        def copied(buffer: Tensor) -> Tensor:
            dtype = torch.float32 if self._widen and buffer.dtype in HALF else buffer.dtype
            return copies.setdefault(id(buffer), buffer.to(dtype, copy=True))

        self._set_modules(copied)
        # A model that is training keeps its frozen parts, such as batch norm, in eval mode.
        if not self._model.training:
            self._model.train()

    def _shield(self, leaf: Tensor) -> None:
        self._grads[leaf] = leaf.grad
        leaf.grad = None
        # These hooks are how an optimizer steps inside backward, which must not happen here.
        if live := self._hooks_of(leaf):
            self._hooks.append((live, dict(live)))
            live.clear()

    def _set_modules(self, convert: Callable[[Tensor], Tensor]) -> None:
        for tensor, version, value in self._loose:
            if _version(tensor) != version:
                tensor.data.copy_(value)
        for live, contents in self._containers:
            if live or contents:
                live.clear()
                (live.extend if isinstance(live, list) else live.update)(contents)
        for module, training, attributes, buffers in self._modules:
            for name in vars(module).keys() - attributes.keys():
                del vars(module)[name]
            vars(module).update(attributes)
            if module.training != training:  # a scripted module keeps it elsewhere
                module.training = training
            for name in set(module._buffers.keys()) - buffers.keys():
                del module._buffers[name]
            for name, buffer in buffers.items():
                module._buffers[name] = None if buffer is None else convert(buffer)

    def _set_parameters(self, replacements: dict[Tensor, Tensor]) -> None:
        for module, name, param in self._slots:
            module._parameters[name] = replacements.get(param, param)  # type: ignore[assignment]

    def _restore(self) -> None:
        self._set_parameters({})
        self._set_modules(lambda buffer: buffer)
        for param, value in self._values.items():
            param.data = self._memory[param].copy_(value)
        for leaf, grad in list(self._grads.items()):
            leaf.grad = grad
        for live, hooks in self._hooks:
            live.update(hooks)
        self.random.restore()
        torch.clear_autocast_cache()


def _version(tensor: Tensor) -> object:
    return private.need("version", "restoring a module's plain tensors").__get__(tensor)


def _leaves(loss: Tensor) -> Iterator[Tensor]:
    """The tensors whose `.grad` the loss's backward pass would add to."""
    adds_to_leaf: Any = type(get_gradient_edge(torch.empty(0, requires_grad=True)).node)
    pending: list[Any] = [loss.grad_fn]
    seen = set()
    while pending:
        if (node := pending.pop()) is None or node in seen:
            continue
        seen.add(node)
        pending += [parent for parent, _ in node.next_functions]
        if type(node) is adds_to_leaf:
            yield node.variable


def _uninterrupted(action: Callable[[], None]) -> None:
    """Start again after a Ctrl-C, which must not leave the model half restored."""
    try:
        action()
    except KeyboardInterrupt:
        _uninterrupted(action)
        raise
