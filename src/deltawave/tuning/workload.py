"""A shape's tensors, in enough sets that no call finds its state in a cache, and the right answer for the first."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor

from deltawave import reference
from deltawave.ops.checks import TORCH_TYPES
from deltawave.ops.decode import decode
from deltawave.ops.parts import Conv, Gate, Norm
from deltawave.runtime.devices import running_on
from deltawave.runtime.interface import Runtime
from deltawave.tuning.accuracy import head_error, limit
from deltawave.tuning.shapes import Shape

_ROTATED_BYTES = 1 << 30
_MIN_SETS = 4
_REFERENCE_BYTES_PER_ELEMENT = 56  # It holds seven float64 copies of a batch's states.
_CONV_WIDTH = 4


class WrongResult(ValueError):
    pass


class Inputs(NamedTuple):
    qkv: Tensor
    a: Tensor
    b: Tensor
    z: Tensor
    slots: Tensor


@dataclass(frozen=True)
class Arm:
    """One way to do a workload's step."""

    call: Callable[[int], Any]
    """Runs the set with this number, and returns the output."""
    new_state: Callable[[], Tensor] | None = None
    """Where the first set's new state is, if not in the pool."""
    tolerance: float | None = None
    """In place of our own limits, for a peer that rounds between its stages."""
    fused: bool = True
    """Whether it does the conv and the norm, if the shape has them."""


class Timed(Protocol):
    """What the timers and the entry of a peer need of a workload."""

    @property
    def count(self) -> int: ...

    def check(self, arm: Arm) -> float: ...


def worst_error(arm: Arm, results: dict[str, Tensor], expected: dict[str, Tensor]) -> float:
    errors = []
    for name, got in results.items():
        errors.append(head_error(got.reshape(expected[name].shape), expected[name]))
        if errors[-1] > (arm.tolerance or limit(got.dtype)):
            raise WrongResult(f"the {name} differs from the reference by {errors[-1]:.1e}")
    return max(errors)


def refuse_too_large(shape: Shape, runtime: Runtime) -> None:
    """A host that runs out of memory ends the process without a word."""
    states = shape.moved_bytes // 2
    needed = _MIN_SETS * states + _REFERENCE_BYTES_PER_ELEMENT * states // shape.request.state.size
    if needed > runtime.memory_bytes:
        sizes = f"about {needed / 2**30:.0f} GiB of memory, and {runtime.name} has {runtime.memory_bytes / 2**30:.0f}"
        raise ValueError(f"checking and timing {shape} takes {sizes}")


class Workload:
    """Slot 0 is left out, since the engines pad with it."""

    def __init__(self, shape: Shape, device: str, max_sets: int = 256) -> None:
        self.shape, self.request, self.device = shape, shape.request, device
        request, rows, heads = shape.request, shape.batch, shape.request.value_heads
        self.count = min(max_sets, max(_MIN_SETS, _ROTATED_BYTES // shape.moved_bytes))
        self._generator = torch.Generator(device).manual_seed(0)
        slots, decays = self.count * rows + 1, [heads, request.key_dim] if request.kind == "kda" else [heads]
        self.state = self._pool(slots, heads, request.value_dim, request.key_dim)
        order = torch.randperm(slots - 1, generator=self._generator, device=device).int() + 1
        sizes = [request.channels], decays, [heads], [heads, request.value_dim]
        self.sets = [Inputs._make([*(self._random(rows, *n) for n in sizes), x.clone()]) for x in order.split(rows)]
        self.out = self._random(rows, heads, request.value_dim)

        rate, bias = 0.5 * self._random(heads).float(), self._random(*decays).float().flatten() - 2
        self.gate = Gate(rate, bias, shape.lower_bound, shape.beta_scale)
        # As the engines hold them: taps with the channels contiguous, and a KDA model's small weights in f32.
        weights = torch.float32 if request.kind == "kda" else torch.bfloat16
        self.taps = self._random(slots if request.conv else 0, _CONV_WIDTH - 1, request.channels).mT
        self.conv_weight = 0.5 * self._random(request.channels, _CONV_WIDTH).to(weights)
        self.norm_weight = 1 + 0.1 * self._random(request.value_dim).to(weights)
        self.eps = 1e-6

        self._first = self.sets[0].slots.long()
        self._pools = {"state": self.state} | ({"taps": self.taps} if request.conv else {})
        self.initial = {name: pool[self._first] for name, pool in self._pools.items()}
        self._expected: dict[bool, dict[str, Tensor]] = {}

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
            "conv": Conv(self.taps, self.conv_weight) if self.request.conv else None,
            "norm": Norm(inputs.z, self.norm_weight, self.eps, self.shape.activation) if self.request.norm else None,
            "read_indices": inputs.slots,
            "out": self.out,
        }

    def ours(self, config: str | None = None, runtime: Runtime | None = None, *, fused: bool = True) -> Arm:
        sets: list[Any] = self._unpacked if fused else [(*x[:-2], None, None) for x in self._unpacked]
        state, gate, out = self.state, self.gate, self.out

        def call(number: int) -> Tensor:
            q, k, v, a, b, slots, conv, norm = sets[number]
            return decode(
                q, k, v, a, b, state, gate=gate, conv=conv, norm=norm, read_indices=slots, out=out, config=config
            )

        return Arm(call if runtime is None else running_on(runtime)(call), fused=fused)

    def floor(self) -> Arm:
        """One in-place pass of PyTorch's over as many bytes of state."""
        pieces = self.state[1:].split(self.shape.batch)
        return Arm(lambda number: pieces[number].mul_(-1.0))

    def check(self, arm: Arm) -> float:
        """Run the first set from its starting state; the worst error, if every result is within its limit."""
        self.restore()
        out = arm.call(0)
        results = {"output": out} | {name: pool[self._first] for name, pool in self._pools.items()}
        results |= {} if arm.new_state is None else {"state": arm.new_state()}
        if arm.fused not in self._expected:
            self._expected[arm.fused] = self._reference(arm.fused)
        return worst_error(arm, results, self._expected[arm.fused])

    def restore(self) -> None:
        for name, pool in self._pools.items():
            pool[self._first] = self.initial[name]
        self.out.fill_(torch.nan)

    @functools.cached_property
    def _unpacked(self) -> list[tuple[Any, ...]]:
        pick = operator.itemgetter(*"qkvab", "read_indices", "conv", "norm")
        return [pick(self.arguments(number)) for number in range(self.count)]

    def _reference(self, fused: bool) -> dict[str, Tensor]:
        pools = {name: pool.double() for name, pool in self.initial.items()}
        arguments = self.arguments(0)
        arguments.update(state=pools["state"], read_indices=None, out=None)
        if not fused:
            arguments.update(conv=None, norm=None)
        elif self.request.conv:
            arguments["conv"] = replace(arguments["conv"], state=pools["taps"])
        return {name: x.float() for name, x in {"output": reference.decode(**arguments), **pools}.items()}

    def _pool(self, slots: int, heads: int, rows: int, columns: int) -> Tensor:
        dtype, by_column = TORCH_TYPES[self.request.state], self.request.layout == "dv"
        shape = (heads, columns, rows) if by_column else (heads, rows, columns)
        # Drawing a gigabyte takes a CPU seconds, so slots repeat, with a period that no batch shares.
        drawn = 0.1 * torch.randn(7, *shape, generator=self._generator, device=self.device)
        pool = drawn.to(dtype)[torch.arange(slots, device=self.device) % len(drawn)]
        return pool.mT if by_column else pool

    def _random(self, *shape: int) -> Tensor:
        return torch.randn(shape, generator=self._generator, device=self.device).bfloat16()
