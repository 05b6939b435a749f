"""The orders in which matrix kernels read scales. A matrix of scales has a row for each M or N, and K along it."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Literal, TypeAlias, TypeVar

from deltawave.compiler.values import Value

Digit: TypeAlias = tuple[Literal["row", "column"], int, int]
"""`(axis, step, count)` takes `count` positions along an axis, `step` apart."""

_Index = TypeVar("_Index", int, Value)


@dataclass(frozen=True)
class Layout:
    """The matrix is padded to whole tiles, which are stored one after another."""

    name: str
    digits: tuple[Digit, ...]
    """Of a position within a tile, the fastest first."""
    tiles_go_down: bool = False
    """Whether the next tile is the one below, and not the one to the right."""

    @property
    def tile(self) -> tuple[int, int]:
        rows, columns = (math.prod(n for axis, _, n in self.digits if axis == wanted) for wanted in ("row", "column"))
        return rows, columns

    def tiles(self, rows: int, columns: int) -> tuple[int, int]:
        """How many there are, down and across."""
        return -(-rows // self.tile[0]), -(-columns // self.tile[1])

    def size(self, rows: int, columns: int) -> int:
        return math.prod(self.tiles(rows, columns) + self.tile)

    def locate(self, position: _Index) -> tuple[_Index, _Index]:
        """The row and the column, within a tile, that are stored at this position of it."""
        found = {"row": position * 0, "column": position * 0}
        for axis, step, count in self.digits:
            found[axis], position = found[axis] + position % count * step, position // count
        return found["row"], found["column"]


LAYOUTS = {
    layout.name: layout
    for layout in (
        Layout("gfx950", (("row", 16, 2), ("column", 4, 2), ("row", 1, 16), ("column", 1, 4))),
        Layout("gfx950_triton_32x32x64", (("column", 2, 4), ("row", 1, 32), ("column", 1, 2))),
        Layout("gfx1250_block32", (("column", 1, 4),), tiles_go_down=True),
        Layout("gfx1250_block16", (("column", 1, 8),), tiles_go_down=True),
        Layout("gfx1250_aiter_n32k4", (("column", 1, 4), ("row", 1, 32))),
        Layout("nvidia_128x4", (("column", 1, 4), ("row", 32, 4), ("row", 1, 32))),
    )
}
