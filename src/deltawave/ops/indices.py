"""Checks of what the index tensors hold. On a GPU they synchronise, so there only `validate=True` runs them."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

from torch import Tensor


@dataclass(frozen=True)
class IndexRules:
    rows: int
    slots: int
    null_slot: int
    tokens: int = 0
    snapshot_slots: int | None = None
    """Of the snapshots' own pool, if they have one."""
    depth: int | None = None
    """Of the journal, which no live row may outgrow."""

    def check(
        self,
        read: Tensor | None,
        write: Tensor | None,
        cu_seqlens: Tensor | None,
        snapshots: Tensor | None = None,
        positions: Tensor | None = None,
        *,
        races: bool,
    ) -> None:
        edges = None if cu_seqlens is None else cu_seqlens.tolist()
        if edges is not None:
            self._check_edges(edges)
            if self.depth is not None:
                self._check_lengths(edges, self.depth, self.slots_of("read_indices", read))
        if read is None and write is None and snapshots is None:
            return
        reads = list(range(self.rows)) if read is None else read.tolist()
        writes = reads if write is None else write.tolist()
        if not races and snapshots is None and max(reads + writes, default=-1) < self.slots:
            return
        readers = {row: slot for row, slot in enumerate(reads) if self._names_a_slot(slot)}
        writers = {row: writes[row] for row in readers if self._names_a_slot(writes[row])}
        for name, slots in (("read_indices", readers), ("write_indices", writers)):
            for row, slot in slots.items():
                _check_bound(f"{name}[{row}]", slot, self.slots)
        if races:
            _check_races(readers, writers.items(), "read_indices" if write is None else "write_indices")
        if snapshots is not None:
            stores = self._snapshot_stores(readers, writers, edges, snapshots, positions, strict=races)
            if races:
                is_apart = self.snapshot_slots is not None
                _check_races(
                    {} if is_apart else readers, [*([] if is_apart else writers.items()), *stores], "snapshots"
                )

    def slots_of(self, name: str, indices: Tensor | None, *, distinct: bool = False) -> dict[int, int]:
        """The slot of each row that is not idle."""
        given = range(self.rows) if indices is None else indices.tolist()
        slots = {row: slot for row, slot in enumerate(given) if self._names_a_slot(slot)}
        for row, slot in slots.items():
            _check_bound(f"{name}[{row}]", slot, self.slots)
        if distinct:
            _check_races({}, slots.items(), name)
        return slots

    def touched(self, read: Tensor | None, *written: Tensor | None) -> Iterator[set[int]]:
        """The slots that live rows read, and then those that they name in each of the other tensors."""
        rows = self.slots_of("read_indices", read)
        yield set(rows.values())
        for indices in written:
            yield set() if indices is None else set(filter(self._names_a_slot, indices[list(rows)].flatten().tolist()))

    @staticmethod
    def _check_lengths(edges: Sequence[int], depth: int, rows: Iterable[int]) -> None:
        for row in rows:
            if (length := edges[row + 1] - edges[row]) > depth:
                raise ValueError(
                    f"cu_seqlens gives row {row} {length} tokens; the limit is the journal's depth, {depth}"
                )

    def _snapshot_stores(
        self,
        rows: Iterable[int],
        writers: dict[int, int],
        edges: list[int] | None,
        snapshots: Tensor,
        positions: Tensor | None,
        *,
        strict: bool,
    ) -> list[tuple[int, int]]:
        """The row and the slot of each snapshot that is stored."""
        slots = snapshots.tolist()
        places = [range(1, snapshots.shape[1] + 1)] * self.rows if positions is None else positions.tolist()
        stored: dict[tuple[int, int], int] = {}
        for row in rows:
            length = self.tokens if edges is None else edges[row + 1] - edges[row]
            if self.snapshot_slots is None and row in writers:
                stored[row, writers[row]] = length
            for j, (slot, position) in enumerate(zip(slots[row], places[row], strict=True)):
                if not self._names_a_slot(slot):
                    continue
                limit = self.slots if self.snapshot_slots is None else self.snapshot_slots
                _check_bound(f"snapshots.indices[{row}, {j}]", slot, limit)
                if 0 <= position <= length:
                    if stored.setdefault((row, slot), position) != position and strict:
                        raise ValueError(f"snapshots has row {row} write slot {slot} twice; it needs one writer")
                elif strict and positions is not None:
                    raise ValueError(
                        f"snapshots.positions[{row}, {j}] is {position}; it needs to be from 0 to {length}"
                    )
        return list(stored)

    def _names_a_slot(self, index: int) -> bool:
        return index >= 0 and index != self.null_slot

    def _check_edges(self, edges: Sequence[int]) -> None:
        for position, (low, edge) in enumerate(itertools.pairwise([0, *edges])):
            if not low <= edge <= self.tokens:
                raise ValueError(f"cu_seqlens[{position}] is {edge}; it needs to be from {low} to {self.tokens} tokens")


def _check_bound(label: str, slot: int, slots: int) -> None:
    if slot >= slots:
        raise ValueError(f"{label} is {slot}; it needs to be below the pool's {slots} slots")


def _check_races(readers: dict[int, int], writers: Iterable[tuple[int, int]], name: str) -> None:
    writer_of: dict[int, int] = {}
    for row, slot in writers:
        if writer_of.setdefault(slot, row) != row:
            raise ValueError(f"{name} has rows {writer_of[slot]} and {row} both write slot {slot}; it needs one writer")
    for row, slot in readers.items():
        if writer_of.get(slot, row) != row:
            raise ValueError(f"{name} has row {writer_of[slot]} write slot {slot} while row {row} reads it")
