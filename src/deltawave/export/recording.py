"""Finding a call's launches by making the call, so that an export cannot differ from what the library runs."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from deltawave.compiler.ir import F32, DType, Kernel
from deltawave.compiler.targets import Target
from deltawave.kernels.request import Activation, Request
from deltawave.ops.checks import FLOATS
from deltawave.ops.decode import decode
from deltawave.ops.parts import Conv, Gate, Norm
from deltawave.runtime.devices import running_on
from deltawave.runtime.interface import Launch, Runtime

_ROWS = 2  # An axis of one element would lose its stride.
_CONV_WIDTH = 4
_TORCH_TYPES = {ours: theirs for theirs, ours in FLOATS.items()}


@dataclass(frozen=True)
class Layer:
    """A request, and the rest of what a kernel is specialised on."""

    request: Request
    inputs: DType
    activation: Activation
    lower_bound: float | None = None


class Step(NamedTuple):
    kernel: Kernel
    grid: Mapping[str, int]
    """Workgroups for each unit of some count, such as `per_row`. The grid is their sum."""
    scalars: Mapping[str, float]
    """The values of those that do not depend on the size of the batch or the pool."""


class Recording(NamedTuple):
    operation: str
    tensors: Mapping[str, tuple[str | None, Tensor]]
    """By the kernels' name for it: the count that its first axis follows, if any, and an example."""
    steps: Sequence[Step]


class _Recorder(Runtime):
    def __init__(self, target: Target) -> None:
        super().__init__(target, "cpu", f"the export for {target.name}")
        self.compiles_ahead = False
        self.launches: list[tuple[Kernel, int, Mapping[str, float]]] = []

    def _load(self, kernel: Kernel) -> Any:
        return kernel

    def _bind(
        self, kernel: Kernel, function: Any, grid: int, scalars: Mapping[str, float], sizes: Sequence[int]
    ) -> Launch:
        return lambda addresses: self.launches.append((kernel, grid, scalars))


def record_decode(layer: Layer, target: Target, config: str) -> Recording:
    tensors = _decode_tensors(layer)
    x = {name: tensor for name, (_, tensor) in tensors.items()}
    with running_on(recorder := _Recorder(target)):
        decode(
            *(x[name] for name in ("q", "k", "v", "a", "b", "state")),
            gate=Gate(x["A_log"], x["dt_bias"], layer.lower_bound),
            conv=Conv(x["taps"], x["conv_weight"]) if layer.request.conv else None,
            norm=Norm(x["z"], x["norm_weight"], activation=layer.activation) if layer.request.norm else None,
            read_indices=x["read_indices"],
            write_indices=x["write_indices"],
            out=x["out"],
            config=config,
        )
    steps = [
        Step(kernel, {"per_row": grid // _ROWS}, {k: v for k, v in scalars.items() if k not in ("rows", "slots")})
        for kernel, grid, scalars in recorder.launches
    ]
    return Recording("decode", tensors, steps)


def _decode_tensors(layer: Layer) -> dict[str, tuple[str | None, Tensor]]:
    """Without gaps, and never read."""
    request, inputs = layer.request, _TORCH_TYPES[layer.inputs]
    keys, values = (request.key_heads, request.key_dim), (request.value_heads, request.value_dim)
    heads = (request.value_heads,)
    decays = (*heads, request.key_dim) if request.kind == "kda" else heads

    def each(count: str, dtype: torch.dtype, *shape: int) -> tuple[str, Tensor]:
        return count, torch.empty(_ROWS, *shape, dtype=dtype, device="cpu")

    def weight(*shape: int) -> tuple[None, Tensor]:
        return None, torch.empty(shape, dtype=_TORCH_TYPES[F32], device="cpu")

    shapes = {"out": values, "q": keys, "k": keys, "v": values, "a": decays, "b": heads}
    tensors: dict[str, tuple[str | None, Tensor]] = {name: each("rows", inputs, *shapes[name]) for name in shapes}
    tensors |= {name: each("rows", torch.int32) for name in ("read_indices", "write_indices")}
    _, state = each("slots", _TORCH_TYPES[request.state], *values, request.key_dim)
    tensors["state"] = "slots", state.view(*state.mT.shape).mT if request.layout == "dv" else state
    tensors |= {"A_log": weight(*heads), "dt_bias": weight(*decays)}
    if request.conv:
        tensors["taps"] = each("slots", inputs, request.channels, _CONV_WIDTH - 1)
        tensors["conv_weight"] = weight(request.channels, _CONV_WIDTH)
    if request.norm:
        tensors |= {"z": each("rows", inputs, *values), "norm_weight": weight(request.value_dim)}
    return tensors
