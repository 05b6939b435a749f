"""The state before a stretch, or its gradient after it, in bf16.

A scan holds adjacent rows of the state in a lane, and the stretch kernel sums over those. With them innermost, neither
has to transpose: a checkpoint is `[DK / 16, DV / rows, 16, rows]`, with `FragmentLayout.rows`.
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
        memory = head.args[name][stretch * request.value_heads + head.number]
        self._memory = replace(memory, strides=(request.value_dim * SIDE, SIDE * layout.rows, 1))

    def store(self, row: Value, number: int, tile: Value, mask: Mask) -> None:
        """A scan's tile, of which this lane has the rows from `row`."""
        layout = self._layout
        for start, columns in column_runs(number):
            runs = [x[columns] for x in tile.split(layout.columns)]
            place = self._memory[start // SIDE, row // layout.rows].starting_at(start % SIDE * layout.rows)
            exists = number < _tiles(self._request) // 2 * 2 or start < _tiles(self._request) * SIDE
            place.store(concat(x[i] for i in range(runs[0].width) for x in runs), mask=mask & exists)

    def announce(self, threads: int, mask: Value) -> None:
        line, size = LINE_BYTES // BF16.size, _tiles(self._request) * SIDE * self._request.value_dim
        for start in (thread_id() * line + done for done in range(0, size, threads * line)):
            self._memory.flattened[start].prefetch_line(mask=mask & (start < size))

    def operand(self, strip: Value, first_row: Index, number: int) -> Value:
        """A strip of 16 channels, by the rows that a shared tile of values from `first_row` has in that tile."""
        rows, pieces = self._layout.rows, []
        for start, _ in column_runs(number):
            exists = (strip < _tiles(self._request)) & (first_row + start < self._request.value_dim)
            view = self._memory[strip].starting_at((first_row + start).unsigned // rows)
            for i in range(self._layout.columns // rows**2):
                pieces.append(
                    view[i].starting_at(self._layout.row * rows).load(rows * rows, mask=exists, hint="uncached")
                )
        return concat(piece[i * rows : (i + 1) * rows] for i in range(rows) for piece in pieces)
