"""With the operand `redo`, a call has two chunked kernels.

The one with single operands checks each head, and leaves alone the state of those that need split operands; the other
takes just those. It also takes every row of one chunk, since so few outputs may all cancel against the starting state,
which no check sees.
"""

from __future__ import annotations

from deltawave.compiler.ir import I32
from deltawave.compiler.values import Mask, Value, as_value, constant, select
from deltawave.kernels.layer.arguments import Arguments
from deltawave.kernels.layer.rows import Row
from deltawave.kernels.prefill.spec import CHUNK


def is_short(row: Row) -> Value:
    return as_value(row.stop_token, I32) - row.first_token <= CHUNK


def decide(args: Arguments, number: Value, margin: Value, speaks: Mask) -> Value:
    """Record whether the first kernel's results for a head of a row stand, and return it."""
    args["redo"][number].store(select(margin >= 0.0, constant(0, I32), 1), mask=speaks)
    return margin >= 0.0


def is_due(row: Row, number: Value) -> Value:
    is_marked = row.args["redo"][number].load(mask=~is_short(row) & row.live) > 0
    return is_marked | is_short(row) & row.live
