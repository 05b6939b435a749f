"""The taps after many tokens, and at each snapshot. It is a launch of its own, after all who read the old ones."""

from __future__ import annotations

import functools

from deltawave.compiler.control import await_predecessor, group_id, loop, release_successor, thread_id, when
from deltawave.compiler.ir import I32, Kernel
from deltawave.compiler.targets import Target
from deltawave.compiler.trace import Trace
from deltawave.compiler.values import as_value, select
from deltawave.kernels.arguments import LayerArguments
from deltawave.kernels.conv import History, channel_groups, each_part, store_taps
from deltawave.kernels.request import LayerSignature, Request
from deltawave.kernels.rows import locate_row
from deltawave.kernels.snapshots import Snapshots

_CHANNELS = 256
"""Of a workgroup, one to a thread; or of a task, one after another."""


def taps_groups_per_row(request: Request) -> int:
    return channel_groups(request, _CHANNELS)


@functools.cache
def taps_kernel(signature: LayerSignature, target: Target) -> Kernel:
    groups, threads = taps_groups_per_row(signature.request), _CHANNELS if target.is_gpu else 1
    with Trace(target) as trace:
        args = LayerArguments(signature)
        release_successor()
        await_predecessor()
        snapshots = Snapshots(args, locate_row(args, group_id() // groups))
        row, first = snapshots.row, group_id() % groups * _CHANNELS + (thread_id() if target.is_gpu else 0)
        stop = select(row.stop_token < as_value(row.first_token, I32), row.first_token, as_value(row.stop_token, I32))
        with when(row.live), loop(0, _CHANNELS, threads) as done:
            for name, head, start in each_part(args, row, first + done):
                history = History(head, row, name, start, 1)
                for slot, token in snapshots.each():
                    store_taps(snapshots.pool("taps")[slot].starting_at(history.channel), history.before(token), True)
                taps = args.destination("taps")[row.write].starting_at(history.channel)
                store_taps(taps, history.before(stop), row.stores)
    return trace.finish("prefill_taps", threads=threads)
