"""The chunked kernel: its waves' two roles, and how they take turns."""

from __future__ import annotations

import functools
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace

from deltawave.compiler.control import (
    Cell,
    await_predecessor,
    group_id,
    handover,
    loop,
    release_successor,
    role,
    thread_id,
    wave_id,
    when,
)
from deltawave.compiler.ir import BOOL, F32, I32, Kernel
from deltawave.compiler.lanes import distances, lane_sum
from deltawave.compiler.maths import minimum
from deltawave.compiler.matrix import Place
from deltawave.compiler.tensor import Tensor
from deltawave.compiler.trace import Trace
from deltawave.compiler.values import Index, Value, as_value, constant, select
from deltawave.kernels.arguments import Head, LayerArguments
from deltawave.kernels.chunk import Chunk
from deltawave.kernels.prefill.handoff import Handoff
from deltawave.kernels.prefill.prepare import Preparer
from deltawave.kernels.prefill.scan import Scan
from deltawave.kernels.prefill.spec import CHUNK, ChunkSpec
from deltawave.kernels.request import LayerSignature
from deltawave.kernels.rows import locate_row
from deltawave.kernels.snapshots import Snapshots


@functools.cache
def chunked_kernel(signature: LayerSignature, spec: ChunkSpec) -> Kernel:
    """With the operand `redo`, a call has two of these. The one with single operands marks the heads that turn out to
    need split ones, and leaves their state alone; the other takes just those."""
    with Trace(replace(spec.target, llvm_cpu="sm_90a") if spec.tile.wgmma else spec.target) as trace:
        release_successor()
        await_predecessor()
        group = _Workgroup(LayerArguments(signature), spec)
        group.fill_if_idle()
        with role(group.takes_part & (group.wave >= spec.scanners)):
            group.prepare(group.wave - spec.scanners)
        with role(group.takes_part & (group.wave < spec.scanners)):
            group.scan()
    return trace.finish(f"{spec.request.kind}_prefill_{spec.precision}", threads=spec.threads)


class _Workgroup:
    def __init__(self, args: LayerArguments, spec: ChunkSpec) -> None:
        self.args, self.spec, self.place = args, spec, Place.here()
        self.wave, self.first_row = wave_id(), group_id() % spec.tile.parts * spec.span
        self.snapshots = Snapshots(args, locate_row(args, group_id() // spec.groups_per_row))
        self.row, self.number = self.snapshots.row, group_id() // spec.tile.parts
        self.head = Head.at(args, self.row.number, self.number % spec.request.value_heads)
        self.judges = "redo" in args and spec.precision == "single"
        self.verdicts = Tensor.shared("verdicts", F32, spec.tile.preparers)
        self.redoes = "redo" in args and not self.judges
        self.takes_part = self.row.live
        if self.redoes:
            self.takes_part = args["redo"][self.number].load(mask=self.row.live) > 0
        self.turn = Cell(constant(0, I32))

    def fill_if_idle(self) -> None:
        row, spec, size = self.row, self.spec, self.spec.request.value_dim
        if isinstance(row.live, Value) and not self.redoes:
            stop = minimum(self.first_row + spec.span, size)
            with when(~row.live), loop(row.first_token, row.stop_token) as token:
                with loop(self.first_row + thread_id(), stop, spec.threads) as channel:
                    self.head.over_time("out")[token, channel].store(as_value(row.filler, F32))

    def prepare(self, wave: Value) -> None:
        spec, place = self.spec, self.place
        needs_split = Cell(constant(False, BOOL))
        with self.snapshots.each_segment() as (first, stop), when(as_value(first, I32) < stop):
            preparer = Preparer(spec, place, wave, self.first_row, Chunk(self.head, wave * CHUNK + first, stop))
            with self._each_turn(first, stop) as (start, slots):
                chunk = Chunk(self.head, start + wave * CHUNK, stop)
                with when(chunk.start < stop):
                    seen = preparer.prepare(chunk, Handoff(spec, slots + wave))
                    if self.judges:
                        needs_split.set(needs_split.get() | seen)
                handover(gives_panels=True)
        if self.judges:
            votes = lane_sum(select(needs_split.get(), 1.0, 0.0), distances(2 * CHUNK))
            self.verdicts[wave].store(votes, mask=place.lane.equals(0))
            handover()

    def scan(self) -> None:
        args, spec, row, head, snapshots = self.args, self.spec, self.row, self.head, self.snapshots
        scan = Scan(spec, self.place, self.first_row, self.wave, args["state"][row.read, head.number], row.has_initial_state, head.over_time("out"))
        # A head that is done again must find its starting state.
        withholds = snapshots.overwrite_source if self.judges else False
        with snapshots.each_segment() as (first, stop):
            with self._each_turn(first, stop) as (start, slots):
                handover()
                with loop(0, minimum((stop - start + (CHUNK - 1)) // CHUNK, spec.tile.preparers)) as i:
                    scan.advance(Chunk(head, start + i * CHUNK, stop), Handoff(spec, slots + i))
            for slot in snapshots.each_due():
                scan.store(snapshots.pool("state")[slot, head.number], withholds is False or ~withholds)
        stores = row.stores
        if self.judges:
            handover()
            redo = (functools.reduce(Value.__add__, (self.verdicts[i].load() for i in range(spec.tile.preparers))) > 0.0)
            redo = redo | withholds
            verdict = select(redo, constant(1, I32), 0)
            args["redo"][self.number].store(verdict, mask=thread_id().equals(0) & self.first_row.equals(0))
            stores = ~redo & stores
        scan.store(args.destination("state")[row.write, head.number], stores)

    @contextmanager
    def _each_turn(self, first: Index, stop: Index) -> Iterator[tuple[Value, Value]]:
        """Loop over a segment, a chunk for each preparer at a time: the first token, and the first of their handoffs."""
        preparers = self.spec.tile.preparers
        with loop(first, stop, preparers * CHUNK) as start:
            slots = self.turn.get()
            yield as_value(start, I32), slots
            self.turn.set(preparers - slots)
