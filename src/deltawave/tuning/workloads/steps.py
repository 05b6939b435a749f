"""A shape's tensors, in enough sets that no call finds its state in a cache, and the right answer for the first."""

from __future__ import annotations

import functools
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from deltawave import reference
from deltawave.kernels.family import Family
from deltawave.kernels.layer.example import CONV_WIDTH
from deltawave.ops.checks import TORCH_TYPES
from deltawave.ops.parts import Conv, Gate, Norm
from deltawave.runtime.devices import running_on
from deltawave.runtime.interface import Runtime
from deltawave.tuning.shapes import Shape
from deltawave.tuning.workloads.base import Arm, Workload

_ROTATED_BYTES = 1 << 30
_MIN_SETS = 4
_REFERENCE_BYTES_PER_ELEMENT = 56  # It holds seven float64 copies of a batch's states.


class InputSet(NamedTuple):
    qkv: Tensor
    a: Tensor
    b: Tensor
    z: Tensor
    slots: Tensor


class Steps(Workload):
    """Slot 0 is left out, since the engines pad with it. A row has a slot for each of its tokens."""

    method = "bf16 inputs; one call on cold state"
    columns = {"floor_us": "floor", "us_without_dependent_launch": "no overlap", "us_without_conv_and_norm": "unfused"}  # noqa: RUF012
    max_sets = 256

    def __init__(self, family: Family[Any], shape: Shape, runtime: Runtime) -> None:
        super().__init__(family, shape, runtime)
        request, rows, heads, device = shape.request, shape.batch * shape.tokens, shape.request.value_heads, self.device
        self.count = min(self.max_sets, max(_MIN_SETS, _ROTATED_BYTES // (shape.moved_bytes * shape.tokens)))
        slots, decays = self.count * rows + 1, [heads, request.key_dim] if request.kind == "kda" else [heads]
        self.state = self._pool(slots, heads, request.value_dim, request.key_dim)
        order = torch.randperm(slots - 1, generator=self._generator, device=device).int() + 1
        sizes = [request.channels], decays, [heads], [heads, request.value_dim]
        self.sets = [InputSet._make([*(self._random(rows, *n) for n in sizes), x.clone()]) for x in order.split(rows)]
        self.out = self._random(rows, heads, request.value_dim)

        rate, bias = 0.5 * self._random(heads).float(), self._random(*decays).float().flatten() - 2
        self.gate = Gate(rate, bias, shape.lower_bound, shape.beta_scale)
        # As the engines hold them: the conv state with its channels contiguous, and KDA's small weights in f32.
        weights = torch.float32 if request.kind == "kda" else torch.bfloat16
        room = CONV_WIDTH - 2 + shape.tokens  # vLLM keeps the drafts' inputs too, and starts from the last accepted.
        self.conv_state_with_drafts = self._random(slots if request.conv else 0, room, request.channels).mT
        self.conv_state = self.conv_state_with_drafts.narrow(-1, shape.accepted - 1, CONV_WIDTH - 1)
        self.conv_weight = 0.5 * self._random(request.channels, CONV_WIDTH).to(weights)
        self.norm_weight = 1 + 0.1 * self._random(request.value_dim).to(weights)
        self.eps = 1e-6

        self._first = self.sets[0].slots.long()
        self._pools = {"state": self.state} | ({"conv state": self.conv_state} if request.conv else {})
        self.initial = {name: pool[self._first] for name, pool in self._pools.items()}
        self._expected: dict[bool, dict[str, Tensor]] = {}

    @staticmethod
    def needed_bytes(shape: Shape) -> int:
        states = shape.moved_bytes * shape.tokens // 2
        return _MIN_SETS * states + _REFERENCE_BYTES_PER_ELEMENT * states // shape.request.state.size

    def split(self, qkv: Tensor) -> list[Tensor]:
        """q, k and v, as views of the packed projection."""
        request = self.request
        keys = request.key_heads * request.key_dim
        parts = qkv.split([keys, keys, request.channels - 2 * keys], dim=-1)
        dims = request.key_dim, request.key_dim, request.value_dim
        return [part.unflatten(-1, (-1, dim)) for part, dim in zip(parts, dims, strict=True)]

    def arguments(self, number: int) -> dict[str, Any]:
        inputs = self.sets[number]
        return dict(zip("qkv", self.split(inputs.qkv), strict=True)) | {
            "a": inputs.a,
            "b": inputs.b,
            "state": self.state,
            "gate": self.gate,
            "conv": Conv(self.conv_state, self.conv_weight) if self.request.conv else None,
            "norm": Norm(inputs.z, self.norm_weight, self.eps, self.shape.activation) if self.request.norm else None,
            "read_indices": inputs.slots,
            "out": self.out,
        }

    def arms(self, config: str | None) -> dict[str, Arm]:
        arms = super().arms(config)
        if self.runtime.target.dependent_launch:
            arms["us_without_dependent_launch"] = Arm(running_on(_serial(self.runtime))(arms["us"].call))
        if self.request.fused:
            arms["us_without_conv_and_norm"] = replace(self.ours(conv=None, norm=None), fused=False)
        return arms

    def facts(self, arm: Arm, us: float) -> dict[str, Any]:
        return {"batch": self.shape.batch, "gb_per_s": self.shape.moved_bytes / us / 1e3}

    def floor(self) -> Arm | None:
        """One in-place pass of PyTorch's over as many bytes of state."""
        pieces = self.state[1:].split(self.shape.batch)
        return Arm(lambda number: pieces[number].mul_(-1.0))

    def check(self, arm: Arm) -> float:
        self.restore()
        out = arm.call(0)
        results = {"output": out} | {name: pool[self._first] for name, pool in self._pools.items()}
        results |= {} if arm.new_state is None else {"state": arm.new_state()}
        if arm.fused not in self._expected:
            self._expected[arm.fused] = self._reference(arm.fused)
        return self._worst_error(arm, results, self._expected[arm.fused])

    def restore(self) -> None:
        for name, pool in self._pools.items():
            pool[self._first] = self.initial[name]
        self.out.fill_(torch.nan)

    def _reference(self, fused: bool) -> dict[str, Tensor]:
        pools = {name: pool.double() for name, pool in self.initial.items()}
        arguments = self.arguments(0)
        arguments.update(state=pools["state"], read_indices=None, out=None)
        if not fused:
            arguments.update(conv=None, norm=None)
        elif self.request.conv:
            arguments["conv"] = replace(arguments["conv"], state=pools["conv state"])
        return {name: x.float() for name, x in {"output": reference.decode(**arguments), **pools}.items()}

    def _pool(self, slots: int, heads: int, rows: int, columns: int) -> Tensor:
        dtype, by_column = TORCH_TYPES[self.request.state], self.request.layout == "dv"
        shape = (heads, columns, rows) if by_column else (heads, rows, columns)
        # Drawing a gigabyte takes a CPU seconds, so slots repeat, with a period that no batch shares.
        drawn = 0.1 * torch.randn(7, *shape, generator=self._generator, device=self.device)
        pool = drawn.to(dtype)[torch.arange(slots, device=self.device) % len(drawn)]
        return pool.mT if by_column else pool


@functools.cache
def _serial(runtime: Runtime) -> Runtime:
    return runtime.without_dependent_launch()
