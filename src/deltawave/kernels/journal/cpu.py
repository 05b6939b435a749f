"""The journal on the CPU. A task takes a whole key head, so it shares no key and no conv state."""

from __future__ import annotations

import functools
import math
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace

from deltawave.compiler.control import Cell, group_id, loop, when
from deltawave.compiler.ir import F32, I32, Kernel
from deltawave.compiler.maths import fma, sums
from deltawave.compiler.targets import Target
from deltawave.compiler.tensor import Tensor
from deltawave.compiler.trace import Trace
from deltawave.compiler.values import Index, Value, as_value, constant, select
from deltawave.kernels.decode.cpu.staging import Staged, fill_outputs, store_outputs
from deltawave.kernels.decode.cpu.state_pass import StatePass
from deltawave.kernels.journal.records import HeadRecords, length_of, locate_journalled_row
from deltawave.kernels.layer.arguments import Head, LayerArguments
from deltawave.kernels.layer.conv import Filter, first_channel, slide
from deltawave.kernels.layer.rows import Row
from deltawave.kernels.layer.signature import LayerSignature
from deltawave.kernels.vectors import vector_width

_STRIP = 128
"""The most columns whose decayed keys are on the stack at once."""
_SUMS_IN_REGISTERS = 8
_GOLDEN = -0x61C88647
"""2^32 over the golden ratio, whose multiples spread evenly."""


@functools.cache
def decode_kernel(signature: LayerSignature, target: Target) -> Kernel:
    request = signature.request
    with Trace(target) as trace, _key_head(signature) as (first_head, row, count):
        length = length_of(row)
        folds = count + length > signature.depth
        with when(folds):
            fold(first_head, row, count)
        kept = select(folds, 0, count)
        with loop(0, length) as done:
            current = replace(first_head, token=row.first_token + done)
            staged = _Recorded(current, row, kept, as_value(done, I32))
            for head, records in _each_member(current, row):
                staged.load_head(head, 0, request.value_dim)
                staged.replay(records)
                _Read(
                    staged, records.state, records.state, request.value_dim, False, records.updates[kept + done]
                ).run()
                store_outputs(head, staged.values, 0, request.value_dim)
        for _, records in _each_member(first_head, row):
            records.set_cursor(kept + length, length)
    return trace.finish(f"{request.kind}_journal")


@contextmanager
def _key_head(signature: LayerSignature) -> Iterator[tuple[Head, Row, Value]]:
    """The task's first value head, its row and its count of records, if the row is live."""
    args, heads = LayerArguments(signature), signature.request.key_heads
    row, _ = locate_journalled_row(args, group_id() // heads)
    row = replace(row, read=row.write)
    head = Head(args, row.number, 0, group_id() % heads, 0)
    fill_outputs(head, row, signature.request.group)
    with when(row.live):
        yield head, replace(row, live=True), HeadRecords(head, row).count()


def _each_member(first_head: Head, row: Row) -> Iterator[tuple[Head, HeadRecords]]:
    with loop(0, first_head.args.request.group) as member:
        head = replace(first_head, member=member)
        yield head, HeadRecords(head, row)


def _each_run(size: int) -> Iterator[tuple[Index, int]]:
    with loop(0, size, vector_width(size)) as start:
        yield start, vector_width(size)


def _decay(head: Head, records: HeadRecords, record: Index, start: Index, width: int) -> Value:
    is_kda = head.args.request.kind == "kda"
    return records.decays[record].starting_at(start).load(width) if is_kda else records.decays[record].load()


def _rounded(decay: list[Value], entropy: Value, record: Value) -> Value:
    """A record has no room for a low half, so that decides the odds of rounding up or down, and errors cancel."""
    high, *low = decay
    if not low:
        return high
    noise = ((entropy.bitcast(I32) + record) * _GOLDEN).to(F32) * 2.0**-56  # Within half of f32's spacing below 1.
    return high + select(low[0] == 0.0, 0.0, low[0] + noise)


class _Recorded(Staged):
    """A token that follows `kept` records of earlier calls and `done` of its own call's. It writes the next."""

    def __init__(self, head: Head, row: Row, kept: Value, done: Value) -> None:
        self._head, self._kept, self._done, self._records = head, kept, done, HeadRecords(head, row)
        super().__init__(head, row)
        self.of_records = [Tensor.shared(name, F32, self.request.value_dim) for name in ("records_k", "records_q")]
        for start, width in _each_run(self.request.key_dim):
            self._records.keys[kept + done].starting_at(start).store(self.k.starting_at(start).load(width))

    def replay(self, records: HeadRecords) -> None:
        """Walk k and q back through the records to the pool's state, and sum what each adds to their products."""
        request, count, vectors = self.request, self._kept + self._done, (self.decayed_k, self.decayed_q)
        for start, width in _each_run(request.decays):
            records.decays[count].starting_at(start).store(_rounded(self.decay(start, width), self.step.k_dot_q, count))
        for start, width in _each_run(request.value_dim):
            for total in self.of_records:
                total.starting_at(start).store(constant(0.0, F32, width))
        with loop(0, count) as back:
            record = count - 1 - back
            terms = [Cell(constant(0.0, F32, vector_width(request.key_dim))) for _ in vectors]
            for start, width in _each_run(request.key_dim):
                key = records.keys[record].starting_at(start).load(width).to(F32)
                for term, vector in zip(terms, vectors, strict=True):
                    x = vector.starting_at(start).load(width)
                    term.set(fma(key, x, term.get()))
                    vector.starting_at(start).store(x * _decay(self._head, records, record, start, width))
            products = sums([term.get() for term in terms])
            for start, width in _each_run(request.value_dim):
                u = records.updates[record].starting_at(start).load(width)
                for total, product in zip(self.of_records, products, strict=True):
                    total.starting_at(start).store(fma(u, product, total.starting_at(start).load(width)))

    def _take_input(self, head: Head, name: str, start: Index, width: int) -> Value:
        if not self.request.conv:
            return super()._take_input(head, name, start, width)

        def earlier(back: int, exists: Value | bool) -> Value:
            return (
                replace(head, token=as_value(head.token - back, I32))[name]
                .starting_at(start)
                .load(width, mask=exists)
                .to(F32)
            )

        channel, x = first_channel(head, name) + start, earlier(0, True)
        past = slide(self._records.conv_state(self._kept, channel, width), self._done, earlier)
        self._records.conv_input(self._kept + self._done, channel).store(x)
        return Filter(head.args, channel, width, True)([*past, x])


@dataclass(frozen=True)
class _Read(StatePass):
    """The sweep's first pass alone. Its updates go into a record."""

    staged: _Recorded
    record: Tensor

    def _solve(self, first: Index, f_k: Value, f_q: Value) -> Value:
        more_k, more_q = (total.starting_at(first).load(f_k.width) for total in self.staged.of_records)
        u = super()._solve(first, f_k + more_k, f_q + more_q)
        self.record.starting_at(first).store(u)
        return u


def fold(first_head: Head, row: Row, count: Value) -> None:
    """The first `count` records of a key head, into those of the row's new pools that the kernel has."""
    request = first_head.args.request
    has_state, has_conv_state = (name in first_head.args for name in row.new_pools)

    def fold_conv_state(head: Head, name: str, size: int) -> None:
        for start, width in _each_run(size) if has_conv_state else ():
            records, channel = HeadRecords(head, row), first_channel(head, name) + start
            records.store_conv_state(channel, records.conv_state(count, channel, width))

    for name in "qk":
        fold_conv_state(first_head, name, request.key_dim)
    for head, records in _each_member(first_head, row):
        fold_conv_state(head, "v", request.value_dim)
        if has_state:
            strip = math.gcd(request.key_dim, _STRIP)
            with loop(0, request.key_dim, strip) as first:
                _fold_strip(head, records, row.new_state(head.number), count, first, strip)


def _fold_strip(head: Head, records: HeadRecords, folded: Tensor, count: Value, first: Index, strip: int) -> None:
    request = head.args.request
    keys = Tensor.shared("decayed_keys", F32, head.args.signature.depth, strip)
    whole_decay = [Tensor.shared(name, F32, strip) for name in ("whole_decay", "whole_decay_low")]
    for start, width in _each_run(strip):
        since, since_low = (Cell(constant(x, F32, width)) for x in (1.0, 0.0))
        with loop(0, count) as back:
            record: Index = count - 1 - back
            key = records.keys[record].starting_at(first + start).load(width).to(F32)
            keys[record].starting_at(start).store(key * since.get())
            later, decay = since.get(), _decay(head, records, record, first + start, width)
            since.set(product := later * decay)
            since_low.set(fma(since_low.get(), decay, fma(later, decay, -product)))  # What the products rounded off.
        for half, cell in zip(whole_decay, (since, since_low), strict=True):
            half.starting_at(start).store(cell.get())

    # Vectors lie along the contiguous axis. Of a record's key and update, one lies along them, and the other across.
    by_column, states = request.layout == "dv", [x.transposed.starting_at(first) for x in (records.state, folded)]
    axes = [(records.updates, request.value_dim), (keys, strip)]
    (down, lines), (along, length) = axes[::-1] if by_column else axes
    width = vector_width(length)
    span = math.gcd(length, _SUMS_IN_REGISTERS * width)
    with loop(0, lines) as line, loop(0, length, span) as done:
        changes = [(done + offset, Cell(constant(0.0, F32, width))) for offset in range(0, span, width)]
        with loop(0, count) as record:
            for start, change in changes:
                change.set(fma(down[record, line].load(), along[record].starting_at(start).load(width), change.get()))
        for start, change in changes:
            old, new = ((x if by_column else x.transposed)[line].starting_at(start) for x in states)
            high, low = (x[line].load() if by_column else x.starting_at(start).load(width) for x in whole_decay)
            s = old.load(width).to(F32)
            new.store(fma(s, high, fma(s, low, change.get())))
