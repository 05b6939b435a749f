"""How stages pass between producers and consumers. Producers take turns with the chunks, and consumers all take each.

A row has segments, which snapshots end. The last chunk of each may be short.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import TypeAlias

from deltawave.compiler.control import Cell, barrier, handover, loop, thread_id, when
from deltawave.compiler.ir import I32
from deltawave.compiler.maths import minimum
from deltawave.compiler.mbarrier import Mbarriers
from deltawave.compiler.values import Index, Value, as_value, constant, select
from deltawave.kernels.prefill.gpu.stage import Stage
from deltawave.kernels.prefill.spec import CHUNK, ChunkSpec


def _chunks(first: Index, stop: Index) -> Value:
    return as_value(stop - first + (CHUNK - 1), I32).unsigned // CHUNK


class Ring:
    """Chunks take the stages in turn. A stage has one mbarrier that says it is full, and one that says it is empty."""

    def __init__(self, spec: ChunkSpec) -> None:
        self.full, self.empty = Mbarriers("full", spec.stages, 1), Mbarriers("empty", spec.stages, spec.consumers)
        self.finished = Mbarriers("finished", 1, spec.tile.producers)

    def join(self, spec: ChunkSpec, producer: Value | None = None) -> RingTurns:
        """A kernel's jobs have stages of one size, but each fills them in its own way."""
        return RingTurns(self, spec, producer)


class RingTurns:
    """One wave's way round the ring."""

    def __init__(self, ring: Ring, spec: ChunkSpec, producer: Value | None) -> None:
        self._ring, self._spec, self._produces = ring, spec, producer is not None
        self._before, self._done = (ring.empty, ring.full) if self._produces else (ring.full, ring.empty)
        self._stride, first = (1, constant(0, I32)) if producer is None else (spec.tile.producers, producer)
        self._stage, self._skipped = Cell(first), Cell(first)
        """The stage of this wave's next chunk, and how many of the next segment's come before that."""
        self._phase = Cell(constant(-1 if self._produces else 0, I32))

    def first_own(self, first: Index) -> Value:
        """The first token of this wave's first chunk in a segment."""
        return self._skipped.get() * CHUNK + first

    @contextmanager
    def each(self, first: Index, stop: Index) -> Iterator[tuple[Value, Stage]]:
        """Loop over this wave's turns in a segment, with each one's first token."""
        chunks = _chunks(first, stop)
        with loop(self.first_own(first), first + chunks * CHUNK, self._stride * CHUNK) as start:
            number = self._acquire()
            yield as_value(start, I32), Stage(self._spec, number)
            self._done.arrive(number, fills_tiles=self._produces)
        self._skipped.set((self._skipped.get() - chunks) % self._stride)

    def finish(self) -> None:
        """What producers have stored before this, consumers see after it."""
        if self._produces:
            self._ring.finished.arrive(0)
        else:
            self._ring.finished.wait(0, 0)

    @contextmanager
    def leftovers(self) -> Iterator[Stage]:
        """After that, loop over this producer's share of the stages, as the consumers leave them for good."""
        with loop(self._skipped.get(), self._spec.stages, self._stride):
            yield Stage(self._spec, self._acquire())

    def _acquire(self) -> Value:
        """Wait for this wave's next stage, and return its number. The mask tells LLVM that it is small."""
        count, number, phase = self._spec.stages, self._stage.get() & 0xFF, self._phase.get()
        self._before.wait(number, phase)
        wraps = number + self._stride >= count
        self._stage.set(number + select(wraps, self._stride - count, self._stride))
        self._phase.set(phase + wraps.to(I32))
        return number


class Lockstep:
    """Without mbarriers. In each step, every producer fills a stage while the consumers drain those of the last."""

    def join(self, spec: ChunkSpec, producer: Value | None = None) -> LockstepTurns:
        return LockstepTurns(spec, producer)


class LockstepTurns:
    def __init__(self, spec: ChunkSpec, producer: Value | None) -> None:
        self._spec, self._producer, self._step = spec, producer, Cell(constant(0, I32))

    def first_own(self, first: Index) -> Value:
        return as_value(first if self._producer is None else self._producer * CHUNK + first, I32)

    @contextmanager
    def each(self, first: Index, stop: Index) -> Iterator[tuple[Value, Stage]]:
        with loop(first, stop, self._spec.tile.producers * CHUNK) as start:
            if self._producer is None:
                handover()
                with loop(0, minimum(_chunks(start, stop), self._spec.tile.producers)) as i:
                    yield as_value(start + i * CHUNK, I32), self._stage(self._step.get(), i)
            else:
                with when(self.first_own(start) < stop):
                    yield self.first_own(start), self._stage(self._step.get(), self._producer)
                handover()
            self._step.set(self._step.get() + 1)

    def finish(self) -> None:
        handover()

    @contextmanager
    def leftovers(self) -> Iterator[Stage]:
        assert self._producer is not None
        with loop(0, 2) as step:
            yield self._stage(as_value(step, I32), self._producer)

    def _stage(self, step: Value, producer: Index) -> Stage:
        return Stage(self._spec, step.unsigned % 2 * self._spec.tile.producers + producer)


Pipeline: TypeAlias = Ring | Lockstep


def pipeline_for(spec: ChunkSpec) -> Pipeline:
    """The whole workgroup makes it, before it divides into roles."""
    pipeline = Ring(spec) if spec.target.has_mbarriers else Lockstep()
    if spec.stages_output:
        Stage(spec, thread_id()).tokens.store(constant(0, I32, 2), mask=thread_id() < spec.stages)
    if spec.stages_output or spec.target.has_mbarriers:
        barrier()
    return pipeline
