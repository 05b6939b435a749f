"""Snapshots: further slots that get a row's state and conv state as they stand after some of its tokens."""

from __future__ import annotations

import math
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace

from deltawave.compiler.control import Cell, loop, when
from deltawave.compiler.ir import BOOL, I32, I64
from deltawave.compiler.maths import clamp
from deltawave.compiler.tensor import Tensor
from deltawave.compiler.values import Index, Mask, Value, as_value, constant, scalar_argument, select
from deltawave.kernels.layer.arguments import Arguments
from deltawave.kernels.layer.pools import names_a_slot
from deltawave.kernels.layer.rows import Row


class RowSnapshots:
    """A row's, of which there may be none. They come in any order; in ascending order they take linear time."""

    def __init__(
        self, args: Arguments, row: Row, piece: tuple[Value, Value] | None = None, *, takes_any: bool = True
    ) -> None:
        """A piece of the row, from one token to another, takes only the snapshots that follow one of its own."""
        self._args, self._pool = args, args.signature.pool
        self._piece: tuple[Value, Value] | None = None
        self._exist = args.signature.has_snapshots and takes_any
        self.tokens: tuple[Index, Index] = piece or (row.first_token, row.stop_token)
        self.row = row
        """The row, which is no longer live if a snapshot's slot lies past the pool."""
        self.overwrite_source: Mask = False
        """Whether one goes into the very slot that the row starts from."""
        if not self._exist:
            return
        count, self._base = self._pool.count_snapshots(args, row)
        self._count = select(row.live, count, 0)
        outside, shuffled, overwrites = (Cell(constant(False, BOOL)) for _ in range(3))
        latest = Cell(as_value(row.first_token, I32))
        with loop(0, self._count) as j:
            slot, token, taken = self._entry(j)
            outside.set(outside.get() | (slot >= scalar_argument("snapshot_slots", I64)) & names_a_slot(slot))
            shuffled.set(shuffled.get() | taken & (token < latest.get()))
            overwrites.set(overwrites.get() | taken & (slot == row.read))
            latest.set(select(taken, token, latest.get()))
        bad, self._shuffled = outside.get(), shuffled.get()
        bad |= self._pool.lacks_snapshots(row, count)
        self._count = select(bad, 0, self._count)
        self.row = replace(
            row, live=~bad & row.live, stores=~bad & row.stores, filler=select(bad, math.nan, row.filler)
        )
        self.overwrite_source = False if "snapshot_state" in args else overwrites.get()
        self._piece = piece

    def state(self, slot: Value, head: Index) -> Tensor:
        return self._args["snapshot_state" if "snapshot_state" in self._args else "state"][slot, head]

    def conv_state(self, slot: Value, channel: Index) -> Tensor:
        return self._args["snapshot_taps" if "snapshot_taps" in self._args else "taps"][slot].starting_at(channel)

    @contextmanager
    def each_segment(self) -> Iterator[tuple[Index, Index]]:
        """Loop over the row's tokens, from one snapshot to the next. Segments may be empty."""
        first, stop = self.tokens
        if not self._exist:
            yield first, stop
            return
        done = Cell(as_value(first, I32))
        # The first turn is empty, for the snapshots at position 0, and the last runs to the row's end.
        with loop(-1, self._count + 1) as turn:
            start, self._turn = done.get(), as_value(turn, I32)
            nearest = Cell(start)
            with self._each_candidate() as (_, token):
                nearer = (token > start) & ((nearest.get() == start) | (token < nearest.get()))
                nearest.set(select(nearer, token, nearest.get()))
            self._stop = select(self._turn < 0, start, select(self._turn < self._count, nearest.get(), stop))
            yield start, self._stop
            done.set(self._stop)

    def each_due(self) -> Iterator[Value]:
        """Within a segment: the slots of the snapshots at its end. The body is traced once, or not at all."""
        if self._exist:
            with self._each_candidate() as (slot, token), when(token == self._stop):
                yield slot

    def each(self) -> Iterator[tuple[Value, Value]]:
        """Every snapshot's slot, and the token that it precedes. The body is traced once, or not at all."""
        if self._exist:
            with loop(0, self._count) as j:
                slot, token, taken = self._entry(j)
                with when(taken):
                    yield slot, token

    @contextmanager
    def _each_candidate(self) -> Iterator[tuple[Value, Value]]:
        """In ascending order, a turn need look only at the snapshot of its own number."""
        first, stop = (clamp(self._turn + step, 0, self._count) for step in (0, 1))
        with loop(select(self._shuffled, 0, first), select(self._shuffled, self._count, stop)) as j:
            slot, token, taken = self._entry(j)
            with when(taken):
                yield slot, token

    def _entry(self, j: Index) -> tuple[Value, Value, Value]:
        slot, token, taken = self._pool.snapshot(self._args, self.row, self._base, j)
        if self._piece:
            first, stop = self._piece
            taken = taken & ((token > first) | (first == self.row.first_token)) & (token <= stop)
        return slot, token, taken
