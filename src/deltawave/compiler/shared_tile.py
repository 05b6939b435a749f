"""The matrix operation with `y` in shared memory, where Hopper's `wgmma` reads it once for four waves."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, TypeAlias

from deltawave.compiler.control import schedule_fence
from deltawave.compiler.ir import BF16, BOOL, F32, I32, Access, Wgmma
from deltawave.compiler.matrix import SIDE, FragmentLayout, as_operand, in_steps, multiply, split, split_operand
from deltawave.compiler.tensor import Tensor
from deltawave.compiler.trace import current
from deltawave.compiler.values import Index, Value, as_value, concat, constant, emit

BLOCK = 2 * SIDE
RUN = 8
"""The adjacent columns that make 16 bytes."""

Strip: TypeAlias = list[Value]
"""Tiles side by side: a wave's 16 rows of a wider matrix."""


@dataclass(frozen=True)
class SharedTile:
    """A bf16 matrix, in subtiles of 16 rows and blocks of 32 columns.

    A block's rows are 64 bytes, whose four runs are permuted by the row's number: `wgmma`'s 64-byte swizzle. Eight
    lanes then never meet in a bank, whether they take two rows whole or one run of eight rows.

    A block has two tiles. On AMD they take turns with a lane's worth of columns, so that a lane reads both at once.
    """

    memory: Tensor
    """`[block, row, column]`."""

    @staticmethod
    def shared(name: str, copies: int, subtiles: int, blocks: int) -> Callable[[Index], SharedTile]:
        memory = Tensor.shared(name, BF16, copies, blocks, subtiles * SIDE, BLOCK)
        memory = replace(memory, buffer=replace(memory.buffer, alignment=512))
        return lambda copy: SharedTile(memory[copy])

    def at(self, subtile: Index) -> SharedTile:
        """The part from there down."""
        return SharedTile(replace(self.memory[0].starting_at(subtile * SIDE), strides=self.memory.strides))

    def store(self, subtile: Index, row: Value, column: Value, x: Value) -> None:
        """Four or eight columns of a row, in the order in which a product with `left_operands` takes them."""
        if current().target.family == "nvidia":
            runs = [(column % BLOCK // SIDE * SIDE + column % SIDE // 2 + RUN * i, x[i::2]) for i in range(2)]
        else:
            count = FragmentLayout.here().columns
            first = column % SIDE * 2 + column % BLOCK // SIDE * count
            runs = [(first + 2 * count * i, run) for i, run in enumerate(x.split(count))]
        for start, run in runs:
            self.run(subtile, row, column // BLOCK, start // RUN).starting_at(start % RUN).store(run)

    def run(self, subtile: Index, row: Value, block: Index, run: Index) -> Tensor:
        """Eight columns of a row. A tile's lane meets them as `column_runs` says."""
        return self._run(subtile, FragmentLayout.here().position(row), block, run)

    def tile(self, subtile: Index, number: Index, transposed: bool = False, *, as_left: bool = False) -> Value:
        """An operand of `multiply`. Saying that it will be the left one spares moves between registers."""
        block, half = divmod(number, 2)
        if current().target.family == "nvidia":
            return self._by_ldmatrix(subtile, block, half, transposed, as_left)
        return (self._transposed if transposed else self._plain)(subtile, block, half)

    def _by_ldmatrix(self, subtile: Index, block: Index, half: Index, transposed: bool, as_left: bool) -> Value:
        """Each eight lanes name the rows of one 8 x 8 matrix: y's halves across the sum, within those along it."""
        layout = FragmentLayout.here()
        across, along = layout.lane // 8 % 2, layout.lane // 16
        upper, right = (across, along) if transposed != as_left else (along, across)
        view = self._run(subtile, layout.lane % 8 + upper * 8, block, right + 2 * half)
        loaded = _read_together("ldmatrix_trans" if transposed else "ldmatrix", view, RUN)
        return layout.as_left_operand(loaded) if as_left else loaded  # It is its own inverse.

    def _plain(self, subtile: Index, block: Index, half: Any) -> Value:
        layout = FragmentLayout.here()
        run, first = divmod(half * layout.columns, RUN)
        # Reading all that `as_operand` gives is cheaper than trading it between lanes.
        columns = range(0, SIDE, layout.columns) if current().target.matrix == "wmma.gfx11" else [layout.column]
        runs = (self._run(subtile, layout.row, block, column * 2 // RUN + run) for column in columns)
        return concat(x.load(RUN)[first : first + layout.columns] for x in runs)

    def _transposed(self, subtile: Index, block: Index, half: Index) -> Value:
        layout, count = FragmentLayout.here(), FragmentLayout.here().columns
        if current().target.transposes_reads:  # Sixteen lanes name four rows, a quarter each, and get a column each.
            quarter = self._run(subtile, layout.column + layout.row // 4, block, layout.row % 4)
            return _read_together("ds_read_tr", quarter.starting_at(half * count), count)
        run, first = divmod(half * count, RUN)
        own_run = layout.row // count * (2 * count // RUN) + run
        runs = (self._run(subtile, layout.column + i, block, own_run) for i in range(count))
        return as_operand(concat(x.starting_at(layout.row % count + first).load() for x in runs))

    def _run(self, subtile: Index, position: Value, block: Index, run: Index) -> Tensor:
        return self.memory[block, position + subtile * SIDE].starting_at(((position // 2 % 4) ^ run) * RUN)


def _read_together(code: str, view: Tensor, width: int) -> Value:
    access = Access(view.buffer, view.displacement, width)
    return emit(code, [as_value(view.offset, I32), as_value(True, BOOL)], BF16, width, access)


def column_runs(number: int) -> list[tuple[Value, slice]]:
    """Where a shared tile has a lane's columns of the tile `number`: the start of each run, and which columns it is."""
    layout = FragmentLayout.here()
    if current().target.family == "nvidia":
        return [(layout.column // 2 + 8 * i + number * SIDE, slice(i, None, 2)) for i in range(2)]
    return [(layout.column * 2 + (number // 2 * BLOCK + number % 2 * layout.columns), slice(None))]


def block_row(elements: Sequence[Value]) -> Value:
    """A whole row of a tile, split: the row of a block whose first tile has the high halves, and its second the low."""
    layout = FragmentLayout.here()
    halves = split(concat(elements[j] for j in sorted(range(SIDE), key=layout.position)), 2)
    turn = SIDE if current().target.family == "nvidia" else layout.columns
    return concat(half[first : first + turn] for first in range(0, SIDE, turn) for half in halves)


def left_operands(tiles: Sequence[Value], halves: int) -> list[tuple[Value, ...]]:
    """`split` a tile of each of a wave's strips, with the columns in a shared tile's order. The result is by half."""
    order = FragmentLayout.here().hardware_order
    return list(zip(*(split_operand(tile.take(order), halves) for tile in tiles), strict=True))


class Term(NamedTuple):
    """`x @ y.T`, where y is the tile column `number` from `subtile` down; transposed, y.T is that subtile."""

    xs: Sequence[Value]
    """A half of `left_operands`."""
    subtile: int
    number: int = 0


class Product:
    """The sum of some terms and `totals`, which is `count` tiles wide. It may go on until `result` is asked for."""

    def __init__(
        self,
        shared: SharedTile,
        terms: Sequence[Term],
        count: int,
        totals: Sequence[Strip] = (),
        *,
        transposed: bool = False,
    ) -> None:
        self._shared, self._terms, self._count, self._transposed = shared, terms, count, transposed
        self._totals, self._strips, target = totals, range(len(terms[0].xs)), current().target
        self.result: Callable[[], list[Strip]]
        if target.matrix == "wgmma":
            self.result = functools.partial(_await, self._start())
        elif target.family == "amd":  # LLVM would put off the products by itself, but keep all their operands.
            self.result = self._by_wave
        else:
            self.result = self._by_wave().copy

    def _start(self) -> list[Value]:
        layout, memory, steps, pending = FragmentLayout.here(), self._shared.memory, [], []
        for term in self._terms:
            view = memory[term.number // 2, term.subtile * SIDE].starting_at(term.number % 2 * SIDE)
            steps.append(view.displacement)
        shape = Wgmma(memory.buffer, tuple(steps), self._transposed, block_stride=int(memory.strides[0]))
        for strip in self._strips:
            operands = [layout.as_left_operand(term.xs[strip]) for term in self._terms]
            operands += [concat(tile.take(_ACCUMULATOR) for tile in self._totals[strip])] if self._totals else []
            pending.append(emit("wgmma", [as_value(memory.offset, I32), *operands], F32, 8 * self._count, shape))
        schedule_fence()
        return pending

    def _by_wave(self) -> list[Strip]:
        layout, terms, tile = FragmentLayout.here(), self._terms, functools.cache(self._shared.tile)
        totals = [list(x) for x in self._totals] or [[layout.zeros()] * self._count for _ in self._strips]
        if len(terms) % (current().target.matrix_depth // SIDE):  # So that one sum never mixes two instructions.
            terms = [*terms, terms[-2]._replace(xs=[constant(0, BF16, layout.width) for _ in self._strips])]
        pairs = [(step, n) for step in in_steps(terms) for n in range(self._count)]
        if self._transposed and current().target.family == "amd":  # The terms share their y, which then dies early.
            pairs.sort(key=lambda pair: pair[1])
        for step, n in pairs:
            down, right = (0, n) if self._transposed else (n, 0)
            y = concat(tile(term.subtile + down, term.number + right, self._transposed) for term in step)
            for number, strip in enumerate(totals):
                strip[n] = multiply(concat(term.xs[number] for term in step), y, strip[n])
        return totals


def _await(pending: list[Value]) -> list[Strip]:
    schedule_fence()  # Or ptxas would wait first, and only then do what was meant to go on meanwhile.
    by_element = [_ACCUMULATOR.index(i) for i in range(8)]
    results = (emit("await_wgmma", [x], F32, x.width) for x in pending)
    return [[tile.take(by_element) for tile in result.split(8)] for result in results]


_ACCUMULATOR = (0, 2, 4, 6, 1, 3, 5, 7)
"""A tile's elements in the order of `wgmma`'s registers: as for two `mma.sync`."""
