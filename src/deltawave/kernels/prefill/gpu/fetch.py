"""How a chunk's q, k and v reach their stage, as they are stored. A producer sends for them a whole turn ahead."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

from deltawave.compiler.control import Cell, when
from deltawave.compiler.ir import DType
from deltawave.compiler.matrix import FragmentLayout
from deltawave.compiler.tensor import Tensor
from deltawave.compiler.values import Mask, Value
from deltawave.kernels.layer.chunk import Chunk
from deltawave.kernels.prefill.gpu.stage import Stage
from deltawave.kernels.prefill.spec import CHUNK, LINE_BYTES, ChunkSpec

_RUN_BYTES = 16


class Run(NamedTuple):
    """A lane's 16 bytes of a chunk."""

    name: str
    token: Value
    column: Value
    memory: Tensor
    exists: Value
    """If not, the stage gets zeros."""
    has_room: Mask

    @property
    def dtype(self) -> DType:
        return self.memory.dtype

    def load(self) -> Value:
        return self.memory.load(_RUN_BYTES // self.dtype.size, mask=self.exists & self.has_room)

    def copy_to(self, stage: Stage) -> None:
        with when(self.has_room):
            place = stage.place(self.name, self.token, self.column, self.dtype)
            place.copy_bits_from(self.memory, _RUN_BYTES // self.dtype.size, mask=self.exists)


def runs(spec: ChunkSpec, name: str, chunk: Chunk, first_channel: Value) -> Iterator[Run]:
    """Neighbours take a cache line together."""
    lane, columns, size = FragmentLayout.here().lane, spec.columns(name), chunk.head.args[name].dtype.size
    line, run = LINE_BYTES // size, _RUN_BYTES // size
    own_token, own_column = lane // (line // run), lane % (line // run) * run
    memory = chunk.onwards(name, own_token, spec.channel(name, own_column, first_channel)[0])
    for done in range(0, CHUNK, spec.target.wave_size * run // line):
        for first in range(0, columns, line):
            token, column = own_token + done, own_column + first
            exists = chunk.has(token) & spec.channel(name, column, first_channel)[1]
            has_room = first + line <= columns or column < columns
            yield Run(name, token, column, memory[done].starting_at(first), exists, has_room)


class Fetch:
    """Where copies are asynchronous, the inputs wait in the L2 cache. Elsewhere they wait in registers, if they fit."""

    def __init__(self, spec: ChunkSpec, first_channel: Value, first: Chunk) -> None:
        self._spec, self._first_channel = spec, first_channel
        held = spec.fetched if spec.registers.holds_inputs else ()
        self._held = {name: [Cell(run.load()) for run in runs(spec, name, first, first_channel)] for name in held}

    def announce(self, chunk: Chunk) -> None:
        spec = self._spec
        for name, cells in self._held.items():
            for cell, run in zip(cells, runs(self._spec, name, chunk, self._first_channel), strict=True):
                cell.set(run.load())
        if spec.target.copies_async:
            for name in (*spec.fetched, "a") if spec.request.kind == "kda" else spec.fetched:
                self._prefetch(name, chunk)
            if "v_low" in chunk.head.args:  # The consumers load it.
                self._prefetch("v_low", chunk)
            if spec.norms:  # That of the chunk at hand.
                self._prefetch("z", replace(chunk, start=chunk.start - spec.tile.producers * CHUNK))

    def deliver(self, names: Sequence[str], chunk: Chunk, stage: Stage) -> None:
        """It may take until `await_copies`."""
        for name in names:
            for number, run in enumerate(runs(self._spec, name, chunk, self._first_channel)):
                if name in self._held:
                    stage.store(name, run.token, run.column, self._held[name][number].get(), run.has_room)
                else:
                    run.copy_to(stage)

    def _prefetch(self, name: str, chunk: Chunk) -> None:
        lane, columns = FragmentLayout.here().lane, self._spec.columns(name)
        token = lane % CHUNK
        line, lines = LINE_BYTES // chunk.head.args[name].dtype.size, self._spec.target.wave_size // CHUNK
        for first in range(0, columns, line * lines):
            start, exists = self._spec.channel(name, column := lane // CHUNK * line + first, self._first_channel)
            exists = chunk.has(token) & exists & (first + line * lines <= columns or column < columns)
            chunk.onwards(name, token, start)[0].prefetch_line(mask=exists)
