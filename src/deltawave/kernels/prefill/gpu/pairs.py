"""The products of a chunk's queries and keys with its keys, summed block by block over the channels."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple, TypeAlias

from deltawave.compiler.control import Cell, pin, when
from deltawave.compiler.ir import BF16, F16, F32, I32
from deltawave.compiler.lanes import distances, lane_sum, swap
from deltawave.compiler.maths import add_dot
from deltawave.compiler.matrix import SIDE, FragmentLayout, as_operand, in_steps, multiply_split, split
from deltawave.compiler.shared_tile import SharedTile
from deltawave.compiler.trace import current
from deltawave.compiler.values import Value, concat, constant, select
from deltawave.kernels.prefill.gpu.stage import Stage
from deltawave.kernels.prefill.spec import ChunkSpec

Rows: TypeAlias = list[Value]
"""A few channels of each of a lane's tokens."""

_HALVES = (1, 2, 4, 8)
_PRODUCTS = ("qk", "kk", "qq")


class Pairs(NamedTuple):
    """A summary has no q, and zeros for its products."""

    across: Value
    """A tile with a row and a column for each token: q . k up to the diagonal, and k . k above it."""
    kk: Value
    """Each of a lane's tokens with itself, if the lane has that part of the diagonal."""
    qq: Value


def gdn_pairs(spec: ChunkSpec, stage: Stage, opens_row: Value) -> Pairs:
    """Without the decays: there is one to a pair, and `solve` applies it."""
    layout, steps = FragmentLayout.here(), in_steps(range(2 * spec.blocks))
    has_sides = spec.target.family == "nvidia"

    def operand(tile: SharedTile, subtiles: Sequence[int], numbers: Sequence[int], as_left: bool) -> list[Value]:
        return [concat(tile.tile(x, number, as_left=as_left) for number in numbers) for x in subtiles]

    totals = {name: Cell(layout.zeros()) for name in _PRODUCTS}
    if spec.rounds_queries:
        # From a zero state, the first outputs are sums of so few terms that they often all but vanish, and the norm
        # then magnifies their error. So there, q . k gets back what rounding q took from it.
        with when(opens_row):
            for numbers in steps:
                q_low, k = operand(stage.first_low, [0], numbers, has_sides), operand(stage.keys, [0], numbers, False)
                totals["qk"].set(multiply_split(q_low, k, totals["qk"].get()))
    for numbers in steps:
        load = functools.cache(functools.partial(operand, stage.keys, numbers=numbers))
        for name, total in totals.items():
            if {*name} <= {*spec.keys}:
                x, y = (
                    load(spec.subtiles_of(x), as_left=side) for x, side in zip(name, (has_sides, False), strict=True)
                )
                total.set(multiply_split(x, y, total.get()))
    qk, kk, qq = (total.get() for total in totals.values())
    return Pairs(select(layout.tile(Value.__lt__), kk, qk), _diagonal(kk), _diagonal(qq))


def _diagonal(tile: Value) -> Value:
    layout, found = FragmentLayout.here(), []
    for i, row in enumerate(tile.split(layout.columns)):
        found.append(row[i])
        for j in range(i + layout.rows, layout.columns, layout.rows):
            found[-1] = select(layout.row % layout.columns == j - i, row[j], found[-1])
    return concat(found)


class KdaPairs:
    """With the decays, which differ by channel and so have to be in the operands.

    Halve the chunk again and again: any two tokens lie on opposite sides of just one cut, and their decay is that up to
    the cut times that from it. So four products, one for each size of half, give every pair with no division. Tokens
    before a cut bring k to both operands, and those after it bring q and k. Then q . k lands below the diagonal, and
    k . k above it.
    """

    def __init__(self, spec: ChunkSpec, layout: FragmentLayout) -> None:
        self._layout = layout
        self._across = {half: Cell(layout.zeros()) for half in _HALVES}
        self._own = {name: Cell(constant(0.0, F32, layout.rows)) for name in _PRODUCTS}
        # Within `solve`'s range of lengths, one f16 number is as good as needed, at a third of the cost of two of bf16.
        self._form = (1, F16) if spec.precision == "single" and not spec.target.matrix_flushes else (2, BF16)

    def add(self, inputs: Mapping[str, Rows], decays: Rows) -> Runs:
        for name, total in self._own.items():
            if name[0] in inputs:
                total.set(concat(map(add_dot, total.get(), inputs[name[0]], inputs[name[1]])))
        runs = Runs(self._layout, inputs, decays)
        for half, total in self._across.items():
            w, later = self._split(runs.w), {name: self._split(rows) for name, rows in runs.later.items()}
            sides = [self._by_side(half, later[name], w) for name in "qk"] if "q" in later else [w, later["k"]]
            xs, ys = ([as_operand(concat(rows)) for rows in side] for side in sides)
            total.set(pin(multiply_split(xs, ys, total.get())))
            runs.double(half)
        return runs

    def finish(self) -> Pairs:
        layout = self._layout
        along_row = distances(SIDE // layout.columns, layout.column_spacing)
        qk, kk, qq = (lane_sum(total.get(), along_row) for total in self._own.values())
        across = layout.in_every_column(qk)
        for half, total in self._across.items():
            across = select(layout.tile(_on_opposite_sides(half)), total.get(), across)
        return Pairs(across, kk, qq)

    def _split(self, rows: Rows) -> list[Rows]:
        return [list(half) for half in zip(*(split(row, *self._form) for row in rows), strict=True)]

    def _by_side(self, half: int, later: list[Rows], earlier: list[Rows]) -> list[Rows]:
        def choose(i: int, x: Value, y: Value) -> Value:
            is_later = bool(i & half) if half < self._layout.rows else (self._layout.row & half) != 0
            return select(is_later, x.bitcast(I32), y.bitcast(I32)).bitcast(x.dtype)

        return [list(map(choose, itertools.count(), xs, ys)) for xs, ys in zip(later, earlier, strict=True)]


class Runs:
    """A lane's tokens, each within a run of tokens that doubles until it is the chunk."""

    def __init__(self, layout: FragmentLayout, inputs: Mapping[str, Rows], decays: Rows) -> None:
        self._layout = layout
        self.later = {name: list(map(Value.__mul__, rows, decays)) for name, rows in inputs.items()}
        """q and k, decayed from the run's start."""
        self.w = inputs["k"]
        """k, decayed to the run's end."""
        self.decays = decays
        """Over the whole run."""

    def double(self, size: int) -> None:
        layout = self._layout
        if size < layout.rows:
            first, second = self.decays
            self.later = {name: [x, y * first] for name, (x, y) in self.later.items()}
            self.w, self.decays = [self.w[0] * second, self.w[1]], [first * second]
            return
        other = swap(self.decays[0], layout.row_distances[size])
        is_first = (layout.row & size) == 0
        self.decays = [self.decays[0] * other]
        if current().target.family == "nvidia":  # ptxas makes predicated products of these, with no selects.
            self.later = {name: [select(is_first, x, x * other) for x in rows] for name, rows in self.later.items()}
            self.w = [select(is_first, x * other, x) for x in self.w]
            return
        before, after = select(is_first, 1.0, other), select(is_first, other, 1.0)
        self.later = {name: [x * before for x in rows] for name, rows in self.later.items()}
        self.w = [x * after for x in self.w]


def _on_opposite_sides(half: int) -> Callable[[Value, Value], Value]:
    """Larger halves are asked later, and overrule."""
    return lambda row, column: (row & half) != (column & half)


def slice_width() -> int:
    """The channels that a wave holds as `Rows`: those of one matrix instruction."""
    return current().target.matrix_depth


def lane_channels() -> tuple[Value, int]:
    """The first of this lane's within such a slice, and their number. A sum over channels does not mind their order."""
    layout, tiles = FragmentLayout.here(), slice_width() // SIDE
    return layout.column * tiles, layout.columns * tiles
