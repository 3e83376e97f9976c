"""Gives the interpreter pieces of a good size: large tensors sliced, and small ones joined."""

import math
from collections.abc import Iterator, Mapping
from functools import cache
from itertools import accumulate
from typing import Any, NamedTuple

import torch
from torch import Tensor

from inertial.engine import private
from inertial.engine.backends.fallback.interpreter import POSITION, Values, interpreters, sent
from inertial.engine.params import Geometry
from inertial.engine.tracing import Kernel, Op, Scope

Tensors = Mapping[str, Tensor]  # one parameter's, by name


class Sizes(NamedTuple):
    """In elements. Temporaries stay in a CPU's cache, and small beside a GPU's memory."""

    piece: int
    largest_joined: int  # up to here, a call is likely to take longer than its arithmetic


def sizes_for(weight: Tensor) -> Sizes:
    return Sizes(2**19, 2**14) if weight.is_cpu else Sizes(2**22, 2**21)


def copy_all(targets: list[Tensor], sources: Any) -> None:
    private.need("foreach_copy", 'the "torch" backend')(targets, sources)


@cache
def _streams(kernel: Kernel) -> dict[tuple[str, int], Op]:
    """A load or store for each tensor that the kernel sweeps."""
    accesses = (op for op in kernel.update if op.name in ("load", "store"))
    return {op.detail: op for op in accesses if op.scope != Scope.TENSOR}


@cache
def _needs_positions(kernel: Kernel) -> bool:
    return any(op.name == "position" for op in kernel.update)


def _as(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    return tensor if tensor.dtype == dtype else tensor.view(dtype)


def store(target: Tensor, value: Tensor, skip: Tensor | None) -> None:
    """Copy, unless the flag `skip`, which is on the device, is true."""
    value = sent(value, target.device)
    value = value.reshape(target.shape) if value.numel() == target.numel() else value
    target.copy_(value if skip is None else torch.where(skip, target, value))


def _run(
    kernel: Kernel,
    inputs: Values,
    targets: Values,
    in_place: bool | None,
    shape: tuple[int, int],
    skip: Tensor | None,
) -> dict[int, Tensor]:
    """Apply the kernel to one piece. Returns the values to be summed."""
    direct = None if in_place is None else targets if in_place and skip is None else {}
    results = interpreters(kernel)[1].run(inputs, direct, shape)
    for key in results.keys() & targets.keys():
        if (value := results.pop(key)) is not targets[key]:
            store(targets[key], value, skip)
    return results


def sweep_slices(
    kernel: Kernel,
    geometry: Geometry,
    tensors: Tensors,
    coefficients: Values,
    skip: Tensor | None = None,
    is_shared: bool = False,
) -> Iterator[dict[int, Tensor]]:
    """Apply a kernel to one parameter of any layout, some rows at a time, and yield what it sums.

    Args:
        is_shared: Its tensors may overlap, so nothing is written until all has been read.
    """
    weight = geometry.local
    if not weight.numel():
        return
    row_length = geometry.row_length
    rows, width = weight.numel() // row_length, row_length * (2 if weight.is_complex() else 1)
    streams = {
        key: _in_order(tensors[key[0]], op, geometry) for key, op in _streams(kernel).items()
    }
    is_plain = all(type(x) is Tensor for x in streams.values())
    is_dense = is_plain and all(map(Tensor.is_contiguous, streams.values()))
    in_place = is_dense and not is_shared if is_plain else None
    if is_dense:
        streams = {
            key: x if x.dim() == 2 and x.size(0) == rows else x.view(rows, -1)
            for key, x in streams.items()
        }
    stride = math.ceil(rows / math.ceil(weight.numel() / sizes_for(weight).piece))
    for start in range(0, rows, stride):
        stop = min(start + stride, rows)
        targets = {key: x[start:stop] for key, x in streams.items()} if stride < rows else streams
        inputs = {**coefficients, **targets}
        if not is_dense:
            inputs |= {key: x.reshape(stop - start, -1) for key, x in targets.items()}
        if _needs_positions(kernel):
            places = torch.arange(start * width, stop * width, device=weight.device)
            inputs[POSITION] = places.to(torch.int32).view(-1, width)
        yield _run(kernel, inputs, targets, in_place, (stop - start, width), skip)


def _in_order(tensor: Tensor, op: Op, geometry: Geometry) -> Tensor:
    """A view of real numbers of the operation's type, with the dimensions in memory order."""
    tensor, order = tensor.detach(), geometry.order
    if op.scope == Scope.ELEMENT and not (order and geometry.is_row_major):
        tensor = tensor.permute(order) if order else tensor[None]
    if op.detail[0] == "grad" and (tensor.is_neg() or tensor.is_conj()):
        tensor = tensor.resolve_conj().resolve_neg()
    return _as(torch.view_as_real(tensor) if tensor.is_complex() else tensor, op.dtype)


def convert(kernel: Kernel, geometry: Geometry, sources: Tensors, targets: Tensors) -> None:
    """Apply a kernel that reads only `sources`, and has no options."""
    with torch.no_grad():
        coefficients = interpreters(kernel)[0].run(field_values([geometry], torch.device("cpu")))
        list(sweep_slices(kernel, geometry, {**sources, **targets}, coefficients))


def field_values(geometries: list[Geometry], device: torch.device) -> dict[str, Tensor]:
    """Each of `Geometry.fields`, for all these parameters."""
    fields = [geometry.fields for geometry in geometries]
    return {
        name: integers([x[name] for x in fields], device).squeeze(0).int() for name in fields[0]
    }


def integers(values: list[int], device: torch.device) -> Tensor:
    return torch.tensor(values, dtype=torch.int64, device="cpu").to(device, non_blocking=True)


class Joined:
    """Small parameters that are copied end to end, so that each operation is one call for all.

    Args:
        room: Scratch tensors by name and type, which all that are joined for one sweep share.

    Attributes:
        lengths: The number of elements in each.
        memory: The tensors that it holds on their device.
    """

    def __init__(
        self,
        kernel: Kernel,
        geometries: list[Geometry],
        example: Tensors,
        room: dict[tuple[str, torch.dtype], Tensor],
    ) -> None:
        self._kernel, self._device = kernel, geometries[0].local.device
        self._width = geometries[0].row_length if kernel.blocked else 1
        self.lengths = [geometry.local.numel() for geometry in geometries]
        rows = [length // self._width for length in self.lengths]
        self._row_count, self._rows = sum(rows), integers(rows, self._device)
        self._shape = self._row_count, self._width
        self._starts = integers([0, *accumulate(self.lengths[:-1])], self._device)
        self._streams: dict[Any, Tensor] = {}
        self._parts: dict[str, list[Tensor]] = {}
        for key, op in _streams(kernel).items():
            like = example[key[0]]
            width = like.shape[1] if op.scope == Scope.BLOCK else self._width
            size, kind = self._row_count * width, (key[0], like.dtype)
            if kind not in room or len(room[kind]) < size:
                room[kind] = torch.empty(size, dtype=like.dtype, device=self._device)
            stream = room[kind][:size].view(-1, width)
            self._streams[key], parts = _as(stream, op.dtype), stream.split(rows)
            if op.scope == Scope.ELEMENT:
                parts = map(Geometry.within, geometries, parts)
            self._parts[key[0]] = list(parts)
        self.memory = [self._rows, self._starts, *self._streams.values()]
        names = {(op.name, op.detail[0]) for op in kernel.update if op.name in ("load", "store")}
        self._read = [name for name in self._parts if ("load", name) in names]
        self._written = [name for name in self._parts if ("store", name) in names]

    def sweep(
        self, members: list[Tensors], coefficients: Values, skip: Tensor | None
    ) -> dict[int, Tensor]:
        """Apply the kernel, given one of each coefficient for all or one for each member."""
        for name in self._read if skip is None else self._parts:
            copy_all(self._parts[name], [tensors[name] for tensors in members])
        inputs = {key: self._by_row(x) if x.dim() else x for key, x in coefficients.items()}
        if _needs_positions(self._kernel):
            places = torch.arange(self._row_count * self._width, device=self._device)
            inputs[POSITION] = (places.view(-1, self._width) - self._by_row(self._starts)).int()
        sums = _run(self._kernel, inputs | self._streams, self._streams, True, self._shape, skip)
        for name in self._written:
            copy_all([tensors[name] for tensors in members], self._parts[name])
        return sums

    def _by_row(self, values: Tensor) -> Tensor:
        values = sent(values, self._device)
        return values.repeat_interleave(self._rows, output_size=self._row_count)[:, None]
