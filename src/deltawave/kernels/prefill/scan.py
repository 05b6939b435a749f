"""A wave's rows of the state, in f32 accumulators from a row's first chunk to its last."""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from dataclasses import replace

from deltawave.compiler.control import Cell
from deltawave.compiler.ir import F32
from deltawave.compiler.maths import fma
from deltawave.compiler.matrix import COLUMNS, Place, multiply_split, split
from deltawave.compiler.tensor import Tensor
from deltawave.compiler.values import Mask, Value, concat
from deltawave.kernels.chunk import Chunk
from deltawave.kernels.prefill.handoff import Handoff
from deltawave.kernels.prefill.spec import BLOCK, ChunkSpec
from deltawave.kernels.rows import Row


class Scan:
    """Rows of the state never mix, so waves need nothing from each other. Tiles here have a token for each column."""

    def __init__(self, spec: ChunkSpec, place: Place, first_row: Value, wave_row: Value, state: Tensor, loads: Mask):
        self._spec, self._place = spec, place
        self._height = place.rows * spec.tile.row_tiles  # A lane's rows are adjacent, across its tiles.
        self._local_row = wave_row + place.row * spec.tile.row_tiles
        self._row = first_row + self._local_row
        size = spec.request.value_dim
        self._inside = spec.span * spec.tile.parts == size or self._row < size
        runs = [view.load(2 * COLUMNS, mask=mask & loads).to(F32).split(COLUMNS) for view, mask in self._runs(state)]
        by_row = [list(itertools.chain(*runs[i * spec.blocks : (i + 1) * spec.blocks])) for i in range(self._height)]
        self._tiles = [
            [Cell(concat(rows)) for rows in zip(*by_row[first : first + place.rows], strict=True)]
            for first in range(0, self._height, place.rows)
        ]

    def advance(self, row: Row, chunk: Chunk, handoff: Handoff) -> None:
        spec, place = self._spec, self._place
        numbers, bands = range(2 * spec.blocks), range(spec.tile.row_tiles)
        with_k, with_q = ([place.zeros() for _ in bands] for _ in "kq")
        for number in numbers:
            k, q = handoff.k.get(number), handoff.q.get(number)
            for band in bands:
                s = split(self._tiles[band][number].get(), spec.pieces)
                with_k[band], with_q[band] = multiply_split(s, k, with_k[band]), multiply_split(s, q, with_q[band])

        k_scale, q_scale = (
            place.in_every_row(scales.starting_at(place.column).load(COLUMNS))
            for scales in (handoff.k_scales, handoff.q_scales)
        )
        residuals = [split(fma(-k_scale, x, v), spec.pieces) for x, v in zip(with_k, self._values(handoff), strict=True)]
        for number, decay in zip(numbers, self._decays(handoff), strict=True):
            z = handoff.z.get(number)
            for tiles, residual in zip(self._tiles, residuals, strict=True):
                tiles[number].set(multiply_split(residual, z, tiles[number].get() * decay))

        m = handoff.m.get(0)
        outputs = concat(multiply_split(r, m, x * q_scale) for r, x in zip(residuals, with_q, strict=True))
        for j in range(COLUMNS):
            out = replace(chunk.head, token=chunk.start + place.column + j)["out"].starting_at(self._row)
            out.store(row.result(outputs[j::COLUMNS]), mask=chunk.has(place.column + j) & self._inside)

    def store(self, state: Tensor, stores: Mask) -> None:
        rows = (
            concat(cell.get().split(COLUMNS)[i] for cell in tiles)
            for tiles in self._tiles
            for i in range(self._place.rows)
        )
        runs = (run for row in rows for run in row.split(2 * COLUMNS))
        for (view, mask), run in zip(self._runs(state), runs, strict=True):
            view.store(run, mask=mask & stores)

    def _runs(self, state: Tensor) -> Iterator[tuple[Tensor, Mask]]:
        size = self._spec.request.key_dim
        for i, first in itertools.product(range(self._height), range(0, size, BLOCK)):
            start = self._place.column * 2 + first
            yield state[self._row + i].starting_at(start), self._inside & (first + BLOCK <= size or start < size)

    def _values(self, handoff: Handoff) -> list[Value]:
        place = self._place
        tokens = [
            handoff.values(place.column // COLUMNS, j).starting_at(self._local_row).load(self._height).to(F32)
            for j in range(COLUMNS)
        ]
        return concat(token[i] for i in range(self._height) for token in tokens).split(place.width)

    def _decays(self, handoff: Handoff) -> Iterator[Value]:
        if self._spec.request.kind == "gdn":
            yield from [handoff.decay.load()] * 2 * self._spec.blocks
            return
        for first in (block * BLOCK + half * COLUMNS for block in range(self._spec.blocks) for half in range(2)):
            yield self._place.in_every_row(handoff.decay.starting_at(self._place.column * 2 + first).load(COLUMNS))
