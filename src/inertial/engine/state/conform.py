"""Brings a parameter's state, as it is found, into the form that its program needs."""

from collections.abc import Callable, Collection, Mapping
from dataclasses import replace
from sys import intern
from typing import Any

import torch
from torch import Tensor

from inertial.engine.backends import convert
from inertial.engine.formats import (
    NAMES,
    SPARE,
    Blocks,
    Floats,
    Format,
    Part,
    Weights,
    converter,
    unkept,
)
from inertial.engine.params import Geometry, State, fits_storage, is_ordinary, local, share_like
from inertial.engine.programs import AVERAGE, AVERAGE_PRIMED, Program, average_format
from inertial.engine.state.keys import (
    VERSION,
    VERSION_KEY,
    MismatchError,
    has_started,
    note_for,
    stored_format,
    without,
)
from inertial.engine.state.signposts import Count
from inertial.rules import Buffer, Rule, Scalar

RESIDUALS = [Weights(dtype, bits) for dtype in SPARE for bits in (32, 24)]
ENGINE_SCALARS = ("step", AVERAGE_PRIMED)


class Conformer:
    """Checks one parameter's state and returns it anew; what it is given stays as it was.

    Args:
        loading: It comes from a checkpoint, so any float type and device will do. In a step,
            those would mean that the model has changed under its optimizer.
        is_ours: Whether a tensor may be kept, rather than copied.
    """

    def __init__(
        self,
        geometry: Geometry,
        loading: bool = False,
        is_ours: Callable[[Tensor], bool] = lambda _: True,
    ) -> None:
        self._geometry, self._loading, self._is_ours = geometry, loading, is_ours

    def conform(
        self,
        found: Mapping[str, Any],
        rule: Rule,
        program: Program,
        needs: Collection[str],
        scalar_device: torch.device,
    ) -> State:
        """Of the keys in `needs`, those that are missing are created."""
        state = {key: value for key, value in found.items() if key != VERSION_KEY}
        if (version := float(found.get(VERSION_KEY, VERSION))) > VERSION:
            raise MismatchError(
                f"its state has format version {version:g}, and this release of inertial reads "
                f"up to {VERSION}: upgrade inertial"
            )
        precision = program.precision
        buffers, started = rule.buffers, has_started(found, rule)

        scalars = {**program.scalars, AVERAGE_PRIMED: Scalar(float(AVERAGE in found))}
        for name in dict.fromkeys([*ENGINE_SCALARS, *rule.state]):
            if name not in buffers and (name in found or name in needs):
                value = found[name] if name in found else _initial(name, scalars[name], started)
                state[name] = self._scalar(name, value, precision.scalars, scalar_device)
        if type(state.get(AVERAGE_PRIMED)) is Tensor:
            state[AVERAGE_PRIMED].__class__ = Count

        for name, spec in buffers.items():
            wanted = precision.format_of(name, spec)
            stored = stored_format(found, name, spec)
            tensors = self._buffer(found, stored, wanted, needs, spec.starts_at_weight)
            if tensors and wanted.key != name:
                # Without this, torch's SGD would quietly start again from zero momentum.
                tensors[name] = note_for(wanted)
            state = without(state, name, spec) | tensors

        average = stored_format(found, AVERAGE, Buffer())
        state |= self._buffer(found, average, average_format(precision), needs)
        state = self._with_residual(state, precision.weights, needs)
        # Each step looks these keys up, which is quickest by identity.
        return {intern(key) if type(key) is str else key: x for key, x in state.items()}

    def decode(self, state: Mapping[str, Any], stored: Format) -> Tensor:
        """This rank's share of a buffer, as new plain floats."""
        geometry, plain = self._geometry, Floats("plain", self._geometry.compute_dtype)
        if isinstance(stored, Blocks):
            order = stored.order or tuple(range(geometry.param.dim()))
            if not geometry.whole_rows or sorted(order) != list(
                range(max(2, geometry.param.dim()))
            ):
                raise MismatchError(f"its {stored.key!r} was made for another shape or sharding")
            geometry = replace(geometry, order=order)
        shares = {key: self._share(state, key, part) for key, part in stored.parts.items()}
        values = self._geometry.empty(Part(plain.dtype))
        convert(converter(stored, plain), geometry, shares, {"plain": values})
        return values

    def master_weight(self, state: Mapping[str, Any]) -> Tensor:
        """This rank's share of the weight in float32 or wider, with any bits kept beside it."""
        geometry, plain = self._geometry, Floats("plain", self._geometry.compute_dtype)
        weights, shares = self._weight_parts(state)
        values = geometry.empty(Part(plain.dtype))
        convert(converter(weights, plain), geometry, shares, {"plain": values})
        return values

    def assign_weight(self, state: Mapping[str, Any], values: Tensor) -> None:
        """The reverse of `master_weight`: write these values to the weight and its extra bits."""
        weights, shares = self._weight_parts(state)
        if weights.residual is None:
            self._geometry.local.detach().copy_(values)
        else:
            kernel = converter(Floats("plain", values.dtype), weights)
            convert(kernel, self._geometry, {"plain": values}, shares)

    def _weight_parts(self, state: Mapping[str, Any]) -> tuple[Weights, dict[str, Tensor]]:
        dtype, shares = self._geometry.param.dtype.to_real(), {"weight": self._geometry.local}
        for weights in RESIDUALS:
            if weights.dtype == dtype and weights.residual and weights.residual[0] in state:
                key, residual_dtype = weights.residual
                return weights, shares | {key: self._share(state, key, Part(residual_dtype))}
        return Weights(dtype, 16), shares

    def _buffer(
        self,
        found: Mapping[str, Any],
        stored: Format | None,
        wanted: Format,
        needs: Collection[str],
        starts_at_weight: bool = False,
    ) -> State:
        geometry = self._geometry
        if stored == wanted:
            return {key: self._keep(found, key, part) for key, part in wanted.parts.items()}
        if stored is None and wanted.key not in needs:
            return {}
        shares = {key: geometry.empty(part).zero_() for key, part in wanted.parts.items()}
        if isinstance(stored, Floats):
            self._check_float_type(stored)
        if stored or starts_at_weight:
            values = self.decode(found, stored) if stored else self.master_weight(found)
            plain = Floats("plain", geometry.compute_dtype)
            convert(converter(plain, wanted), geometry, {"plain": values}, shares)
        return {key: geometry.spread(shares[key], part) for key, part in wanted.parts.items()}

    def _check_float_type(self, stored: Floats) -> None:
        dtype = self._geometry.param.dtype
        named = stored.key.endswith(f"_{NAMES.get(stored.dtype)}")
        if stored.dtype not in NAMES or not (self._loading or named or stored.dtype == dtype):
            raise MismatchError(
                f"it is {dtype}, but its {stored.key!r} is {stored.dtype}. After casting a model, "
                "convert the state with optimizer.load_state_dict(optimizer.state_dict())"
            )

    def _with_residual(self, state: State, weights: Weights, needs: Collection[str]) -> State:
        share = None
        for other in RESIDUALS:
            assert other.residual
            key, dtype = other.residual
            found = {key: state.pop(key, None)}
            # One that torch's class has cast to floats is stale as well: torch moved the weights.
            if getattr(found[key], "dtype", None) != dtype or other.dtype != weights.dtype:
                continue
            if other == weights:
                return state | {key: self._keep(found, key, Part(dtype))}
            if weights.residual:
                exact = self._share(found, key, Part(dtype)).int() << unkept(other.dtype, dtype)
                share = exact >> unkept(weights.dtype, weights.residual[1])
        if weights.residual and (share is not None or weights.residual[0] in needs):
            key, part = weights.residual[0], Part(weights.residual[1])
            room = self._geometry.empty(part)
            state[key] = self._geometry.spread(
                room.zero_() if share is None else room.copy_(share), part
            )
        return state

    def _keep(self, found: Mapping[str, Any], key: str, part: Part) -> Tensor:
        """The same values, in the layout that kernels expect."""
        geometry, tensor = self._geometry, found.get(key)
        share = self._share(found, key, part)
        assert isinstance(tensor, Tensor)
        if self._loading and tensor.is_sparse:  # torch's SGD keeps it so for sparse gradients
            return tensor.to(geometry.local.device, copy=True)
        laid_out = (
            geometry.in_order(share)
            if share.shape == geometry.local.shape
            else share.is_contiguous()
        )
        if laid_out and share is local(tensor) and is_ordinary(share) and self._is_ours(tensor):
            return tensor
        return geometry.spread(geometry.empty(part).copy_(share.detach()), part)

    def _share(self, found: Mapping[str, Any], key: str, part: Part) -> Tensor:
        geometry, tensor = self._geometry, found.get(key)
        if not isinstance(tensor, Tensor):
            raise MismatchError(f"its state lacks the tensor {key!r}")
        if tensor.shape != (shape := geometry.shape_of(part, whole=True)):
            raise MismatchError(
                f"its {key!r} has shape {tuple(tensor.shape)}, where {shape} is needed. "
                "Is it another model's? To prune or grow a parameter, use optimizer.edit_rows"
            )
        if tensor.dtype != geometry.dtype_of(part):
            raise MismatchError(f"its {key!r} is {tensor.dtype}, not {geometry.dtype_of(part)}")
        if not self._loading and tensor.device != geometry.param.device:
            raise MismatchError(
                f"it is on {geometry.param.device}, but its {key!r} is on {tensor.device}. After "
                "moving a model, call optimizer.load_state_dict(optimizer.state_dict())"
            )
        share = share_like(
            geometry.param, tensor if tensor.layout == torch.strided else tensor.to_dense()
        )
        if share.shape != geometry.shape_of(part) or (
            is_ordinary(share) and not fits_storage(share)
        ):
            raise MismatchError(f"the memory of its {key!r} has been freed or resized")
        return share.to(geometry.local.device)

    def _scalar(
        self, name: str, value: Tensor | float, dtype: torch.dtype, device: torch.device
    ) -> Tensor:
        if not isinstance(value, Tensor):
            with torch.inference_mode(False):
                return torch.tensor(float(value), dtype=dtype, device=device)
        if value.numel() != 1 or (is_ordinary(value) and not fits_storage(value)):
            raise MismatchError(f"its {name!r} must be one number, not {tuple(value.shape)}")
        if (
            (value.dtype, value.device, value.dim()) == (dtype, device, 0)
            and is_ordinary(value)
            and self._is_ours(value)
        ):
            return value
        with torch.inference_mode(False):
            return local(value).detach().reshape(()).to(device, dtype, copy=True)


def _initial(name: str, scalar: Scalar, started: bool) -> float:
    if not started or name == AVERAGE_PRIMED:
        return scalar.start
    if scalar.assumed is None:
        raise MismatchError(
            f"its state lacks {name!r}. Is it another algorithm's, or were its options changed?"
        )
    return scalar.assumed


def assign_weight(param: Tensor, state: Mapping[str, Any], values: Tensor) -> None:
    """Set a weight, and any bits that its state keeps beside it, to float32 or wider values."""
    Conformer(Geometry.of(param)).assign_weight(state, share_like(param, values))
