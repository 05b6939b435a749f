"""The state before a stretch, or its gradient after it, in bf16.

A scan holds adjacent rows of the state in a lane, and the stretch kernel sums over those. With them innermost, neither
has to transpose: a checkpoint is `[DK / 16, DV / rows, 16, rows]`, with `FragmentLayout.rows`. The 16 channels are in
the order of the scan's lanes, each of which then stores a tile at once.
"""

from __future__ import annotations

import math
from dataclasses import replace

from deltawave.compiler.control import thread_id
from deltawave.compiler.ir import BF16
from deltawave.compiler.matrix import SIDE, FragmentLayout
from deltawave.compiler.shared_tile import column_runs
from deltawave.compiler.values import Index, Mask, Value, concat
from deltawave.kernels.layer.arguments import Head
from deltawave.kernels.layer.request import Request
from deltawave.kernels.layer.signature import LayerSignature
from deltawave.kernels.plan import Scratch
from deltawave.kernels.prefill.spec import CHUNK, LINE_BYTES

CHUNKS = 4
STRETCH = CHUNKS * CHUNK


def workspace(signature: LayerSignature) -> Scratch:
    request = signature.request
    return Scratch(BF16, signature.stretches(STRETCH), (request.value_heads, _tiles(request), request.value_dim * SIDE))


def _tiles(request: Request) -> int:
    return math.ceil(request.key_dim / SIDE)


class Checkpoint:
    def __init__(self, name: str, head: Head, stretch: Value) -> None:
        self._request, self._layout = request, layout = head.args.request, FragmentLayout.here()
        strides = _tiles(request) * request.value_dim * SIDE, request.value_dim * SIDE, SIDE * layout.rows, 1
        self._memory = replace(head.args[name], strides=strides)[stretch * request.value_heads + head.number]

    def store(self, row: Value, number: int, tile: Value, mask: Mask) -> None:
        """A scan's tile, of which this lane has the rows from `row`."""
        layout, runs = self._layout, column_runs(number)
        start, rows = runs[0][0], tile.split(layout.columns)
        columns = [j for _, run in runs for j in range(layout.columns)[run]]
        place = self._memory[start // SIDE, row // layout.rows].starting_at(start % SIDE * len(runs) * layout.rows)
        exists = number < _tiles(self._request) // 2 * 2 or start < _tiles(self._request) * SIDE
        place.store(concat(x[j] for j in columns for x in rows), mask=mask & exists)

    def announce(self, threads: int, rows: slice) -> None:
        """Those rows of the state, as far as the L2 cache."""
        step = LINE_BYTES // (BF16.size * SIDE)
        lines = range(self._request.value_dim)[rows][::step]
        for done in range(0, _tiles(self._request) * len(lines), threads):
            strip, line = divmod(thread_id() + done, len(lines))
            view = self._memory[strip].flattened[(line * step + lines.start) * SIDE]
            view.prefetch_line(mask=strip < _tiles(self._request))

    def operand(self, strip: Value, first_row: Index, number: int) -> Value:
        """A strip of 16 channels, by the rows that a shared tile of values from `first_row` has in that tile."""
        rows, pieces = self._layout.rows, []
        # The scan's lane that had these channels stored its `column_runs` side by side, each of `rows` channels.
        run, within = divmod(self._layout.row, SIDE // rows)
        for start, _ in column_runs(number):
            exists = (strip < _tiles(self._request)) & (first_row + start < self._request.value_dim)
            view = self._memory[strip].starting_at((first_row + start).unsigned // rows)
            for i in range(self._layout.columns // rows**2):
                piece = view[i].starting_at((within + run) * rows * rows)
                pieces.append(piece.load(rows * rows, mask=exists, hint="uncached"))
        return concat(piece[i * rows : (i + 1) * rows] for i in range(rows) for piece in pieces)
