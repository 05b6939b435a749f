"""Sums across the lanes of a wave. The target chooses the instruction, and the simulator executes its choice."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import dataclass

from deltawave.compiler.targets import Target
from deltawave.compiler.trace import current
from deltawave.compiler.values import Value, emit


@dataclass(frozen=True)
class Exchange:
    """A cross-lane instruction and its immediate operand."""

    instruction: str
    control: int

    def source(self, lane: int) -> int:
        """The lane whose value `lane` receives."""
        return _SOURCES[self.instruction](lane, self.control)


_SOURCES: dict[str, Callable[[int, int], int]] = {"shfl.sync.bfly": lambda lane, control: lane ^ control}


def _choose_exchange(target: Target, distance: int) -> Exchange:
    if not 0 < distance < target.wave_size:
        raise ValueError(f"a wave of {target.name} has {target.wave_size} lanes, and none are {distance} apart")
    return Exchange("shfl.sync.bfly", distance)


def lane_sum(x: Value, distances: Iterable[int]) -> Value:
    """Sum over the lanes whose numbers differ in the bits `distances`. All of them get the same bits."""
    for distance in distances:
        x = x + emit("exchange", [x], x.dtype, x.width, _choose_exchange(current().target, distance))
    return x


def distances(count: int, spacing: int = 1) -> list[int]:
    """The `distances` that join `count` lanes, each `spacing` from the next; both are powers of two."""
    return [spacing << bit for bit in range(count.bit_length() - 1)]
