"""Work on small f32 matrices, dealt out to a workgroup. On the CPU that is one thread with wide vectors.

Each generator traces its body once, and ends with a barrier.
"""

from __future__ import annotations

import functools
import operator
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from deltawave.compiler import control
from deltawave.compiler.control import Cell, loop
from deltawave.compiler.ir import F32
from deltawave.compiler.lanes import distances, lane_sum
from deltawave.compiler.maths import fma, sums
from deltawave.compiler.targets import Target
from deltawave.compiler.tensor import Tensor
from deltawave.compiler.trace import current
from deltawave.compiler.values import Index, Mask, Value, concat, constant
from deltawave.kernels.vectors import vector_width

_TERMS_PER_TURN = 4
_SQUARE = 8


def threads(target: Target) -> int:
    return 256 if target.is_gpu else 1


def thread() -> Index:
    return control.fresh_thread_id() if current().target.is_gpu else 0


def barrier() -> None:
    if current().target.is_gpu:
        control.barrier()


def each(count: int) -> Iterator[Index]:
    """A thread for each."""
    with loop(thread(), count, threads(current().target)) as number:
        yield number
    barrier()


def each_run(size: int) -> Iterator[tuple[Index, int]]:
    """A thread for each run of channels: its start and its width."""
    width = 1 if current().target.is_gpu else vector_width(size)
    for number in each(size // width):
        yield number * width, width


def each_line(count: int) -> Iterator[Index]:
    """A wave for each, to hold a `Line`."""
    target = current().target
    with loop(control.wave_id() if target.is_gpu else 0, count, threads(target) // target.wave_size) as number:
        yield number
    barrier()


class Line:
    """How a wave holds `size` channels as one value. A line of one is a scalar, which every lane has."""

    def __init__(self, size: int) -> None:
        self._size, self._lanes = size, current().target.wave_size
        self._width = size if self._lanes == 1 else vector_width(size)

    def load(self, row: Tensor) -> Value:
        if self._size == 1:
            return row.load().to(F32)
        return concat(run.load(self._width, mask=inside) for run, inside in self._runs(row)).to(F32)

    def store(self, row: Tensor, x: Value, mask: Mask = True) -> None:
        for (run, inside), part in zip(self._runs(row), x.split(self._width), strict=True):
            run.store(part, mask=inside & mask)

    def add_to(self, row: Tensor, x: Value, mask: Mask = True) -> None:
        self.store(row, concat(run.load(self._width, mask=inside) for run, inside in self._runs(row)) + x, mask)

    def sum(self, x: Value) -> Value:
        """Of a value that is zero past the line's end, as a load is."""
        chains = 4 if self._lanes == 1 else 1  # A CPU has no other waves to run while an addition takes its time.
        total = sums([functools.reduce(operator.add, x.split(vector_width(x.width, chains)))])
        return total if self._size == 1 else lane_sum(total, distances(self._lanes))

    def _runs(self, row: Tensor) -> Iterator[tuple[Tensor, Mask]]:
        for done in range(0, self._size, step := self._lanes * self._width):
            start = thread() % self._lanes * self._width + done
            yield row if self._size == 1 else row.starting_at(start), done + step <= self._size or start < self._size


class Term(NamedTuple):
    left: Tensor
    right: Tensor
    depth: int


class Dots(NamedTuple):
    """`result = left @ right.T`, of so many columns."""

    result: Tensor
    right: Tensor
    columns: int


def product(rows: int, columns: int, terms: Sequence[Term]) -> Iterator[tuple[Index, Index, Value]]:
    """The sum of each `left @ right`, in runs: a row, the run's first column, and its values."""
    for row, start, totals in _tiles(rows, columns, terms):
        yield from ((row + i, start, total.get()) for i, total in enumerate(totals))


def _tiles(rows: int, columns: int, terms: Sequence[Term]) -> Iterator[tuple[Index, Index, list[Cell]]]:
    target = current().target
    width = vector_width(columns, 1 if target.is_gpu else 2)
    across = columns // width
    height = max(x for x in (1, 2, 4, _accumulators() // 2) if x == 1 or rows // x * across >= threads(target))
    for tile in each(rows // height * across):
        row, start = tile // across * height, tile % across * width
        totals = [Cell(constant(0.0, F32, width)) for _ in range(height)]
        for left, right, depth in terms:
            with loop(0, depth, _TERMS_PER_TURN) as first:
                for n in range(_TERMS_PER_TURN):
                    y = right[first + n].starting_at(start).load(width)
                    for i, total in enumerate(totals):
                        total.set(fma(left[row + i, first + n].load(), y, total.get()))
        yield row, start, totals


def store_dots(left: Tensor, rows: int, depth: int, products: Sequence[Dots]) -> None:
    """Products that share `left`. Sums across a vector would take a third of a CPU's time, so it transposes them."""
    if current().target.is_gpu:
        for dots in products:
            _store_dots_by_threads(left, rows, depth, dots)
        return
    turned = Tensor.shared("turned", F32, depth, rows)
    with loop(0, rows, _SQUARE) as row, loop(0, depth, _SQUARE) as start:
        _store_turned(turned, start, row, [left[row + i].starting_at(start).load(_SQUARE) for i in range(_SQUARE)])
    for result, right, columns in products:
        for column, row, totals in _tiles(columns, rows, [Term(right, turned, depth)]):
            _store_turned(result, row, column, [total.get() for total in totals])


def _store_turned(matrix: Tensor, row: Index, start: Index, columns: Sequence[Value]) -> None:
    joined, height = concat(columns), columns[0].width
    for i in range(height):
        matrix[row + i].starting_at(start).store(joined[i::height])


def _store_dots_by_threads(left: Tensor, rows: int, depth: int, dots: Dots) -> None:
    width, across = vector_width(depth), 4
    for tile in each(rows * dots.columns // across):
        row, start = tile % rows, tile // rows * across
        totals = [Cell(constant(0.0, F32, width)) for _ in range(across)]
        with loop(0, depth, width) as first:
            ys = [dots.right[start + j].starting_at(first).load(width) for j in range(across)]
            x = left[row].starting_at(first).load(width)
            for total, y in zip(totals, ys, strict=True):
                total.set(fma(x, y, total.get()))
        run = sums([total.get() for total in totals])
        dots.result[row].starting_at(start).store(run)


def _accumulators() -> int:
    """Half of a CPU's vector registers."""
    target = current().target
    return 16 if target.is_gpu or target.vector_bytes == 64 else 8
