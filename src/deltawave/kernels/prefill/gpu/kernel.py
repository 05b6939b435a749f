"""The chunked kernel: its producer waves and its consumer waves."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from typing import TypeAlias

from deltawave.compiler import control
from deltawave.compiler.control import Cell, loop, role, thread_id, when
from deltawave.compiler.ir import BOOL, F32, I32, Kernel
from deltawave.compiler.lanes import distances, lane_sum
from deltawave.compiler.maths import minimum
from deltawave.compiler.matrix import FragmentLayout
from deltawave.compiler.tensor import Tensor
from deltawave.compiler.trace import Trace
from deltawave.compiler.values import Value, as_value, constant, select
from deltawave.kernels.layer.arguments import LayerArguments
from deltawave.kernels.layer.signature import LayerSignature
from deltawave.kernels.prefill.gpu import epilogue
from deltawave.kernels.prefill.gpu.jobs import Job
from deltawave.kernels.prefill.gpu.pipeline import Pipeline, pipeline_for
from deltawave.kernels.prefill.gpu.producer import Producer
from deltawave.kernels.prefill.spec import CHUNK, ChunkSpec

Work: TypeAlias = Callable[[LayerArguments, ChunkSpec], Sequence[Job]]
"""The jobs of a launch, of which a workgroup has one at most. The first is that with an output."""


@functools.cache
def chunked_kernel(signature: LayerSignature, spec: ChunkSpec, work: Work) -> Kernel:
    with Trace(spec.target.with_wgmma if spec.tile.wgmma else spec.target) as trace:
        control.pdl_launch_dependents()
        pipeline, wave = pipeline_for(spec), control.wave_id()
        control.pdl_wait()
        jobs = work(LayerArguments(signature), spec)
        if not spec.scan:
            _fill_if_idle(jobs[0])
        for job in jobs:
            with role(job.takes_part & (wave < spec.consumers)), control.fresh_threads(wave):
                _consume(job, pipeline, wave)
            with role(job.takes_part):
                _produce(job, pipeline, wave - spec.consumers)
    name = f"{spec.request.kind}_{'backward' if spec.scan else 'prefill'}_{work.__name__}_{spec.precision}"
    return trace.finish(name, threads=spec.threads, min_waves=spec.registers.min_waves)


def _produce(job: Job, pipeline: Pipeline, wave: Value) -> None:
    spec, margins = job.spec, Cell(constant(0.0, F32))
    turns = pipeline.join(spec, wave)
    with job.snapshots.each_segment() as (first, stop), when(as_value(first, I32) < stop):
        producer = Producer(spec, job.row, wave, job.first_channel, job.chunk(turns.first_own(first), stop))
        with (
            turns.each(first, stop) as (start, stage),
            nullcontext() if spec.registers.holds_addresses else control.fresh_threads(start),
        ):
            margin = producer.prepare(
                job.chunk(start, stop), job.chunk(start + spec.tile.producers * CHUNK, stop), stage
            )
            if job.checks:
                margins.set(margins.get() + margin)
    if job.checks:
        total = lane_sum(margins.get(), distances(2 * CHUNK))
        _margins(spec)[wave].store(total, mask=FragmentLayout.here().lane == 0)
    turns.finish()
    if spec.stages_output:
        with turns.leftovers() as stage:
            epilogue.emit(spec, job.head, job.first_channel, stage)


def _consume(job: Job, pipeline: Pipeline, wave: Value) -> None:
    spec = job.spec
    turns, consumer = pipeline.join(spec), job.consumer(wave)
    # A head that is done again must find its starting state, so a snapshot over that is left to the second kernel.
    skips = job.snapshots.overwrite_source if job.checks else False
    with job.snapshots.each_segment() as (first, stop):
        with when(as_value(first, I32) < stop), turns.each(first, stop) as (start, stage):
            consumer.advance(job.chunk(start, stop), stage)
        for slot in job.snapshots.each_due():
            consumer.store(job.snapshots.state(slot, job.head.number), ~as_value(skips, BOOL))
    turns.finish()
    margin = None
    if job.checks:
        margins = (_margins(spec)[i].load() for i in range(spec.tile.producers))
        margin = select(skips, -math.inf, functools.reduce(Value.__add__, margins))
    job.finish(consumer, margin)


def _fill_if_idle(job: Job) -> None:
    spec, row, out = job.spec, job.row, job.head.over_time("out")
    if isinstance(row.live, Value) and not job.redoes:
        first, stop = job.first_channel + thread_id(), minimum(job.first_channel + spec.span, spec.rows)
        with when(~row.live & job.is_mine), loop(*job.tokens) as t, loop(first, stop, spec.threads) as channel:
            out[t, channel].store(as_value(row.filler, F32))


def _margins(spec: ChunkSpec) -> Tensor:
    return Tensor.shared("wave_margins", F32, spec.tile.producers)
