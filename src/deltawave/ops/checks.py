"""Refusing bad arguments, by name: what each was, and what is needed."""

from __future__ import annotations

import numbers
from collections.abc import Mapping, Sequence
from typing import TypeAlias

import torch

from deltawave.compiler.ir import BF16, BOOL, F16, F32, I32, I64, DType
from deltawave.ops.parts import Conv, Snapshots
from deltawave.ops.views import View

FLOATS = {torch.bfloat16: BF16, torch.float16: F16, torch.float32: F32}
TORCH_TYPES = {ours: theirs for theirs, ours in FLOATS.items()}
INTEGERS = {torch.int32: I32, torch.int64: I64}
_MAX_SNAPSHOTS = 1 << 20
BOOLS = {torch.bool: BOOL}
_LARGEST = torch.finfo(torch.float32).max

Shape: TypeAlias = Sequence[int | str]
"""A name stands for any size."""


class Checker:
    """Checks tensors against each other's device."""

    def __init__(self, label: str, first: object) -> None:
        self._label, self.device = label, _as_tensor(label, first).device

    def view(self, label: str, given: object, *shapes: Shape, types: Mapping[torch.dtype, DType] = FLOATS) -> View:
        tensor = _as_tensor(label, given)
        if tensor.dtype not in types:
            raise TypeError(f"{label} has type {tensor.dtype}; it needs {' or '.join(map(str, types))}")
        if tensor.device != self.device:
            raise ValueError(f"{label} is on {tensor.device}; it needs to be on {self.device}, with {self._label}")
        if not any(_matches(tensor.shape, shape) for shape in shapes):
            needed = " or ".join(dict.fromkeys(map(_show, shapes)))
            raise ValueError(f"{label} has shape {_show(tensor.shape)}; it needs {needed}")
        if tensor.is_neg():
            raise ValueError(f"{label} is a view that is negated lazily; it needs `resolve_neg()`")
        try:
            address = tensor.data_ptr() if tensor.untyped_storage().data_ptr() else 0
        except RuntimeError:
            address = 0
        if not address and tensor.numel():
            raise TypeError(f"{label} is a {type(tensor).__name__} without memory; it needs to be a plain tensor")
        if address % tensor.element_size():
            raise ValueError(f"{label} starts at an address that is no multiple of its elements' size")
        return View(label, types[tensor.dtype], tuple(tensor.shape), tensor.stride(), address)

    def indices(
        self, read: object, write: object, null_slot: object, rows: int, pool: View
    ) -> tuple[dict[str, View], dict[str, float]]:
        """The views and the scalars that address a pool."""
        given = {"read_indices": read, "write_indices": write}
        views = {name: self.view(name, x, [rows], types=INTEGERS) for name, x in given.items() if x is not None}
        slots = pool.shape[0]
        if read is None and rows > slots:
            raise ValueError(
                f"{pool.label} has {slots} slots; without read_indices it needs one for each of {rows} rows"
            )
        if null_slot is None:
            return views, {"slots": slots, "null_slot": -1}
        null_slot = integer("null_slot", null_slot, " or None")
        if read is None:
            raise ValueError(f"null_slot is {null_slot} but read_indices is None; it marks idle rows among those")
        return views, {"slots": slots, "null_slot": null_slot}

    def conv(self, conv: Conv, slots: int | str, channels: int) -> dict[str, View]:
        weight = self.view("conv.weight", conv.weight, [channels, "W"])
        width = weight.shape[1]
        if not 2 <= width <= 4:
            raise ValueError(f"conv.weight has width {width}; it needs 2, 3 or 4")
        views = {"taps": self.view("conv.state", conv.state, [slots, channels, width - 1]), "conv_weight": weight}
        return views if conv.bias is None else views | {"conv_bias": self.view("conv.bias", conv.bias, [channels])}

    def snapshots(self, snapshots: Snapshots, rows: int, state: View, taps: View | None) -> dict[str, View]:
        indices = self.view("snapshots.indices", snapshots.indices, [rows, "n"], types=INTEGERS)
        if indices.shape[1] > _MAX_SNAPSHOTS:
            raise ValueError(f"snapshots.indices has {indices.shape[1]} for each row; the limit is {_MAX_SNAPSHOTS}")
        views = {"snapshot_indices": indices}
        if snapshots.positions is not None:
            positions = self.view("snapshots.positions", snapshots.positions, indices.shape, types=INTEGERS)
            views["snapshot_positions"] = positions
        if snapshots.conv_state is not None and (taps is None or snapshots.state is None):
            raise ValueError(f"snapshots.conv_state is given; it needs {'snapshots.state' if taps else 'conv'} too")
        if snapshots.state is not None:
            pool = views["snapshot_state"] = self.view("snapshots.state", snapshots.state, ["slots", *state.shape[1:]])
            if taps is not None:
                shape = [pool.shape[0], *taps.shape[1:]]
                views["snapshot_taps"] = self.view("snapshots.conv_state", snapshots.conv_state, shape)
        return views


def with_type_of(source: View, out: View) -> View:
    if out.dtype is not source.dtype:
        raise TypeError(f"out has type {out.dtype.value}; it needs that of {source.label}, {source.dtype.value}")
    return out


def number(label: str, given: object) -> float:
    if not isinstance(given, numbers.Real) or isinstance(given, bool):
        raise TypeError(f"{label} is {_describe(given)}; it needs to be a number")
    if not abs(given) <= _LARGEST:  # type: ignore[operator]
        raise ValueError(f"{label} is {given}; it needs to be finite in float32")
    return float(given)


def integer(label: str, given: object, or_else: str = "") -> int:
    if not isinstance(given, numbers.Integral) or isinstance(given, bool):
        raise TypeError(f"{label} is {_describe(given)}; it needs to be an int{or_else}")
    if int(given).bit_length() > 63:
        raise ValueError(f"{label} is {given}; it needs to fit in an int64")
    return int(given)


def instance(label: str, given: object, kind: type, *, optional: bool = True) -> None:
    if not isinstance(given, kind) and not (optional and given is None):
        raise TypeError(f"{label} is {_describe(given)}; it needs to be a {kind.__name__}{' or None' * optional}")


def _as_tensor(label: str, given: object) -> torch.Tensor:
    if not isinstance(given, torch.Tensor):
        raise TypeError(f"{label} is {_describe(given)}; it needs to be a torch.Tensor")
    if given.layout != torch.strided or given.is_nested:
        raise TypeError(f"{label} is a sparse or nested tensor; it needs to be a strided one")
    return given


def _matches(shape: Sequence[int], wanted: Shape) -> bool:
    return len(shape) == len(wanted) and all(isinstance(w, str) or s == w for s, w in zip(shape, wanted, strict=True))


def _show(shape: Shape) -> str:
    return f"[{', '.join(map(str, shape))}]"


def _describe(given: object) -> str:
    if given is None or isinstance(given, str | int | float):
        return repr(given)[:40]
    kind = type(given)
    return f"a {'' if kind.__module__ == 'builtins' else kind.__module__ + '.'}{kind.__name__}"
