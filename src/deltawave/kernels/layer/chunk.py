"""Which tokens a chunk has."""

from __future__ import annotations

from dataclasses import dataclass, replace

from deltawave.compiler.control import opaque
from deltawave.compiler.maths import minimum
from deltawave.compiler.tensor import Tensor
from deltawave.compiler.values import Index, Value
from deltawave.kernels.layer.arguments import Head


@dataclass(frozen=True)
class Chunk:
    """One head's tokens from `start`. A short chunk repeats its last, so that loads need no mask."""

    head: Head
    start: Value
    stop: Index
    """That of the segment, which may lie far beyond the chunk."""

    def __getitem__(self, position: Value) -> Head:
        return replace(self.head, token=self.start + minimum(position, self.stop - self.start - 1))

    def unclamped(self, name: str, position: Value) -> Tensor:
        """For an access that is masked by `has`. Most of its address is the same in every chunk."""
        return self.head.over_time(name).starting_at(position)[self.start]

    def onwards(self, name: str, position: Index, channel: Index) -> Tensor:
        """`[token, channel]` from there, likewise."""
        view = self.head.over_time(name)
        view = replace(view, strides=(opaque(view.strides[0]), *view.strides[1:])).starting_at(self.start + position)
        return view.transposed.starting_at(channel).transposed.anchored

    def has(self, position: Value) -> Value:
        return position < self.stop - self.start
