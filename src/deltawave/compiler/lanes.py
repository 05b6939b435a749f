"""Sums across the lanes of a wave. The target chooses the instruction, and the simulator executes its choice."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterable
from dataclasses import dataclass

from deltawave.compiler.control import thread_id
from deltawave.compiler.ir import I32
from deltawave.compiler.targets import Target
from deltawave.compiler.trace import current
from deltawave.compiler.values import Index, Mask, Value, concat, constant, emit, select

_ROW_MIRROR, _ROW_HALF_MIRROR = 0x140, 0x141


@dataclass(frozen=True)
class Exchange:
    """A cross-lane instruction and its immediate operand."""

    instruction: str
    control: int

    def source(self, lane: int) -> int:
        """The lane whose value `lane` receives."""
        return _SOURCES[self.instruction](lane, self.control)


def _dpp(lane: int, control: int) -> int:
    """Below 0x100 it is `quad_perm`: two bits for each lane of a quad. A mirror reverses each 16 or 8 lanes."""
    if control < 0x100:
        return lane - lane % 4 + (control >> 2 * (lane % 4) & 3)
    span = {_ROW_MIRROR: 16, _ROW_HALF_MIRROR: 8}[control]
    return lane - lane % span + (span - 1 - lane % span)


def _swizzle(lane: int, control: int) -> int:
    """The bit-mask mode: three masks of five bits, applied within each 32 lanes."""
    and_mask, or_mask, xor_mask = (control >> shift & 31 for shift in (0, 5, 10))
    return lane - lane % 32 + ((lane & and_mask | or_mask) ^ xor_mask)


_SOURCES: dict[str, Callable[[int, int], int]] = {
    "shfl.sync.bfly": lambda lane, control: lane ^ control,
    "dpp": _dpp,
    "ds_swizzle": _swizzle,
    # Four bits for each of 16 lanes say which lane of the other 16 it reads.
    "permlanex16": lambda lane, control: (lane & ~15 ^ 16) + (control >> 4 * (lane % 16) & 15),
    # It has no immediate: each lane gives a byte address, which is its own with the bits of `control` flipped.
    "ds_bpermute": lambda lane, control: (4 * lane ^ control) // 4 % 64,
}


def _choose_exchange(target: Target, distance: int, may_mirror: bool) -> Exchange:
    if not isinstance(distance, int):
        raise TypeError("the distance between lanes needs to be an int")
    if not 0 < distance < target.wave_size:
        raise ValueError(f"a wave of {target.name} has {target.wave_size} lanes, and none are {distance} apart")
    if target.family == "nvidia":
        return Exchange("shfl.sync.bfly", distance)
    if distance < 4:
        return Exchange("dpp", sum((lane ^ distance) << 2 * lane for lane in range(4)))
    if may_mirror and distance in (4, 8):
        return Exchange("dpp", _ROW_HALF_MIRROR if distance == 4 else _ROW_MIRROR)
    if distance == 16 and target.wave_size == 32:
        return Exchange("permlanex16", sum(lane << 4 * lane for lane in range(16)))
    if distance < 32:
        return Exchange("ds_swizzle", distance << 10 | 31)
    return Exchange("ds_bpermute", 4 * distance)


def lane_sum(x: Value, distances: Iterable[int], *, mirrors: bool = False) -> Value:
    """Sum over the lanes whose numbers differ in the bits `distances`. All of them get the same bits.

    `mirrors` allows AMD's DPP mirrors, which stay in the vector unit. A mirror flips the lower bits of a lane's
    number too, so it serves only once the lanes that differ in those hold one value. It changes no result.
    """
    joined = 0
    for distance in distances:
        exchange = _choose_exchange(current().target, distance, mirrors and joined == distance - 1)
        x, joined = x + emit("exchange", [x], x.dtype, x.width, exchange), joined | distance
    return x


def scatter_sums(x: Value, distances: Iterable[int]) -> tuple[Value, Index, Mask]:
    """`lane_sum`, with each element left in one lane, for about one exchange an element in all.

    It returns this lane's elements, the position of the first of them in `x`, and whether the lane has any.
    """
    first: Index = 0
    holds: Mask = True
    for distance in distances:
        is_lower, half = (thread_id() & distance) == 0, x.width // 2
        if x.width % 2:
            x, holds = x + swap(x, distance), is_lower & holds
            continue
        low, high = x.split(half)
        x = select(is_lower, low, high) + swap(select(is_lower, high, low), distance)
        first = select(is_lower, 0, constant(half, I32)) + first
    return x, first, holds


def running_sums(x: Value) -> tuple[Value, Value]:
    """For each element, the sum of those before it and of those after it, over the whole wave, lane after lane."""
    before, after = (list(itertools.accumulate(xs, initial=constant(0, x.dtype))) for xs in (x, x[::-1]))
    total, earlier, later = before[-1], concat(before[:-1]), concat(after[-2::-1])
    for distance in distances(current().target.wave_size):
        other, is_lower = swap(total, distance), (thread_id() & distance) == 0
        total, earlier, later = total + other, earlier + select(is_lower, 0, other), later + select(is_lower, other, 0)
    return earlier, later


def swap(x: Value, distance: int) -> Value:
    """The `x` of the lane whose number differs in the bit `distance`."""
    if x.dtype.size != 4:  # Lanes exchange words.
        return swap(x.bitcast(I32), distance).bitcast(x.dtype)
    return emit("exchange", [x], x.dtype, x.width, _choose_exchange(current().target, distance, may_mirror=False))


def distances(count: int, spacing: int = 1) -> list[int]:
    """The `distances` that join `count` lanes, each `spacing` from the next; both are powers of two."""
    return [spacing << bit for bit in range(count.bit_length() - 1)]
