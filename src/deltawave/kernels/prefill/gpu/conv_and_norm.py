"""The conv and the norm as passes of their own, for a recurrence that does not fuse them. All tokens go at once."""

from __future__ import annotations

import functools
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace

from deltawave.compiler.control import group_id, pdl_launch_dependents, pdl_wait, thread_id, when
from deltawave.compiler.ir import Kernel
from deltawave.compiler.matrix import split
from deltawave.compiler.targets import Target
from deltawave.compiler.trace import Trace
from deltawave.compiler.values import Value
from deltawave.kernels.layer.arguments import Head, LayerArguments
from deltawave.kernels.layer.conv import Filter, History, SlidingFilter, channel_groups, each_part
from deltawave.kernels.layer.norm import Team
from deltawave.kernels.layer.operands import CONVOLVED, LOW_HALF
from deltawave.kernels.layer.request import Request
from deltawave.kernels.layer.rows import Row, locate_stretch
from deltawave.kernels.layer.signature import LayerSignature

STRETCH = 16
"""A workgroup's tokens."""
_THREADS = 128
_CONV_RUN = 4


def conv_groups(request: Request) -> int:
    return channel_groups(request, _THREADS * _CONV_RUN)


@functools.cache
def conv_kernel(signature: LayerSignature, target: Target) -> Kernel:
    """q, k and v to `convolved_q` and its kin. A thread slides along the tokens of a few channels."""
    groups = conv_groups(signature.request)
    with Trace(target) as trace:
        args = LayerArguments(signature)
        with _stretch(args, group_id() // groups) as (row, first):
            for name, head, start in each_part(args, row, (group_id() % groups * _THREADS + thread_id()) * _CONV_RUN):
                history = History(head, row, name, start, _CONV_RUN, needs_conv_state=first == row.first_token)
                convolve, inputs = SlidingFilter(Filter(args, history.channel, _CONV_RUN)), history.before(first)
                masks = [i < row.stop_token - first for i in range(STRETCH)]
                inputs += [history.at(first + i, mask) for i, mask in enumerate(masks)]
                parts = [CONVOLVED[x] for x in (name, LOW_HALF.get(name)) if x and CONVOLVED[x] in args]
                for i, mask in enumerate(masks):
                    value = convolve(inputs[i : i + signature.conv_width])
                    for part, half in zip(parts, split(value, 2) if parts[1:] else [value], strict=True):
                        replace(head, token=first + i)[part].starting_at(start).store(half, mask=mask)
    return trace.finish("prefill_conv", threads=_THREADS)


@functools.cache
def norm_kernel(signature: LayerSignature, target: Target) -> Kernel:
    """`raw` to `out`, which may be one tensor."""
    heads = signature.request.value_heads
    with Trace(target) as trace:
        args = LayerArguments(signature)
        with _stretch(args, group_id() // heads) as (row, first):
            team, results = Team(args, thread_id()), []
            for position in (thread_id() // team.size + done for done in range(0, STRETCH, _THREADS // team.size)):
                head = Head.at(args, row.number, group_id() % heads, first + position)
                exists = position < row.stop_token - first
                normed = team.normalised(team.load(head["raw"], exists), team.load(head["z"], exists), team.weights())
                results.append((head["out"], row.result(normed), exists))
            for result in results:  # Last, since no load would be hoisted past one.
                team.store(*result)
    return trace.finish("prefill_norm", threads=_THREADS)


@contextmanager
def _stretch(args: LayerArguments, number: Value) -> Iterator[tuple[Row, Value]]:
    pdl_launch_dependents()
    pdl_wait()
    _, row, first = locate_stretch(args, number, STRETCH)
    with when((first >= row.first_token) & (first < row.stop_token)):
        yield row, first
