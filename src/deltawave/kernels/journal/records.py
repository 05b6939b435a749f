"""Where a journal keeps things. Nothing is rounded: what is not 32 bits wide has the type that it came in.

keys       slot, Hk, depth, DK        as the recurrence takes them, before the l2norm
updates    slot, Hv, depth, DV        with the l2norm's factor
decays     slot, Hv, depth, DK|1
cursors    slot, Hv, 2                the pending records, and how many of them can be taken back
arrivals   slot, Hk                   see `Tensor.arrive`
inputs     slot, depth, C             the conv's, in the type of its taps, which also wait for the fold
"""

from __future__ import annotations

import math
from dataclasses import replace

from deltawave.compiler.ir import F32, I32
from deltawave.compiler.maths import clamp
from deltawave.compiler.tensor import Tensor
from deltawave.compiler.values import Index, Mask, Value, as_value, concat, select
from deltawave.kernels.arguments import Arguments, Head
from deltawave.kernels.conv import load_taps, slide, store_taps
from deltawave.kernels.rows import Row

MAX_DEPTH = 64
RECORDS = "keys", "updates", "decays", "cursors", "arrivals", "inputs"


class Records:
    """One value head's. The keys, and the conv's inputs for q and k, are shared by all of a key head's."""

    def __init__(self, head: Head, row: Row) -> None:
        args = head.args
        self._args, self._row = args, row
        self.state = args["state"][row.read, head.number]
        self.keys, self.arrivals = (args[name][row.read, head.key_head] for name in ("keys", "arrivals"))
        self.updates, self.decays, self.cursor = (
            args[name][row.read, head.number] for name in ("updates", "decays", "cursors")
        )

    def set_cursor(self, count: Index, revocable: Index, mask: Mask = True) -> None:
        self.cursor.store(concat(as_value(x, I32) for x in (count, revocable)), mask=mask)

    def conv_input(self, record: Index, channel: Index) -> Tensor:
        return self._args["inputs"][self._row.read, record].starting_at(channel)

    def taps(self, count: Value, channel: Index, width: int = 1, mask: Mask = True) -> list[Value]:
        """Adjacent channels' taps as they stand after `count` records."""
        stored = [tap.to(F32) for tap in load_taps(self._args, self._row, channel, width, mask)]
        return slide(
            stored,
            count,
            lambda back, exists: self.conv_input(count - back, channel).load(width, mask=exists & mask).to(F32),
        )

    def store_taps(self, channel: Index, taps: list[Value], mask: Mask = True) -> None:
        store_taps(self._args["taps"][self._row.read].starting_at(channel), taps, mask)


def length_of(row: Row) -> Index:
    length = row.stop_token - row.first_token
    return length if isinstance(length, int) else clamp(length, 0, MAX_DEPTH + 1)


def within_depth(args: Arguments, row: Row) -> Row:
    """The host cannot see how long a ragged row is. One that outgrows the journal touches no slot, and gives NaN."""
    if args.signature.tokens != "ragged":
        return row
    too_long = (as_value(length_of(row), I32) > args.signature.depth) & row.live
    return replace(row, live=~too_long & row.live, filler=select(too_long, math.nan, row.filler))
