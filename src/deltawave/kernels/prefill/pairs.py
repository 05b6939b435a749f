"""The products of a chunk's keys and queries with its keys. On the way, both are left in the handoff for the scan."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import NamedTuple

from deltawave.compiler.control import Cell, loop
from deltawave.compiler.ir import BF16, F16, F32
from deltawave.compiler.lanes import distances, lane_sum
from deltawave.compiler.maths import dot
from deltawave.compiler.matrix import COLUMNS, SIDE, Place, multiply_split, split, swap, transpose
from deltawave.compiler.values import Index, Mask, Value, concat, constant, select
from deltawave.kernels import gate
from deltawave.kernels.chunk import Chunk
from deltawave.kernels.prefill.handoff import Handoff
from deltawave.kernels.prefill.spec import BLOCK, ChunkSpec

_RUN = 2 * COLUMNS
_HALVES = (1, 2, 4, 8)


class Pairs(NamedTuple):
    """Tiles with a row and a column for each token. Nothing above the diagonal counts, and of `qq` only the diagonal."""

    qk: Value
    kk: Value
    qq: Value


def gdn_pairs(spec: ChunkSpec, place: Place, chunk: Chunk, handoff: Handoff) -> Pairs:
    """Without the decays: there is one to a pair, and `solve` applies it."""
    totals = [Cell(place.zeros()) for _ in Pairs._fields]

    def take_block(block: Index) -> None:
        start, mask = _channels(spec, place, block)
        rows = {name: [chunk[place.row + i][name].starting_at(start) for i in range(place.rows)] for name in "qk"}
        tiles = (_as_tiles([row.load(_RUN, mask=mask) for row in rows[name]]) for name in "qk")
        for half, (q_tile, k_tile) in enumerate(zip(*tiles, strict=True)):
            q, k = split(q_tile, spec.pieces), split(k_tile, 2)
            for total, x, y in zip(totals, (q, k, q), (k, k, q), strict=True):
                total.set(multiply_split(x, y, total.get()))
            _leave(handoff, 2 * block + half, q, k, k)

    if spec.is_exact("k") and spec.blocks <= 4:  # Unrolled, all loads go out at once.
        for block in range(spec.blocks):
            take_block(block)
    else:
        with loop(0, spec.blocks) as counter:
            take_block(counter)
    return Pairs(*(total.get() for total in totals))


def kda_pairs(spec: ChunkSpec, place: Place, chunk: Chunk, handoff: Handoff) -> Pairs:
    """With the decays, which differ by channel and so have to be in the operands.

    Halve the chunk again and again: any two tokens lie on opposite sides of just one cut, and their decay is that up to
    the cut times that from it. So four products, one for each size of half, give every pair with no division.
    """
    across = {half: [Cell(place.zeros()) for _ in "qk"] for half in _HALVES}
    own = [Cell(constant(0.0, F32, place.rows)) for _ in Pairs._fields]
    # Within `solve`'s range of lengths, one f16 number is as good as needed, at a third of the cost of two of bf16.
    pieces, dtype = (1, F16) if spec.precision == "single" else (2, BF16)

    with loop(0, spec.blocks) as block:
        start, mask = _channels(spec, place, block)
        heads = [chunk[place.row + i] for i in range(place.rows)]
        q, k = ([head[name].starting_at(start).load(_RUN, mask=mask).to(F32) for head in heads] for name in "qk")
        for total, xs, ys in zip(own, (q, k, q), (k, k, q), strict=True):
            total.set(total.get() + concat(map(dot, xs, ys)))
        decays = [
            select(chunk.has(place.row + i), gate.decay(head, start, _RUN, mask), 1.0) for i, head in enumerate(heads)
        ]
        run = _Runs(place, q, k, decays)
        for half in _HALVES:
            for q_tile, k_tile, earlier in run.tiles():
                for total, later in zip(across[half], (q_tile, k_tile), strict=True):
                    total.set(multiply_split(split(later, pieces, dtype), split(earlier, pieces, dtype), total.get()))
            run.double(half)
        for half, (q_tile, k_tile, earlier) in enumerate(run.tiles()):
            _leave(handoff, 2 * block + half, split(q_tile, spec.pieces), split(k_tile, spec.pieces), split(earlier, 2))
        handoff.decay.starting_at(start).store(run.decays[0], mask=place.row.equals(0))

    along_row = distances(SIDE // COLUMNS, place.column_spacing)
    tiles = [place.in_every_column(lane_sum(total.get(), along_row)) for total in own]
    for half in _HALVES:
        is_cut = place.tile(_on_opposite_sides(half))
        tiles[:2] = [select(is_cut, total.get(), tile) for total, tile in zip(across[half], tiles, strict=False)]
    return Pairs(*tiles)


class _Runs:
    """A lane's tokens, each within a run of tokens that doubles until it is the chunk."""

    def __init__(self, place: Place, q: list[Value], k: list[Value], decays: list[Value]) -> None:
        self._place = place
        self.decays = decays
        """Over the whole run."""
        self._q, self._k = ([x * decay for x, decay in zip(xs, decays, strict=True)] for xs in (q, k))
        self._k_to_end = k

    def tiles(self) -> Iterator[tuple[Value, ...]]:
        """q and k decayed from their run's start, and k decayed to its end."""
        return zip(*map(_as_tiles, (self._q, self._k, self._k_to_end)), strict=True)

    def double(self, size: int) -> None:
        place = self._place
        if size < place.rows:
            first, second = self.decays
            self._q[1], self._k[1] = self._q[1] * first, self._k[1] * first
            self._k_to_end = [self._k_to_end[0] * second, self._k_to_end[1]]
            self.decays = [first * second]
            return
        other = swap(self.decays[0], size // place.rows * place.row_spacing)
        is_first = (place.row & size).equals(0)
        before, after = select(is_first, 1.0, other), select(is_first, other, 1.0)
        self._q, self._k = ([x * before for x in xs] for xs in (self._q, self._k))
        self._k_to_end, self.decays = [x * after for x in self._k_to_end], [self.decays[0] * other]


def _on_opposite_sides(half: int) -> Callable[[Value, Value], Value]:
    """Larger halves are asked later, and overrule."""
    return lambda row, column: ~(row & half).equals(column & half)


def _channels(spec: ChunkSpec, place: Place, block: Index) -> tuple[Value, Mask]:
    start = place.column * 2 + block * BLOCK
    return start, spec.request.key_dim % BLOCK == 0 or start < spec.request.key_dim


def _as_tiles(rows: list[Value]) -> list[Value]:
    """A lane's eight channels go four to each tile. A sum over channels does not mind their order."""
    return [concat(quartets) for quartets in zip(*(row.split(COLUMNS) for row in rows), strict=True)]


def _leave(handoff: Handoff, number: Index, q: list[Value], k: list[Value], k_to_end: list[Value]) -> None:
    """The last waits in the place of Z, which is made from it."""
    handoff.q.put(number, q)
    handoff.k.put(number, k)
    handoff.z.put(number, [transpose(piece) for piece in k_to_end])
