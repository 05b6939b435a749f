"""The conv as a kernel of its own."""

from __future__ import annotations

import functools
import math
from collections.abc import Iterator

from deltawave.compiler.control import group_id, loop, pdl_launch_dependents, pdl_wait, thread_id
from deltawave.compiler.ir import Kernel
from deltawave.compiler.targets import Target
from deltawave.compiler.trace import Trace, current
from deltawave.compiler.values import Index, Mask, Value, select
from deltawave.kernels.layer.arguments import Arguments, Head, LayerArguments
from deltawave.kernels.layer.conv import Window
from deltawave.kernels.layer.rows import locate_row
from deltawave.kernels.layer.signature import LayerSignature, Signature
from deltawave.kernels.vectors import vector_width

THREADS = 128
_CHANNELS_PER_TASK = 2048


def conv_groups_per_row(channels: int, target: Target) -> int:
    return math.ceil(channels / (THREADS if target.is_gpu else _CHANNELS_PER_TASK))


def each_run(channels: int, part: Value) -> Iterator[tuple[Index, int, Mask]]:
    """This part of a row's channels: a thread's one, or a task's loop over vectors. The body is traced once."""
    target = current().target
    if target.is_gpu:
        channel = part * THREADS + thread_id()
        yield channel, 1, channel < channels
        return
    first, is_last = part * _CHANNELS_PER_TASK, part >= conv_groups_per_row(channels, target) - 1
    with loop(first, select(is_last, channels, first + _CHANNELS_PER_TASK), vector_width(channels)) as start:
        yield start, vector_width(channels), True


@functools.cache
def conv_kernel(signature: Signature, channels: int, target: Target) -> Kernel:
    """`out = conv(x)`, both `[row, C]`, and the conv state shifts. A channel has one reader, so nothing can race."""
    groups = conv_groups_per_row(channels, target)
    with Trace(target) as trace:
        args = Arguments(signature)
        pdl_launch_dependents()
        pdl_wait()
        row = locate_row(args, group_id() // groups)
        for start, width, mask in each_run(channels, group_id() % groups):
            x, out = (args[name][row.number].starting_at(start) for name in ("x", "out"))
            window = Window.load(args, row, x, start, width, mask)
            out.store(row.result(window.convolve()), mask=mask)
            window.shift()
    return trace.finish("conv_step", threads=THREADS if target.is_gpu else 1)


@functools.cache
def key_shift_kernel(signature: LayerSignature, target: Target) -> Kernel:
    """Shift q's and k's conv state after a decode whose workgroups shared it. A workgroup takes one key head."""
    request = signature.request
    with Trace(target) as trace:
        args = LayerArguments(signature)
        pdl_launch_dependents()
        pdl_wait()
        row = locate_row(args, group_id() // request.key_heads)
        head = Head(args, row.number, 0, group_id() % request.key_heads, 0)
        channels = [thread_id() + first for first in range(0, request.key_dim, THREADS)]
        windows = [Window.of_head(head, row, name, c, 1, c < request.key_dim) for name in "qk" for c in channels]
        for window in windows:
            window.shift()
    return trace.finish("shift_key_taps", threads=THREADS)
