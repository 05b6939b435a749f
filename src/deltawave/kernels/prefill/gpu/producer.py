"""All of a chunk that needs no state, by one wave. Its loads run a step ahead, so that it seldom waits for memory."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

from deltawave.compiler.control import Cell, await_copies, loop, wave_barrier, when
from deltawave.compiler.ir import F32
from deltawave.compiler.matrix import FragmentLayout, split
from deltawave.compiler.shared_tile import BLOCK, RUN
from deltawave.compiler.tensor import Tensor
from deltawave.compiler.values import Index, Mask, Value, select
from deltawave.kernels.layer import gate
from deltawave.kernels.layer.chunk import Chunk
from deltawave.kernels.prefill.gpu.first_chunk import low_qk
from deltawave.kernels.prefill.gpu.pairs import GdnPairs, KdaPairs, Pairs, Rows, lane_channel, slice_width
from deltawave.kernels.prefill.gpu.pipeline import Stage
from deltawave.kernels.prefill.gpu.solve import solve, spread
from deltawave.kernels.prefill.spec import CHUNK, LINE, ChunkSpec

_LANES_PER_LINE = LINE // RUN


class _Ahead:
    """Values that are loaded in one turn of a loop and used in the next."""

    def __init__(self, values: list[Value]) -> None:
        self._cells = [Cell(value) for value in values]

    def get(self) -> list[Value]:
        return [cell.get() for cell in self._cells]

    def set(self, values: list[Value]) -> None:
        for cell, value in zip(self._cells, values, strict=True):
            cell.set(value)

    def replace(self, values: list[Value]) -> list[Value]:
        earlier = self.get()
        self.set(values)
        return earlier


class _Copy(NamedTuple):
    """A lane's run of a chunk, on its way to a stage."""

    destination: Tensor
    source: Tensor
    exists: Value
    """If not, the stage gets zeros."""
    has_room: Mask

    def start(self) -> None:
        with when(self.has_room):
            self.destination.copy_from(self.source, RUN, mask=self.exists)

    def load(self) -> Value:
        return self.source.load(RUN, mask=self.exists & self.has_room)

    def store(self, value: Value) -> None:
        self.destination.store(value, mask=self.has_room)


class _Producer(ABC):
    def __init__(
        self, spec: ChunkSpec, wave: Value, first_channel: Value, first: Chunk, step: Value, opens_row: Value
    ) -> None:
        self._spec, self._layout, self._wave, self._first_channel = spec, FragmentLayout.here(), wave, first_channel
        self._is_kda = spec.request.kind == "kda"
        self._gates = _Ahead(self._load_gates(first))
        self._parameters = [] if self._is_kda else gate.load_parameters(first.head)
        self._start_keys(first, step)
        self._low_qk = _Ahead([low_qk(spec, first, opens_row)]) if spec.rounds_queries else None

    def prepare(self, chunk: Chunk, step: Value) -> Value:
        """Fill the stage. The result is `solve`'s."""
        spec, stage = self._spec, Stage(self._spec, step, self._wave)
        following = replace(chunk, start=chunk.start + spec.tile.producers * CHUNK)
        gates = self._gates.replace(self._load_gates(following))
        if spec.target.copies_async:
            for copy in self._values(chunk, stage):
                copy.start()
        matrices = spread(spec, self._layout, self._wave, self._take_keys(chunk, following, step, stage))
        # Loads that need registers start only now, when the keys have left theirs, and land during the solve.
        values = [] if spec.target.copies_async else [(copy, copy.load()) for copy in self._values(chunk, stage)]
        self._look_ahead(following, step + 1)
        margin = solve(spec, self._layout, self._wave, chunk, gates + self._parameters, matrices, stage)
        for copy, value in values:
            copy.store(value)
        await_copies()
        return margin

    @abstractmethod
    def _start_keys(self, chunk: Chunk, step: Value) -> None:
        """Send for them."""

    @abstractmethod
    def _take_keys(self, chunk: Chunk, following: Chunk, step: Value, stage: Stage) -> Pairs:
        """See that the stage has them. This or `_look_ahead` starts on those of the wave's next chunk."""

    def _look_ahead(self, following: Chunk, step: Value) -> None:
        return

    def _load_gates(self, chunk: Chunk) -> list[Value]:
        return [chunk[self._layout.lane % CHUNK][name].load() for name in ("b" if self._is_kda else "ba")]

    def _values(self, chunk: Chunk, stage: Stage) -> Iterator[_Copy]:
        spec = self._spec
        for token, column, inside in self._each_run(spec.span):
            start, size = self._first_channel + column, spec.request.value_dim
            exists = spec.span * spec.tile.parts == size or start < size
            destination = stage.values(token // 4, token % 4).starting_at(column)
            yield _Copy(destination, chunk.unclamped("v", token).starting_at(start), chunk.has(token) & exists, inside)

    def _each_run(self, size: int) -> Iterator[tuple[Value, Value, Mask]]:
        """Each of a lane's runs: its token, its first column, and whether that is below `size`.

        Neighbours take a cache line together.
        """
        lane = self._layout.lane
        for first in range(0, size, LINE):
            column = lane % _LANES_PER_LINE * RUN + first
            for token in range(0, CHUNK, self._spec.target.wave_size // _LANES_PER_LINE):
                yield lane // _LANES_PER_LINE + token, column, first + LINE <= size or column < size

    def _stored_keys(self, chunk: Chunk, step: Value) -> Iterator[_Copy]:
        spec, size, keys = self._spec, self._spec.request.key_dim, Stage(self._spec, step, self._wave).keys
        for token, column, inside in self._each_run(spec.blocks * BLOCK):
            for subtile, name in enumerate(spec.subtiles):
                destination = keys.run(subtile, token, column // BLOCK, column % BLOCK // RUN)
                exists = chunk.has(token) & (size % BLOCK == 0 or column < size)
                yield _Copy(destination, chunk.unclamped(name, token).starting_at(column), exists, inside)

    def _gdn_pairs(self) -> GdnPairs:
        zeros = self._layout.zeros()
        return GdnPairs(self._spec, self._layout, self._low_qk.replace([zeros])[0] if self._low_qk else zeros)

    def _pairs_of(self, stage: Stage) -> Pairs:
        pairs = self._gdn_pairs()
        pairs.add_shared(stage.keys)
        return pairs.finish()


class Copier(_Producer):
    """For GDN's keys in bf16, which go from memory to the stage as they are, a step ahead."""

    def __init__(
        self, spec: ChunkSpec, wave: Value, first_channel: Value, first: Chunk, step: Value, opens_row: Value
    ) -> None:
        super().__init__(spec, wave, first_channel, first, step, opens_row)
        await_copies()
        wave_barrier()

    def _take_keys(self, chunk: Chunk, following: Chunk, step: Value, stage: Stage) -> Pairs:
        self._start_keys(following, step + 1)
        return self._pairs_of(stage)

    def _start_keys(self, chunk: Chunk, step: Value) -> None:
        with when(chunk.start < chunk.stop):
            for copy in self._stored_keys(chunk, step):
                copy.start()


class Loader(_Producer):
    """For the same keys where copies are not asynchronous. They spend that step in registers, which saves a stage."""

    def _start_keys(self, chunk: Chunk, step: Value) -> None:
        self._keys = _Ahead([copy.load() for copy in self._stored_keys(chunk, step)])

    def _take_keys(self, chunk: Chunk, following: Chunk, step: Value, stage: Stage) -> Pairs:
        for copy, value in zip(self._stored_keys(chunk, step), self._keys.get(), strict=True):
            copy.store(value)
        wave_barrier()
        return self._pairs_of(stage)

    def _look_ahead(self, following: Chunk, step: Value) -> None:
        self._keys.set([copy.load() for copy in self._stored_keys(following, step)])


class Converter(_Producer):
    """For keys that have to be decayed or split. They pass through the registers, eight channels at a time."""

    def _start_keys(self, chunk: Chunk, step: Value) -> None:
        self._held = gate.load_parameters(chunk.head)[:1] if self._spec.holds_rate else []
        self._slice = _Ahead(self._load_slice(chunk, 0))

    def _take_keys(self, chunk: Chunk, following: Chunk, step: Value, stage: Stage) -> Pairs:
        spec, layout = self._spec, self._layout
        pairs = KdaPairs(spec, layout) if self._is_kda else self._gdn_pairs()
        in_block = BLOCK // slice_width()
        with loop(0, count := spec.blocks * in_block) as number:
            ahead = replace(chunk, start=select(number + 1 >= count, following.start, chunk.start))
            loaded = self._slice.replace(self._load_slice(ahead, (number + 1) % count))
            block, run = number // in_block, layout.column // layout.columns + number % in_block * 2
            q, k, a = (loaded[i * layout.rows : (i + 1) * layout.rows] for i in range(3))
            staged: dict[str, Rows] = {"q": q, "k": k}
            if isinstance(pairs, GdnPairs):
                pairs.add(q, k)
            else:
                decays = [gate.decay_of(chunk.head, x, *self._held, *loaded[3 * layout.rows :]) for x in a]
                decays = [select(chunk.has(layout.row + i), decay, 1.0) for i, decay in enumerate(decays)]
                runs = pairs.add([x.to(F32) for x in q], [x.to(F32) for x in k], decays)
                stage.decay.starting_at(self._first_key(number)).store(runs.decays[0], mask=layout.row == 0)
                staged = {"q": runs.q, "k": runs.k, "w": runs.w}
            for name, rows in staged.items():
                subtiles = spec.subtiles_of(name)
                for i, row in enumerate(rows):
                    for subtile, part in zip(subtiles, split(row.to(F32), len(subtiles)), strict=True):
                        stage.keys.run(subtile, layout.row + i, block, run).store(part)
        return pairs.finish()

    def _load_slice(self, chunk: Chunk, number: Index) -> list[Value]:
        """A lane's rows of q and of k; for KDA, then those of `a`, and the gate's other parameters."""
        layout, start, size = self._layout, self._first_key(number), self._spec.request.key_dim
        mask: Mask = size % BLOCK == 0 or start < size
        parts = (chunk[layout.row + i][name] for name in ("qka" if self._is_kda else "qk") for i in range(layout.rows))
        loaded = [part.starting_at(start).load(RUN, mask=mask) for part in parts]
        return (
            loaded + gate.load_parameters(chunk.head, start, RUN, mask)[len(self._held) :] if self._is_kda else loaded
        )

    def _first_key(self, number: Index) -> Value:
        return lane_channel() + number * slice_width()


def producer_for(spec: ChunkSpec) -> type[Copier | Loader | Converter]:
    return Converter if not spec.copies_keys else Copier if spec.target.copies_async else Loader
