"""All of a chunk that needs no state, by one wave. Its loads run a step ahead, so that it never waits for memory."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

from deltawave.compiler.control import Cell, loop, wave_barrier
from deltawave.compiler.ir import F32
from deltawave.compiler.matrix import COLUMNS, Place, split
from deltawave.compiler.panel import BLOCK, RUN
from deltawave.compiler.values import Index, Mask, Value, select
from deltawave.kernels import gate
from deltawave.kernels.chunk import Chunk
from deltawave.kernels.prefill.handoff import Handoff
from deltawave.kernels.prefill.pairs import GdnPairs, KdaPairs, Rows
from deltawave.kernels.prefill.solve import solve, spread
from deltawave.kernels.prefill.spec import CHUNK, ChunkSpec


class _Ahead:
    """Values that are loaded in one turn of a loop and used in the next."""

    def __init__(self, values: list[Value]) -> None:
        self._cells = [Cell(value) for value in values]

    def get(self) -> list[Value]:
        return [cell.get() for cell in self._cells]

    def set(self, values: list[Value]) -> None:
        for cell, value in zip(self._cells, values, strict=True):
            cell.set(value)


class Preparer:
    def __init__(self, spec: ChunkSpec, place: Place, wave: Value, first_row: Value, first: Chunk) -> None:
        self._spec, self._place, self._wave, self._first_row = spec, place, wave, first_row
        self._is_kda = spec.request.kind == "kda"
        # Keys that take little work are loaded a whole chunk ahead, and others a block ahead.
        self._by_block = not spec.is_exact or spec.blocks > 4
        self._keys = [_Ahead(self._load_keys(first, block)) for block in range(1 if self._by_block else spec.blocks)]
        self._values, self._gates = _Ahead(self._load_values(first)), _Ahead(self._load_gates(first))
        self._parameters = [] if self._is_kda else gate.load_parameters(first.head)

    def prepare(self, chunk: Chunk, handoff: Handoff) -> Value:
        """Fill the handoff. The result says whether this lane saw a token that needs split operands."""
        spec, place = self._spec, self._place
        following = replace(chunk, start=chunk.start + spec.tile.preparers * CHUNK)
        for (token, column, mask), v in zip(self._dealt_values(), self._values.get(), strict=True):
            handoff.values(token // COLUMNS, token % COLUMNS).starting_at(column).store(v, mask=mask)
        if not self._by_block:
            wave_barrier()  # It keeps the loads from going first, when they would need registers of their own.
            self._values.set(self._load_values(following))

        pairs = KdaPairs(spec, place) if self._is_kda else GdnPairs(spec, place, chunk.head.args.signature.l2norm)
        if self._by_block:
            with loop(0, spec.blocks) as block:
                loaded, is_last = self._keys[0].get(), block + 1 >= spec.blocks
                ahead = replace(chunk, start=select(is_last, following.start, chunk.start))
                self._keys[0].set(self._load_keys(ahead, (block + 1) % spec.blocks))
                self._take_keys(chunk, block, loaded, pairs, handoff)
        else:
            for number, keys in enumerate(self._keys):
                self._take_keys(chunk, number, keys.get(), pairs, handoff)
                wave_barrier()
                keys.set(self._load_keys(following, number))
        matrices, gates = spread(spec, place, self._wave, pairs.finish()), self._gates.get()

        self._gates.set(self._load_gates(following))
        if self._by_block:  # Only now are there registers to spare.
            self._values.set(self._load_values(following))
        return solve(spec, place, self._wave, chunk, gates + self._parameters, matrices, handoff)

    def _take_keys(
        self, chunk: Chunk, block: Index, loaded: list[Value], pairs: GdnPairs | KdaPairs, handoff: Handoff
    ) -> None:
        place = self._place
        q, k, a = (loaded[i * place.rows : (i + 1) * place.rows] for i in range(3))
        staged: dict[str, Rows] = {"q": q, "k": k}
        if isinstance(pairs, GdnPairs):
            pairs.add(q, k)
        else:
            (start, _), parameters = self._channels(block), loaded[3 * place.rows :]
            decays = [gate.decay_of(chunk.head, x, *parameters) for x in a]
            decays = [select(chunk.has(place.row + i), decay, 1.0) for i, decay in enumerate(decays)]
            runs = pairs.add([x.to(F32) for x in q], [x.to(F32) for x in k], decays)
            handoff.decay.starting_at(start).store(runs.decays[0], mask=place.row.equals(0))
            staged = {"q": runs.q, "k": runs.k, "w": runs.w}
        for name, rows in staged.items():
            own = self._spec.pieces_of(name)
            for i, row in enumerate(rows):
                for band, piece in zip(own, split(row.to(F32) if len(own) > 1 else row, len(own)), strict=True):
                    handoff.keys.store(band, place.row + i, block, place.column // COLUMNS, piece)

    def _load_keys(self, chunk: Chunk, block: Index) -> list[Value]:
        (start, mask), place = self._channels(block), self._place
        parts = (chunk[place.row + i][name] for name in ("qka" if self._is_kda else "qk") for i in range(place.rows))
        loaded = [part.starting_at(start).load(RUN, mask=mask) for part in parts]
        return loaded + gate.load_parameters(chunk.head, start, RUN, mask) if self._is_kda else loaded

    def _load_gates(self, chunk: Chunk) -> list[Value]:
        return [chunk[self._place.lane % CHUNK][name].load() for name in ("b" if self._is_kda else "ba")]

    def _load_values(self, chunk: Chunk) -> list[Value]:
        spec, values = self._spec, []
        for token, column, mask in self._dealt_values():
            start, size = self._first_row + column, spec.request.value_dim
            mask = mask & (spec.span * spec.tile.parts == size or start < size)
            values.append(chunk[token]["v"].starting_at(start).load(RUN, mask=mask))
        return values

    def _channels(self, block: Index) -> tuple[Value, Mask]:
        start, size = self._place.column * 2 + block * BLOCK, self._spec.request.key_dim
        return start, size % BLOCK == 0 or start < size

    def _dealt_values(self) -> Iterator[tuple[Value, Value, Mask]]:
        """A lane's runs of v: the token and the first column of each. All are of one token, and so share an address."""
        sharing, span, lane = self._spec.target.wave_size // CHUNK, self._spec.span, self._place.lane
        for first in range(0, span, sharing * RUN):
            column = lane % sharing * RUN + first
            yield lane // sharing, column, first + sharing * RUN <= span or column < span
