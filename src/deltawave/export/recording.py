"""Finding a call's launches by making the call, so that an export cannot differ from what the library runs."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeAlias

import torch
from torch import Tensor

from deltawave.compiler.ir import F32, I32, DType, Kernel
from deltawave.compiler.targets import Target
from deltawave.dispatch.prefill import choose_prefill
from deltawave.kernels.prefill.passes import STRETCH
from deltawave.kernels.request import Activation, Request
from deltawave.ops.checks import TORCH_TYPES
from deltawave.ops.decode import decode
from deltawave.ops.layer import MAX_ROW_HEADS
from deltawave.ops.parts import Conv, Gate, Norm
from deltawave.ops.prefill import prefill
from deltawave.runtime.devices import running_on
from deltawave.runtime.interface import Launch, Runtime

_ROWS = 2  # An axis of one element would lose its stride.
_CONV_WIDTH = 4
_MAX_HEADS = 1024

Tensors: TypeAlias = dict[str, tuple[str | None, Tensor]]
"""By the kernels' name for it: the count that its first axis follows, if any, and an example."""
_Launch: TypeAlias = tuple[Kernel, int, Mapping[str, float]]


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
    tensors: Tensors
    steps: Sequence[Step]


class _Recorder(Runtime):
    def __init__(self, target: Target) -> None:
        super().__init__(target, "cpu", f"the export for {target.name}")
        self.compiles_ahead = False
        self.launches: list[_Launch] = []

    def _load(self, kernel: Kernel) -> Any:
        return kernel

    def _bind(
        self, kernel: Kernel, function: Any, grid: int, scalars: Mapping[str, float], sizes: Sequence[int]
    ) -> Launch:
        return lambda addresses: self.launches.append((kernel, grid, scalars))


def record_decode(layer: Layer, target: Target, config: str) -> Recording:
    tensors = _tensors(layer, "rows", _ROWS, _ROWS)
    launches = _record(decode, layer, target, config, tensors)
    return Recording(
        "decode", tensors, [Step(x, {"per_row": grid // _ROWS}, _fixed(scalars)) for x, grid, scalars in launches]
    )


def record_prefill(layer: Layer, target: Target, config: str) -> Recording:
    """With `cu_seqlens` and `has_initial_state`. A grid's rule comes from three calls of different sizes."""

    def record(rows: int, tokens: int) -> tuple[Tensors, list[_Launch]]:
        tensors = _tensors(layer, "tokens", tokens, rows)
        tensors["cu_seqlens"] = "rows + 1", torch.empty(rows + 1, dtype=torch.int32, device="cpu")
        tensors["has_initial_state"] = "rows", torch.empty(rows, dtype=torch.bool, device="cpu")
        return tensors, _record(prefill, layer, target, config, tensors)

    tensors, launches = record(_ROWS, STRETCH)
    more_rows, more_tokens = (
        [grid for _, grid, _ in record(*x)[1]] for x in ((_ROWS + 1, STRETCH), (_ROWS, 2 * STRETCH))
    )
    steps = []
    for (kernel, grid, scalars), *larger in zip(launches, more_rows, more_tokens, strict=True):
        per_row, per_stretch = (other - grid for other in larger)
        rule = {"fixed": grid - _ROWS * per_row - per_stretch, "per_row": per_row, f"per_{STRETCH}_tokens": per_stretch}
        steps.append(
            Step(
                kernel,
                {unit: n for unit, n in rule.items() if n},
                _fixed(scalars) | {"search_steps": MAX_ROW_HEADS.bit_length()},
            )
        )

    types = TORCH_TYPES | {I32: torch.int32}
    pipeline = choose_prefill(layer.request, target, (layer.inputs,) * 3, 1.0, config)["many"].pipeline
    for name, (dtype, shape, unit) in pipeline.workspace.items():
        example = torch.empty(_ROWS, *shape, dtype=types[dtype], device="cpu")
        tensors[name] = "tokens" if unit == "token" else "rows + 2", example
    return Recording("prefill", tensors, steps)


def _record(
    operation: Callable[..., Tensor], layer: Layer, target: Target, config: str, tensors: Tensors
) -> list[_Launch]:
    x = {name: tensor for name, (_, tensor) in tensors.items()}
    by_name = ("read_indices", "write_indices", "cu_seqlens", "has_initial_state", "out")
    with running_on(recorder := _Recorder(target)):
        operation(
            *(x[name] for name in ("q", "k", "v", "a", "b", "state")),
            gate=Gate(x["A_log"], x["dt_bias"], layer.lower_bound),
            conv=Conv(x["taps"], x["conv_weight"]) if layer.request.conv else None,
            norm=Norm(x["z"], x["norm_weight"], activation=layer.activation) if layer.request.norm else None,
            config=config,
            **{name: x[name] for name in by_name if name in x},
        )
    return recorder.launches


def _fixed(scalars: Mapping[str, float]) -> dict[str, float]:
    return {name: value for name, value in scalars.items() if name not in ("rows", "slots", "tokens")}


def _tensors(layer: Layer, leading: str, length: int, rows: int) -> Tensors:
    """Without gaps, and never read. The inputs' first axis is named `leading`, and has this `length`."""
    request, inputs = layer.request, TORCH_TYPES[layer.inputs]
    if request.value_heads > _MAX_HEADS:
        raise ValueError(f"the layer has {request.value_heads} value heads; an export has at most {_MAX_HEADS}")
    keys, values = (request.key_heads, request.key_dim), (request.value_heads, request.value_dim)
    heads = (request.value_heads,)
    decays = (*heads, request.key_dim) if request.kind == "kda" else heads

    def each(count: str, dtype: torch.dtype, *shape: int) -> tuple[str, Tensor]:
        return count, torch.empty(length if count == leading else rows, *shape, dtype=dtype, device="cpu")

    def weight(*shape: int) -> tuple[None, Tensor]:
        return None, torch.empty(shape, dtype=TORCH_TYPES[F32], device="cpu")

    shapes = {"out": values, "q": keys, "k": keys, "v": values, "a": decays, "b": heads}
    tensors: Tensors = {name: each(leading, inputs, *shapes[name]) for name in shapes}
    tensors |= {name: each("rows", torch.int32) for name in ("read_indices", "write_indices")}
    _, state = each("slots", TORCH_TYPES[request.state], *values, request.key_dim)
    tensors["state"] = "slots", state.view(*state.mT.shape).mT if request.layout == "dv" else state
    tensors |= {"A_log": weight(*heads), "dt_bias": weight(*decays)}
    if request.conv:
        tensors["taps"] = each("slots", inputs, request.channels, _CONV_WIDTH - 1)
        tensors["conv_weight"] = weight(request.channels, _CONV_WIDTH)
    if request.norm:
        tensors |= {"z": each(leading, inputs, *values), "norm_weight": weight(request.value_dim)}
    return tensors
