"""What a producer does to an input within its stage: the conv, and GDN's split into high and low halves.

A lane keeps a few channels, with their weights and their last inputs, and slides along the tokens.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping
from dataclasses import replace

from deltawave.compiler.control import Cell, loop, wave_barrier, when
from deltawave.compiler.ir import F32
from deltawave.compiler.matrix import FragmentLayout, split
from deltawave.compiler.values import Mask, Value
from deltawave.kernels.layer.chunk import Chunk
from deltawave.kernels.layer.conv import Filter, SlidingFilter, first_channel, load_conv_state, slide
from deltawave.kernels.layer.rows import Row
from deltawave.kernels.prefill.gpu.stage import Stage
from deltawave.kernels.prefill.spec import CHUNK, ChunkSpec

_TURN = 4
"""The tokens of one turn of the loop. Unrolled whole, the producers' code would outgrow the instruction cache."""


def conversions(spec: ChunkSpec, row: Row, chunk: Chunk, own_channels: Value) -> Iterator[Conversion]:
    lanes = spec.target.wave_size
    for name in spec.converted:
        columns = spec.columns(name)
        width = min((4, 2), key=lambda width: width * math.ceil(columns / (width * lanes)))
        for first in range(0, columns, width * lanes):
            column = FragmentLayout.here().lane * width + first
            has_room = first + width * lanes <= columns or column < columns
            yield Conversion(spec, row, chunk, name, own_channels, column, width, has_room)


class Conversion:
    """Making one starts its loads, which can then land beside the stage's."""

    def __init__(
        self, spec: ChunkSpec, row: Row, chunk: Chunk, name: str, own: Value, column: Value, width: int, has_room: Mask
    ) -> None:
        self._spec, self._row, self._chunk, self._name = spec, row, chunk, name
        self._column, self._width, self._has_room = column, width, has_room
        self._start, exists = spec.channel(name, column, own)
        self._exists, self._seen = has_room & exists, chunk.start - row.first_token
        head = chunk.head
        self._dtype = head.args[name].dtype
        # A summary's rows of the identity have no v, and their zeros can stay as they came.
        is_zero = spec.is_summary and name == "v" and spec.route.inputs[2].size == self._dtype.size
        self._has_work = own < spec.request.value_dim if is_zero else True
        if spec.convolves:
            self._channel = first_channel(head, name) + self._start
            self._filter = Filter(head.args, self._channel, width, self._exists)
            inputs = chunk.onwards(name, -(past := head.args.signature.conv_width - 1), self._start)
            masks = ((self._seen >= past - i) & (chunk.start < chunk.stop) & self._exists for i in range(past))
            self._earlier = [inputs[i].load(width, mask=mask, hint="uncached") for i, mask in enumerate(masks)]

    def run(self, stage: Stage) -> None:
        """Store the lane's channels in the form that the pairs and the consumers take."""
        spec, name = self._spec, self._name
        has_low = name != "v" and spec.request.kind == "gdn"

        def sweep(subtiles: Mapping[int, str], past: list[Cell], turn: int) -> None:
            with loop(0, CHUNK, turn) as first:
                tokens = [first + i for i in range(turn)]
                loaded = [stage.load(name, t, self._column, self._width, self._dtype, self._has_room) for t in tokens]
                wave_barrier()  # As f32, they spread over a neighbour's inputs.
                values = [x.to(F32) for x in loaded]
                for token, x in zip(tokens, conv.slide(past, values) if conv else values, strict=True):
                    halves = split(x, 2) if has_low else [x.to(spec.route.inputs["qkv".index(name)])]
                    for half, subtile in subtiles.items():
                        stage.store(subtile, token, self._column, halves[half], self._has_room)

        with when(self._has_work):
            conv, past = (SlidingFilter(self._filter), self._past()) if spec.convolves else (None, [])
            opens_row = self._seen == 0
            if name == "q" and spec.rounds_queries:
                with when(opens_row):
                    sweep({1: "q_low"}, [Cell(x.get()) for x in past], 2)
            keeps_low = has_low and f"{name}_low" in spec.subtiles
            sweep({0: name, 1: f"{name}_low"} if keeps_low else {0: name}, past, _TURN)

    def _past(self) -> list[Cell]:
        """The conv state as it stands when the chunk arrives."""
        earlier, row = [x.to(F32) for x in self._earlier], self._row
        cells = [Cell(x) for x in earlier]
        with when((self._seen < len(cells)) & row.loads):
            stored = load_conv_state(row.args, replace(row, live=True), self._channel, self._width, self._exists)
            window = slide([x.to(F32) for x in stored], self._seen, lambda back, _: earlier[-back])
            for cell, x in zip(cells, window, strict=True):
                cell.set(x)
        return cells
