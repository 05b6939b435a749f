"""Checks of what the index tensors hold. On a GPU they synchronise, so there only `validate=True` runs them."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from dataclasses import dataclass

from torch import Tensor


@dataclass(frozen=True)
class IndexRules:
    rows: int
    slots: int
    null_slot: int
    tokens: int = 0

    def check(self, read: Tensor | None, write: Tensor | None, cu_seqlens: Tensor | None, *, races: bool) -> None:
        if cu_seqlens is not None:
            self._check_edges(cu_seqlens.tolist())
        if read is None and write is None:
            return
        reads = list(range(self.rows)) if read is None else read.tolist()
        writes = reads if write is None else write.tolist()
        if races or max(reads + writes, default=-1) >= self.slots:
            live = [row for row, slot in enumerate(reads) if self._names_a_slot(slot)]
            readers = {row: reads[row] for row in live}
            writers = {row: writes[row] for row in live if self._names_a_slot(writes[row])}
            self._check_bounds("read_indices", readers)
            self._check_bounds("write_indices", writers)
            if races:
                _check_races(readers, writers, "read_indices" if write is None else "write_indices")

    def _names_a_slot(self, index: int) -> bool:
        return index >= 0 and index != self.null_slot

    def _check_bounds(self, name: str, slots: dict[int, int]) -> None:
        for row, slot in slots.items():
            if slot >= self.slots:
                raise ValueError(f"{name}[{row}] is {slot}; it needs to be below the pool's {self.slots} slots")

    def _check_edges(self, edges: Sequence[int]) -> None:
        for position, (low, edge) in enumerate(itertools.pairwise([0, *edges])):
            if not low <= edge <= self.tokens:
                raise ValueError(f"cu_seqlens[{position}] is {edge}; it needs to be from {low} to {self.tokens} tokens")


def _check_races(readers: dict[int, int], writers: dict[int, int], name: str) -> None:
    writer_of: dict[int, int] = {}
    for row, slot in writers.items():
        if writer_of.setdefault(slot, row) != row:
            raise ValueError(f"{name} has rows {writer_of[slot]} and {row} both write slot {slot}; it needs one writer")
    for row, slot in readers.items():
        if writer_of.get(slot, row) != row:
            raise ValueError(f"{name} has row {writer_of[slot]} write slot {slot} while row {row} reads it")
