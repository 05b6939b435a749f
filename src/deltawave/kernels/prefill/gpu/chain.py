"""From the summaries of a row's pieces to the state at the end of each: `S <- S @ A + B`, with split operands."""

from __future__ import annotations

import functools
import math

from deltawave.compiler.control import (
    Ahead,
    Cell,
    barrier,
    group_id,
    loop,
    pdl_launch_dependents,
    pdl_wait,
    wave_id,
    when,
)
from deltawave.compiler.ir import BF16, I32, Kernel
from deltawave.compiler.maths import minimum
from deltawave.compiler.matrix import SIDE, FragmentLayout, as_operand, multiply_split, split, split_operand
from deltawave.compiler.targets import Target
from deltawave.compiler.tensor import Tensor
from deltawave.compiler.trace import Trace, current
from deltawave.compiler.values import Index, Mask, Value, as_value, concat
from deltawave.kernels.layer.arguments import LayerArguments
from deltawave.kernels.layer.request import Request
from deltawave.kernels.layer.signature import LayerSignature
from deltawave.kernels.prefill.gpu.pieces import PiecesOfHead

_MAX_WAVES = 8
_BATCH = 8
"""The tiles of A whose loads wait in registers together."""
_MANY_ROWS = 2048
"""Past so many in all heads, workgroups of one strip would not all be resident."""


def _strips(request: Request) -> int:
    return 2 if request.value_heads * request.value_dim > _MANY_ROWS and request.key_dim <= _BATCH * SIDE else 1


def chain_groups(request: Request) -> int:
    """For each row. A workgroup takes a strip or two of a head's state, and a wave some columns of tiles."""
    return request.value_heads * math.ceil(request.value_dim / (SIDE * _strips(request)))


class _Tiles:
    """A workgroup's, of the state and of the summaries. Each method takes a piece's ordinal."""

    def __init__(self, args: LayerArguments) -> None:
        self._args, self._layout, request = args, FragmentLayout.here(), args.request
        number, part = divmod(group_id(), chain_groups(request) // request.value_heads)
        self.pieces, self.strips = PiecesOfHead(args, number), range(_strips(request))
        self._first_row = part * len(self.strips) * SIDE + self._layout.row
        shape = len(self.strips), math.ceil(request.key_dim / SIDE), 2, current().target.wave_size, self._layout.width
        self._state = Tensor.shared("state", BF16, 2, *shape)
        """Before and after a step: each tile's high and low halves, as its lanes hold them."""

    def load(self, ordinal: Index, column: Index) -> list[Value]:
        """Of B, by strip."""
        rows = (self._rows(ordinal, strip, column) for strip in self.strips)
        return [concat(row.load(self._layout.columns, mask=mask) for row, mask in each) for each in rows]

    def store(self, ordinal: Index, column: Index, tiles: list[Value]) -> None:
        for strip, tile in enumerate(tiles):
            for (row, mask), x in zip(
                self._rows(ordinal, strip, column), tile.split(self._layout.columns), strict=True
            ):
                row.store(x, mask=mask)

    def factors(self, ordinal: Index, first: Index, count: int, column: Index) -> list[Value]:
        """Some of a column of A's, transposed."""
        layout, request = self._layout, self._args.request
        top, left = first * SIDE + layout.column, column * SIDE + layout.row
        rows = self._summary(ordinal).starting_at(top + request.value_dim).transposed.starting_at(left).transposed

        def tile(down: int) -> Value:
            mask = request.key_dim % SIDE == 0 or (top + down < request.key_dim) & (left < request.key_dim)
            loaded = [rows[down + j].load(layout.rows, mask=mask) for j in range(layout.columns)]
            return concat(x[i] for i in range(layout.rows) for x in loaded)

        return [tile(i * SIDE) for i in range(count)]

    def share(self, ordinal: Index, column: Index, tiles: list[Value]) -> None:
        for strip, tile in enumerate(tiles):
            for i, half in enumerate(split(tile, 2)):
                self._state[ordinal & 1, strip, column, i, self._layout.lane].store(half)

    def shared(self, ordinal: Index, strip: int, column: Index) -> list[Value]:
        halves = (self._state[ordinal & 1, strip, column, i, self._layout.lane] for i in range(2))
        return [as_operand(half.load(self._layout.width)) for half in halves]

    def _rows(self, ordinal: Index, strip: int, column: Index) -> list[tuple[Tensor, Mask]]:
        request, row, start = self._args.request, self._first_row + strip * SIDE, column * SIDE + self._layout.column
        is_whole = request.value_dim % (SIDE * len(self.strips)) == request.key_dim % SIDE == 0
        mask = is_whole or (row < request.value_dim) & (start < request.key_dim)
        return [(self._summary(ordinal)[row + i].starting_at(start), mask) for i in range(self._layout.rows)]

    def _summary(self, ordinal: Index) -> Tensor:
        return self._args["summaries"][self.pieces.place(ordinal)]


@functools.cache
def chain_kernel(signature: LayerSignature, target: Target) -> Kernel:
    columns = math.ceil(signature.request.key_dim / SIDE)
    waves = min(columns, _MAX_WAVES)
    batch = columns if columns <= _BATCH else math.gcd(columns, _BATCH)
    with Trace(target) as trace:
        args, wave = LayerArguments(signature), wave_id()
        pdl_launch_dependents()
        pdl_wait()
        tiles = _Tiles(args)
        last = tiles.pieces.last
        with when((last > 1) & tiles.pieces.row.live):
            # If a wave has just one batch in each step, it loads that a step ahead.
            ahead = Ahead(tiles.factors(1, 0, batch, wave) if columns == batch else [])
            with loop(wave, columns, waves) as column:
                tiles.share(0, column, tiles.load(0, column))
            with loop(1, last) as ordinal:
                barrier()
                with loop(wave, columns, waves) as column:
                    totals = [Cell(x) for x in tiles.load(ordinal, column)]
                    with loop(0, columns, batch) as first:
                        factors = (held := ahead.get()) or tiles.factors(ordinal, first, batch, column)
                        operands = [split_operand(factor, 2) for factor in factors]
                        following = minimum(as_value(ordinal + 1, I32), last - 1)
                        ahead.replace(tiles.factors(following, 0, len(held), column))
                        for strip, total in enumerate(totals):
                            states = (tiles.shared(ordinal - 1, strip, first + i) for i in range(batch))
                            total.set(total.get() + _sum_of_products(list(states), operands))
                    tiles.share(ordinal, column, results := [total.get() for total in totals])
                    tiles.store(ordinal, column, results)
    return trace.finish("prefill_chain", threads=waves * target.wave_size)


def _sum_of_products(xs: list[list[Value]], ys: list[list[Value]]) -> Value:
    """In two chains, so that the latencies overlap."""
    totals = [FragmentLayout.here().zeros()] * 2
    for i, (x, y) in enumerate(zip(xs, ys, strict=True)):
        totals[i % 2] = multiply_split(x, y, totals[i % 2])
    return totals[0] + totals[1]
