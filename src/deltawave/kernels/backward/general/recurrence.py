"""The kernel that takes a head's gradients back through the norm, the recurrence, the gate and the l2norm."""

from __future__ import annotations

import functools
import operator
from collections.abc import Iterator
from dataclasses import replace

from deltawave.compiler.control import group_id, loop, pdl_wait, when
from deltawave.compiler.ir import F32, I32, Kernel
from deltawave.compiler.maths import clamp, maximum
from deltawave.compiler.targets import Target
from deltawave.compiler.tensor import Tensor
from deltawave.compiler.trace import Trace
from deltawave.compiler.values import Value, as_value, constant, count_argument, select
from deltawave.kernels.backward.general import sweep, tokens
from deltawave.kernels.backward.general.checkpoints import Checkpoints
from deltawave.kernels.backward.general.reverse import retreat
from deltawave.kernels.backward.general.scratch import CHUNK, SEGMENT, Gradients, Layout
from deltawave.kernels.backward.operands import PARTIALS
from deltawave.kernels.backward.workgroup import each, each_run, threads
from deltawave.kernels.layer.arguments import Head, LayerArguments
from deltawave.kernels.layer.chunk import Chunk
from deltawave.kernels.layer.request import Request
from deltawave.kernels.layer.rows import Row, locate_row
from deltawave.kernels.layer.signature import LayerSignature
from deltawave.kernels.vectors import vector_width


@functools.cache
def recurrence_kernel(signature: LayerSignature, target: Target) -> Kernel:
    """A workgroup takes one head after another, so that the scratch does not grow with the rows."""
    heads = signature.request.value_heads
    with Trace(target) as trace:
        args = LayerArguments(signature)
        pdl_wait()
        workgroups, left = count_argument("workgroups"), count_argument("rows") * heads - group_id()
        with loop(0, (left + workgroups - 1).unsigned // workgroups) as turn:
            number, head = divmod((group_id() + turn * workgroups).unsigned, heads)
            position = number + int(signature.tokens == "ragged")
            row = replace(locate_row(args, position), live=True)
            checkpoints = Checkpoints(args, position, row, head)
            _take_head(Head.at(args, number, head), row, checkpoints, Layout(signature.request, target))
    return trace.finish(f"{signature.request.kind}_backward", threads=threads(target))


def _take_head(head: Head, row: Row, checkpoints: Checkpoints, layout: Layout) -> None:
    args, request = head.args, head.args.request
    memory, stop = args["scratch"].starting_at(group_id() * layout.size), as_value(row.stop_token, I32)
    d, factors = layout.gradients(memory), functools.partial(layout.factors, memory)

    def callers(name: str) -> Tensor | None:
        return args[name][row.number, head.number].transposed if name in args else None

    _copy_state(request, callers("source"), checkpoints.states[0])
    _copy_state(request, callers("d_state"), d.state)
    for _, size, terms in _weights(args, d):
        for start, width in each_run(size):
            with loop(0, CHUNK) as i:
                terms[i].starting_at(start).store(constant(0.0, F32, width))

    # One loop goes out and back, so that the forward sweep is compiled once.
    last = maximum(stop - row.first_token - 1, 0).unsigned // SEGMENT
    with loop(0, 2 * last + 1) as step:
        segment, returning = last - abs(last - step), last <= step
        first = segment * SEGMENT + row.first_token
        count = (clamp(stop - first, 0, SEGMENT) + (CHUNK - 1)).unsigned // CHUNK
        _copy_state(request, checkpoints.states[segment], factors(0).state)
        with loop(0, count) as i:
            x = checkpoints.with_residuals(factors(select(returning, i, 0)), segment, i)
            solves = step <= last if checkpoints.has_residuals else True  # Kept, they need solving only the first time.
            sweep.prepare(Chunk(head, first + i * CHUNK, stop), row, x, solves)
            with when(solves):
                sweep.solve(request, x)
            if isinstance(solves, Value):
                with when(~solves):
                    sweep.update_from_residuals(request, x)
            if request.norm:
                with when(returning):
                    sweep.read_out(request, x)
            with when(~returning | (i + 1 < count)):
                sweep.advance(request, x, factors(select(returning, i + 1, 0)).state)
        with when(~returning):
            _copy_state(request, factors(0).state, checkpoints.states[segment + 1])
        with loop(0, select(returning, count, 0)) as done:
            chunk, x = Chunk(head, first + (count - 1 - done) * CHUNK, stop), factors(count - 1 - done)
            x = checkpoints.with_residuals(x, segment, count - 1 - done)
            tokens.take_gradients(chunk, x, d)
            retreat(request, x, d)
            tokens.give_gradients(chunk, x, d)

    if (d_source := callers("d_source")) is not None:
        _copy_state(request, d.state, d_source)
    for name, size, terms in _weights(args, d):
        partial = replace(args[PARTIALS[name]], strides=(size, 1))[row.number * request.value_heads + head.number]
        for start, width in each_run(size):
            partial.starting_at(start).store(functools.reduce(operator.add, sweep.load_runs(terms, start, width)))


def _weights(args: LayerArguments, d: Gradients) -> Iterator[tuple[str, int, Tensor]]:
    sizes = {"A_log": 1, "dt_bias": args.request.decays, "norm_weight": args.request.value_dim}
    return ((name, size, getattr(d, name)) for name, size in sizes.items() if name in args)


def _copy_state(request: Request, source: Tensor | None, destination: Tensor) -> None:
    """Both are `[DK, DV]`. None stands for zeros."""
    width = vector_width(request.value_dim)
    across = request.value_dim // width
    for number in each(request.key_dim * across):
        channel, start = number // across, number % across * width
        x = constant(0.0, F32, width) if source is None else source[channel].starting_at(start).load(width)
        destination[channel].starting_at(start).store(x.to(F32))
