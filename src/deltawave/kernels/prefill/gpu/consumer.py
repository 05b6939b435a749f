"""A wave's rows of the state, in f32 accumulators from a row's first chunk to its last."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from typing import TypeAlias

from deltawave.compiler.control import Cell, schedule_fence
from deltawave.compiler.ir import F32
from deltawave.compiler.maths import fma
from deltawave.compiler.matrix import SIDE, FragmentLayout
from deltawave.compiler.shared_tile import BLOCK, Product, Strip, Term, column_runs, left_operands
from deltawave.compiler.tensor import Tensor
from deltawave.compiler.values import Mask, Value, concat
from deltawave.kernels.layer.chunk import Chunk
from deltawave.kernels.prefill.gpu.stage import Stage
from deltawave.kernels.prefill.spec import ChunkSpec

Source: TypeAlias = Callable[[Value, Value, int, Mask], Value]
"""From a row of the state, a first column, a count and a mask, to those elements."""


class Consumer:
    """Rows of the state never mix, so waves need nothing from each other. R, U and O have a token for each column."""

    def __init__(self, spec: ChunkSpec, first_channel: Value, wave: Value, initial: Source) -> None:
        layout, strips = FragmentLayout.here(), spec.tile.row_tiles
        self._spec, self._layout = spec, layout
        self._height = layout.rows * strips  # A lane's rows are adjacent, across its strips.
        self._local_row = (wave * SIDE + layout.row) * strips
        self._row, size = first_channel + self._local_row, spec.rows
        self._inside = spec.span * spec.parts == size or self._row < size
        self._numbers = range(2 * spec.blocks)

        def load(row: int, number: int) -> Value:
            return self._gather(number, lambda at, n, mask: initial(self._row + row, at, n, mask & self._inside))

        self._strips = [
            [Cell(concat(load(first + i, number) for i in range(layout.rows)).to(F32)) for number in self._numbers]
            for first in range(0, self._height, layout.rows)
        ]

    def advance(self, chunk: Chunk, stage: Stage) -> None:
        """Three products in a chain. All else goes on beside one of them, between its start and its `result`."""
        spec, state = self._spec, self._state
        decay, with_keys = stage.decay.load(), self._start_reading(stage, state, "k", len(spec.keys))
        values, k_scale = self._values(stage), self._scales(stage, 1)
        with_k, *with_q = zip(*with_keys.result(), strict=True)

        high, *low = left_operands([fma(-k_scale, x, v) for x, v in zip(with_k, values, strict=True)], spec.halves)
        terms = [Term(high, 0, 0), Term(high, 0, 1), *(Term(x, 0, 0) for x in low)]
        totals = [[self._layout.zeros(), x * self._scales(stage, 0)] for x in itertools.chain(*with_q)]
        solved = Product(stage.solved, terms, len(spec.keys), totals)
        self._decay(stage, state, decay)
        updates, *outputs = zip(*solved.result(), strict=True)

        with self._writing(chunk, stage, state, updates):
            if outputs:
                self._emit(chunk, stage, concat(*outputs))

    def store(self, state: Tensor, stores: Mask) -> None:
        for number in self._numbers:
            rows = (row for strip in self._strips for row in (strip[number].get()).split(self._layout.columns))
            for i, row in enumerate(rows):
                for start, columns, mask in self._runs(number):
                    state[self._row + i].starting_at(start).store(row[columns], mask=mask & self._inside & stores)

    @property
    def _state(self) -> list[Strip]:
        return [[cell.get() for cell in strip] for strip in self._strips]

    def _start_reading(
        self, stage: Stage, state: list[Strip], name: str, count: int, so_far: Sequence[Strip] = ()
    ) -> Product:
        """The state times `count` subtiles, from this one, plus `so_far`."""
        spec = self._spec
        keys = spec.subtiles_of(name)[: spec.halves]
        for numbers in self._rounds(spec.registers.read_rounds):
            terms = [term for n in numbers for term in split_terms([x[n] for x in state], spec.halves, keys, n)]
            product = Product(stage.keys, terms, count, so_far)
            if numbers.stop < self._numbers.stop:
                so_far = product.result()
                schedule_fence()  # Or ptxas would round the next operands too soon, and lack the registers.
        return product

    def _decay(self, stage: Stage, state: list[Strip], head_decay: Value) -> None:
        for number in self._numbers:
            decay = head_decay if self._spec.request.kind == "gdn" else self._channel_decays(stage, number)
            for strip in state:
                strip[number] *= decay

    def _rounds(self, count: int) -> list[range]:
        size = len(self._numbers) // count
        return [self._numbers[first : first + size] for first in self._numbers[::size]]

    def _scales(self, stage: Stage, number: int) -> Value:
        return self._layout.in_every_row(
            stage.scales[number].starting_at(self._layout.column).load(self._layout.columns)
        )

    def _emit(self, chunk: Chunk, stage: Stage, outputs: Value) -> None:
        layout = self._layout
        for j in range(layout.columns):
            token, output = layout.column + j, outputs[j :: layout.columns]
            if self._spec.stages_output:
                stage.store_output(layout.column // 4 + j // 4, j % 4, self._local_row, output)
            else:
                chunk.unclamped("out", token).starting_at(self._row).store(output, mask=chunk.has(token) & self._inside)

    def _writing(
        self, chunk: Chunk, stage: Stage, state: list[Strip], updates: Sequence[Value]
    ) -> AbstractContextManager[None]:
        return self._adding(stage, state, split_terms(updates, 2, self._spec.subtiles_of(self._spec.keys_to_end)))

    @contextmanager
    def _adding(self, stage: Stage, state: list[Strip], terms: Sequence[Term]) -> Iterator[None]:
        """The new state is `state` plus each term's `x^T keys`. That goes on beside the body."""
        spec, products = self._spec, list[Product]()
        for numbers in self._rounds(spec.registers.update_rounds):
            if products:
                schedule_fence()
            shifted = [term._replace(number=numbers.start) for term in terms]
            totals = [strip[numbers.start : numbers.stop] for strip in state]
            products.append(Product(stage.keys, shifted, len(numbers), totals, transposed=True))
        yield
        for cells, *parts in zip(self._strips, *(product.result() for product in products), strict=True):
            for cell, tile in zip(cells, itertools.chain(*parts), strict=True):
                cell.set(tile)

    def _runs(self, number: int) -> Iterator[tuple[Value, slice, Mask]]:
        """A lane's channels in one tile: the first of each run, which of its columns that is, and whether it exists."""
        size = self._spec.request.key_dim
        for start, columns in column_runs(number):
            yield start, columns, (number // 2 + 1) * BLOCK <= size or start < size

    def _gather(self, number: int, load: Callable[[Value, int, Mask], Value]) -> Value:
        width = self._layout.columns // self._layout.rows
        runs = [load(start, width, mask) for start, _, mask in self._runs(number)]
        return concat(run[i] for i in range(width) for run in runs)

    def _values(self, stage: Stage) -> list[Value]:
        layout = self._layout
        tokens = [
            stage.values(layout.column // 4 + j // 4, j % 4).starting_at(self._local_row).load(self._height).to(F32)
            for j in range(layout.columns)
        ]
        return self._as_tiles(tokens)

    def _as_tiles(self, tokens: Sequence[Value]) -> list[Value]:
        """From a lane's rows for each of its tokens, to a tile for each strip."""
        return concat(token[i] for i in range(self._height) for token in tokens).split(self._layout.width)

    def _channel_decays(self, stage: Stage, number: int) -> Value:
        return self._layout.in_every_row(self._gather(number, lambda at, n, _: stage.decay.starting_at(at).load(n)))


def split_terms(tiles: Sequence[Value], halves: int, subtiles: Sequence[int], number: int = 0) -> list[Term]:
    """Each strip's tile, split, with the subtiles of a split y. The product of the low parts is left out."""
    high, *low = left_operands(tiles, halves)
    return [*(Term(high, subtile, number) for subtile in subtiles), *(Term(part, subtiles[0], number) for part in low)]
