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


def _chunks(first: Index, stop: Index, together: int = 1) -> Value:
    return as_value(stop - first + (together * CHUNK - 1), I32).unsigned // (together * CHUNK) * together


class Ring:
    """Chunks take the stages in turn. A stage has one mbarrier that says it is full, and one that says it is empty."""

    def __init__(self, spec: ChunkSpec) -> None:
        self.spec = spec
        self.full, self.empty = Mbarriers("full", spec.stages, 1), Mbarriers("empty", spec.stages, spec.consumers)
        self.finished = Mbarriers("finished", 1, spec.tile.producers)

    def join(self, producer: Value | None = None) -> RingTurns:
        return RingTurns(self, producer)


class RingTurns:
    """One wave's way round the ring."""

    def __init__(self, ring: Ring, producer: Value | None) -> None:
        self._ring, self._spec, self._produces = ring, ring.spec, producer is not None
        self._before, self._done = (ring.empty, ring.full) if self._produces else (ring.full, ring.empty)
        self._stride, first = (
            (ring.spec.together, constant(0, I32)) if producer is None else (ring.spec.tile.producers, producer)
        )
        self._stage, self._skipped = Cell(first), Cell(first)
        """The stage of this wave's next chunk, and how many of the next segment's come before that."""
        self._phase = Cell(constant(-1 if self._produces else 0, I32))

    def first_own(self, first: Index) -> Value:
        """The first token of this wave's first chunk in a segment."""
        return self._skipped.get() * CHUNK + first

    @contextmanager
    def each(self, first: Index, stop: Index) -> Iterator[tuple[Value, list[Stage]]]:
        """Loop over this wave's turns in a segment, with each one's first token. A couple's second may have none."""
        spec, chunks = self._spec, _chunks(first, stop, self._spec.together)
        with loop(self.first_own(first), first + chunks * CHUNK, self._stride * CHUNK) as start:
            self._acquire()
            numbers = [self._number + i for i in range(1 if self._produces else spec.together)]
            yield as_value(start, I32), [Stage(spec, number) for number in numbers]
            with when(self._number % 2 == 1 if self._produces and spec.tile.coupled else True):
                for number in numbers:
                    self._done.arrive(number, fills_tiles=self._produces)
        self._skipped.set((self._skipped.get() - chunks) % self._stride)

    @contextmanager
    def first_of_couple(self) -> Iterator[Stage]:
        """At the end of a producer's turn. One that has a couple's first stage hands it to the one with the second."""
        with when(self._number % 2 == 0):
            self._done.arrive(self._number, fills_tiles=True)
        with when(self._number % 2 == 1):
            self._done.wait(self._number - 1, self._round + 1)
            yield Stage(self._spec, self._number - 1)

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
            self._acquire()
            yield Stage(self._spec, self._number)

    def _acquire(self) -> None:
        count, last = self._spec.stages, 0 if self._produces else self._spec.together - 1
        self._number, self._round = self._stage.get() & (0xFF - last), self._phase.get()
        self._before.wait(self._number + last, self._round)
        wraps = self._number + self._stride >= count
        self._stage.set(self._number + select(wraps, self._stride - count, self._stride))
        self._phase.set(self._round + wraps.to(I32))


class Lockstep:
    """Without mbarriers. In each step, every producer fills a stage while the consumers drain those of the last."""

    def __init__(self, spec: ChunkSpec) -> None:
        self._spec = spec

    def join(self, producer: Value | None = None) -> LockstepTurns:
        return LockstepTurns(self._spec, producer)


class LockstepTurns:
    def __init__(self, spec: ChunkSpec, producer: Value | None) -> None:
        self._spec, self._producer, self._step = spec, producer, Cell(constant(0, I32))

    def first_own(self, first: Index) -> Value:
        return as_value(first if self._producer is None else self._producer * CHUNK + first, I32)

    @contextmanager
    def each(self, first: Index, stop: Index) -> Iterator[tuple[Value, list[Stage]]]:
        with loop(first, stop, self._spec.tile.producers * CHUNK) as start:
            if self._producer is None:
                handover()
                with loop(0, minimum(_chunks(start, stop), self._spec.tile.producers)) as i:
                    yield as_value(start + i * CHUNK, I32), [self._stage(self._step.get(), i)]
            else:
                with when(self.first_own(start) < stop):
                    yield self.first_own(start), [self._stage(self._step.get(), self._producer)]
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
    pipeline = Ring(spec) if spec.target.has_mbarriers else Lockstep(spec)
    if spec.stages_output:
        Stage(spec, thread_id()).tokens.store(constant(0, I32, 2), mask=thread_id() < spec.stages)
    if spec.stages_output or spec.target.has_mbarriers:
        barrier()
    return pipeline
