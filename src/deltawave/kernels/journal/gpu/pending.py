"""A head's records in shared memory, and their fold into the pool."""

from __future__ import annotations

import math

from deltawave.compiler.control import Cell, barrier, loop, when
from deltawave.compiler.ir import F32, I32
from deltawave.compiler.maths import fma
from deltawave.compiler.tensor import Tensor
from deltawave.compiler.values import Index, Mask, Value, as_value, constant
from deltawave.kernels.arguments import Head
from deltawave.kernels.gpu.lanes import Lanes, Run, load_runs
from deltawave.kernels.gpu.state import HeldRows
from deltawave.kernels.journal.records import Records
from deltawave.kernels.journal.spec import JournalSpec
from deltawave.kernels.rows import Row

_RUN = 4


class Pending:
    """The copies may take until `await_copies`."""

    def __init__(self, spec: JournalSpec, head: Head, row: Row, records: Records, count: Value) -> None:
        self._spec, self._head, self._row, self._records = spec, head, row, records
        self._lanes, self._request = Lanes(spec.tiling, part=0), head.args.request
        sizes = spec.record_sizes
        self.keys, self.updates, self._decays = (self._fetch(name, size, count) for name, size in sizes.items())

    def decay(self, record: Index, channel: Run) -> Value:
        if self._request.kind == "gdn":
            return self._decays[record, 0].load()
        return self._decays[record, channel.start].load(mask=channel.mask)

    def append_key(self, record: Index, channel: Run, k: Value, decay: Value, mask: Mask, writes_keys: Mask) -> None:
        """To the journal, and to shared memory if the call may have another block."""
        has_decay = channel.mask if self._request.kind == "kda" else channel.start < 1
        self._records.keys[record, channel.start].store(k, mask=mask & channel.mask & writes_keys)
        self._records.decays[record, channel.start].store(decay, mask=mask & has_decay)
        if self._head.args.signature.tokens != "one":
            self.keys[record, channel.start].store(k, mask=mask & channel.mask)
            self._decays[record, channel.start].store(decay, mask=mask & has_decay)

    def append_update(self, record: Index, channel: Run, u: Value, mask: Mask) -> None:
        self._records.updates[record, channel.start].store(u, mask=mask & channel.mask)
        if self._head.args.signature.tokens != "one":
            self.updates[record, channel.start].store(u, mask=mask & channel.mask)

    def fold(self, count: Value) -> None:
        """Add the first `count` records to the state in the pool. It uses up their keys."""
        tiling, whole_decay = self._spec.tiling, Tensor.shared("whole_decay", F32, self._request.key_dim)
        for channel in self._lanes.channels(self._request.key_dim):
            with when(channel.mask):
                since = Cell(constant(1.0, F32))
                with loop(0, count) as back:
                    key = self.keys[count - 1 - back, channel.start]
                    key.store(key.load() * since.get())
                    since.set(since.get() * self.decay(count - 1 - back, channel._replace(mask=True)))
                whole_decay[channel.start].store(since.get())
        barrier()
        with loop(0, tiling.tile.parts) as part, Lanes(tiling, part).each_pass() as runs:
            columns, every_row = self._lanes.columns, range(tiling.held_rows)
            # The records are summed on their own: the state has time to arrive, and is rounded but once.
            state = HeldRows(self._lanes, self._head, self._row, runs)
            changes = [Cell(constant(0.0, F32, tiling.columns)) for _ in every_row]
            with loop(0, count) as record:
                k = load_runs(self.keys[record], columns)
                for change, u in zip(changes, load_runs(self.updates[record], runs), strict=True):
                    change.set(fma(u, k, change.get()))
            decay = load_runs(whole_decay, columns)
            state.store(every_row, [fma(state[i], decay, changes[i].get()) for i in every_row])

    def _fetch(self, name: str, size: int, count: Value) -> Tensor:
        """Zeros stand in for the records that there is room for, but that do not exist."""
        capacity, run = self._spec.capacity, math.gcd(size, _RUN)
        copy, source = Tensor.shared(f"pending_{name}", F32, capacity, size), getattr(self._records, name)
        for piece in self._lanes.channels(capacity * size // run):
            start = as_value(piece.start, I32) * run
            with when(piece.mask):
                copy.flattened.starting_at(start).copy_from(
                    source.flattened.starting_at(start), run, mask=start < count * size
                )
        return copy
