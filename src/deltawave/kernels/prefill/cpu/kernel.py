"""Prefill on the CPU: a task keeps one head's state on its stack, in f32, and takes it through four tokens at once."""

from __future__ import annotations

import functools
from collections.abc import Iterator
from dataclasses import replace

from deltawave.compiler.control import Cell, group_id, loop, when
from deltawave.compiler.ir import F32, I32, Kernel
from deltawave.compiler.maths import fma
from deltawave.compiler.targets import Target
from deltawave.compiler.tensor import Tensor
from deltawave.compiler.trace import Trace, current
from deltawave.compiler.values import Index, Mask, Value, as_value, concat, constant
from deltawave.kernels.decode.cpu.staging import fill_outputs, store_outputs
from deltawave.kernels.layer.arguments import Head, LayerArguments
from deltawave.kernels.layer.chunk import Chunk
from deltawave.kernels.layer.rows import locate_row
from deltawave.kernels.layer.signature import LayerSignature
from deltawave.kernels.layer.snapshots import RowSnapshots
from deltawave.kernels.prefill.cpu.arrears import Arrears
from deltawave.kernels.prefill.cpu.quartet import TOKENS, Quartet
from deltawave.kernels.vectors import vector_width

_SQUARE = 8
_COLUMNS_PER_TURN = 4


@functools.cache
def prefill_kernel(signature: LayerSignature, target: Target) -> Kernel:
    request = signature.request
    with Trace(target) as trace:
        args = LayerArguments(signature)
        snapshots = RowSnapshots(args, locate_row(args, group_id() // request.value_heads))
        row, head = snapshots.row, Head.at(args, snapshots.row.number, group_id() % request.value_heads)
        fill_outputs(head, row, 1)
        with when(row.live):
            state = _State(args, row.state(head.number), row.has_initial_state)
            with snapshots.each_segment() as (first, stop):
                with loop(first, stop, TOKENS) as start:
                    quartet = Quartet(Chunk(head, as_value(start, I32), stop), replace(row, live=True), state.arrears)
                    state.advance(quartet)
                    with loop(0, TOKENS) as i, when(i < stop - start):
                        store_outputs(replace(head, token=start + i), quartet.values[i], 0, request.value_dim)
                for slot in snapshots.each_due():
                    state.store(snapshots.state(slot, head.number))
            with when(row.stores):
                state.store(row.new_state(head.number))
    return trace.finish(f"{request.kind}_prefill")


class _State:
    """In slabs of a few rows, column by column. Vectors lie along DV, so no sum crosses their lanes."""

    def __init__(self, args: LayerArguments, source: Tensor, loads: Mask) -> None:
        self._request = request = args.request
        # A slab is two vectors high, so that each factor that is loaded serves two multiplications.
        self._height = vector_width(request.value_dim, 2)
        self._slabs = Tensor.shared("slabs", F32, request.value_dim // self._height, request.key_dim, self._height)
        if "slabs" in args:
            self._slabs = replace(args["slabs"][group_id()], strides=self._slabs.strides)
        self.arrears = Arrears(request.key_dim)
        for lines, columns, _ in self._each_square(source):
            for column, x in zip(
                columns, self._turned([line.load(_SQUARE, mask=loads) for line in lines]), strict=True
            ):
                column.store(x)

    def store(self, destination: Tensor) -> None:
        for lines, columns, first in self._each_square(destination):
            true = [column.load(_SQUARE) * self.arrears.factor[first + i].load() for i, column in enumerate(columns)]
            for line, x in zip(lines, self._turned(true), strict=True):
                line.store(x)

    def advance(self, quartet: Quartet) -> None:
        """A few passes over each slab, which stays in the first cache between them."""
        height = self._height
        with loop(0, self._request.value_dim // height) as number:
            slab = self._slabs[number]
            with_k, with_q = ([Cell(constant(0.0, F32, height)) for _ in range(TOKENS)] for _ in "kq")
            both = [(with_k, quartet.k), (with_q, quartet.q)]
            # Two vectors high, the sums of both would fill all of AVX2's registers.
            for products in [both[:1], both[1:]] if (current().target.vector_bytes, height) == (32, 16) else [both]:
                for column in self._each_column():
                    s = slab[column].load(height)
                    for totals, factors in products:
                        for i, total in enumerate(totals):
                            total.set(fma(s, factors[i, column].load(), total.get()))
            updates = quartet.solve(number * height, *([x.get() for x in totals] for totals in (with_k, with_q)))
            for column in self._each_column():
                change = updates[0] * quartet.k_to_end[0, column].load()
                for i in range(1, TOKENS):
                    change = fma(updates[i], quartet.k_to_end[i, column].load(), change)
                slab[column].store(fma(slab[column].load(height), quartet.decay[column].load(), change))

    def _each_column(self) -> Iterator[Index]:
        with loop(0, self._request.key_dim, _COLUMNS_PER_TURN) as first:
            yield from (first + i for i in range(_COLUMNS_PER_TURN))

    def _each_square(self, state: Tensor) -> Iterator[tuple[list[Tensor], list[Tensor], Index]]:
        """Each square of the state: its lines in the pool, its columns in a slab, and the first one's number."""
        with loop(0, self._request.value_dim, _SQUARE) as row, loop(0, self._request.key_dim, _SQUARE) as column:
            slab, steps = self._slabs[row // self._height], range(_SQUARE)
            if self._request.layout == "dv":
                lines = [state.transposed[column + i].starting_at(row) for i in steps]
            else:
                lines = [state[row + i].starting_at(column) for i in steps]
            yield lines, [slab[column + i].starting_at(row % self._height) for i in steps], column

    def _turned(self, lines: list[Value]) -> list[Value]:
        lines = [line.to(F32) for line in lines]
        return lines if self._request.layout == "dv" else [concat(lines)[i::_SQUARE] for i in range(_SQUARE)]
