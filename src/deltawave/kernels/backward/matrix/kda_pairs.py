"""The gradients of a stretch's P and A in shared memory, where every wave reads all of them."""

from __future__ import annotations

from dataclasses import replace

from deltawave.compiler.control import when
from deltawave.compiler.ir import F32
from deltawave.compiler.matrix import SIDE, split
from deltawave.compiler.tensor import Tensor
from deltawave.compiler.values import Index, Value, concat, select
from deltawave.kernels.backward.matrix.checkpoints import CHUNKS
from deltawave.kernels.backward.matrix.lane import QUARTET, TILES, Lane
from deltawave.kernels.backward.matrix.memory import pair_memory
from deltawave.kernels.backward.matrix.products import Products
from deltawave.kernels.prefill.spec import CHUNK

QK, KK = range(2)


class Pairs:
    """Those within a chunk are f32. Those across chunks are split, and mirrored above the diagonal, so that one product
    serves both the earlier tokens and the later ones. They lie in `pair_memory`."""

    def __init__(self, lane: Lane) -> None:
        self._layout = layout = lane.layout
        self._row_chunk, self._chunk = layout.row // QUARTET, layout.column // QUARTET
        within = Tensor.shared("pairs", F32, 2, CHUNKS, CHUNK * CHUNK + QUARTET)  # The chunks then differ in banks.
        self._within = replace(within, strides=(*within.strides[:2], CHUNK, 1))
        """`[matrix, chunk, column, row]`."""
        sizes = 2 * TILES**2 * SIDE**2, TILES**2 * SIDE**2, TILES * SIDE**2, SIDE**2, SIDE * layout.rows, layout.width
        self._across = replace(pair_memory(lane.args), strides=(*sizes, 1))
        """`[matrix, half, row of tiles, column of tiles, a lane's rows, its columns]`."""

    def store(self, lane: Lane, products: Products) -> None:
        layout, (down, columns) = self._layout, lane.pair_tiles
        tiles = [
            (matrix, right, tile)
            for matrix, each in ((QK, products.d_qk), (KK, products.d_kk))
            for right, tile in zip(columns, each, strict=True)
        ]
        with when(self._row_chunk == self._chunk):
            for matrix, right, tile in tiles:
                for j in range(QUARTET):
                    column = self._within[matrix, self._chunk, right * QUARTET + j]
                    column.starting_at(down * QUARTET + layout.row % QUARTET).store(tile[j::QUARTET])
        with when(self._row_chunk >= self._chunk):
            for matrix, right, tile in tiles:
                is_below = self._row_chunk > self._chunk
                for half, x in enumerate(split(select(is_below, tile, 0.0), 2)):
                    self._across[matrix, half, down, right, layout.row // layout.rows, self._chunk].store(x)
                    for j in range(QUARTET):
                        rows = self._across[matrix, half, right, down, layout.column // layout.rows + j // layout.rows]
                        start = j % layout.rows * QUARTET + layout.row % QUARTET
                        rows[self._row_chunk].starting_at(start).store(x[j::QUARTET], mask=is_below)

    def across(self, matrix: int, distance: int, down: int, right: int) -> list[Value]:
        """A tile's halves, with only the pairs of chunks whose numbers' highest differing bit is `distance`."""
        layout = self._layout
        chunk = select((self._row_chunk ^ self._chunk) // distance == 1, self._chunk, self._row_chunk)  # Or zeros.
        views = (self._across[matrix, half, down, right, layout.row // layout.rows, chunk] for half in range(2))
        return [view.load(layout.width) for view in views]

    def column(self, matrix: int, j: int) -> list[Value]:
        """Of this lane's chunk, from the diagonal down."""
        view, first = self._within[matrix, self._chunk, j], j // QUARTET * QUARTET
        return list(concat(view.starting_at(i).load(QUARTET) for i in range(first, CHUNK, QUARTET)))[j - first :]

    def diagonal(self, matrix: int, token: Index) -> Value:
        return self._within[matrix, token // CHUNK, token % CHUNK, token % CHUNK].load()
