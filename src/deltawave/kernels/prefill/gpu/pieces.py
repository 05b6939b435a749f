"""A few long rows leave most of a GPU idle, so they may be cut into pieces that run side by side.

The recurrence is affine in the state, so a piece comes to `S @ A + B` whatever its decays. There are four launches:

1. `lead` takes each row's first piece, and beside it finds A and B of those between the first and the last.
2. `chain` applies those in turn, which gives the state at the end of every piece but the last.
3. `rest` takes the later pieces from there.
4. `commit` moves a row's last state into its slot, unless a piece's check has failed.
"""

from __future__ import annotations

import functools
import math
from typing import NamedTuple

from deltawave.compiler.control import Cell, group_id, loop, pdl_launch_dependents, pdl_wait, thread_id, when
from deltawave.compiler.ir import BOOL, F32, I32, Kernel
from deltawave.compiler.maths import minimum
from deltawave.compiler.targets import Target
from deltawave.compiler.tensor import Tensor
from deltawave.compiler.trace import Trace
from deltawave.compiler.values import Index, Value, as_value, constant, count_argument, select
from deltawave.kernels.formula import Formula
from deltawave.kernels.layer.arguments import Arguments, LayerArguments
from deltawave.kernels.layer.request import Request
from deltawave.kernels.layer.rows import Row, first_stretch, locate_row, locate_stretch
from deltawave.kernels.layer.signature import LayerSignature
from deltawave.kernels.layer.snapshots import RowSnapshots
from deltawave.kernels.plan import Scalars, Scratch
from deltawave.kernels.prefill.gpu import redo
from deltawave.kernels.prefill.spec import CHUNK, ChunkSpec

_LEAST_TOKENS = 4 * CHUNK
_ROWS = 8


class PieceOfRow(NamedTuple):
    row: Row
    first: Value
    stop: Value
    exists: Value
    """If not, it lies outside the row."""
    place: Value
    """In the workspace."""
    ordinal: Value
    is_last: Value


def locate_piece(args: Arguments, number: Value) -> PieceOfRow:
    size = count_argument("piece_tokens")
    _, row, start = locate_stretch(args, number, size)
    ordinal, head_start = (start - row.first_token).unsigned // size, count_argument("head_start")
    first, stop = start + select(ordinal > 0, head_start, 0), minimum(start + size + head_start, row.stop_token)
    # An empty row still has a piece, which stores its state.
    exists = (start == row.first_token) | (start > row.first_token) & (first < row.stop_token)
    return PieceOfRow(row, first, stop, exists, _place(args, number), ordinal, stop >= row.stop_token)


def _place(args: Arguments, stretch: Value) -> Value:
    """The idle rows that come with `cu_seqlens` need none."""
    return stretch - int(args.signature.tokens == "ragged")


def count(signature: LayerSignature) -> Formula:
    """Of all rows. Some do not exist."""
    return signature.stretches(Formula.of("piece_tokens"))


def workspace(signature: LayerSignature, *, has_margins: bool) -> dict[str, Scratch]:
    """For each piece of a head: B above A, where B then gives way to the state at the piece's end."""
    heads, size, rows = signature.request.value_heads, signature.request.key_dim, signature.request.value_dim
    places = count(signature) + (-2 if signature.tokens == "ragged" else 0)
    margins = {"margins": Scratch(F32, places, (heads,))} if has_margins else {}
    return {"summaries": Scratch(F32, places, (heads, rows + size, size))} | margins


def scalars(signature: LayerSignature, spec: ChunkSpec, processors: int) -> Scalars:
    """A piece is so long that all the later ones are resident at once.

    A row's first runs beside two rounds of summaries. It has a head start of more tokens, so as to take as long.
    That share of a piece is measured, and is smaller where the summaries repeat the conv.
    """
    share = 1 / 8 if spec.convolves else 5 / 8

    def piece_tokens(rows: int, tokens: int) -> int:
        pieces = processors // (spec.groups * (1 if signature.tokens == "ragged" else max(rows, 1))) + 1 + share
        return max(_LEAST_TOKENS, CHUNK * math.ceil((tokens + CHUNK) / (pieces * CHUNK)))

    def head_start(rows: int, tokens: int) -> int:
        return CHUNK * math.floor(piece_tokens(rows, tokens) * share / CHUNK)

    heads = count(signature) * signature.request.value_heads
    return {"piece_tokens": piece_tokens, "head_start": head_start, "piece_heads": heads}


class PiecesOfHead:
    """Those of one head of a row, which is the `number`th of the call."""

    def __init__(self, args: LayerArguments, number: Value) -> None:
        self._heads, size = args.request.value_heads, count_argument("piece_tokens")
        self.number = number + self._heads * (args.signature.tokens == "ragged")
        """Among the heads of all rows, the idle one before the first included."""
        position, self.head = divmod(self.number, self._heads)
        self.row = row = RowSnapshots(args, locate_row(args, position)).row
        self._first = _place(args, first_stretch(args, position, row, size))
        length = as_value(row.stop_token, I32) - row.first_token - count_argument("head_start")
        self.last = select(length > 0, (length - 1).unsigned // size, 0)

    def place(self, ordinal: Index) -> Value:
        return (self._first + ordinal) * self._heads + self.head


def commit_groups(request: Request) -> int:
    return request.value_heads * request.value_dim // _ROWS


@functools.cache
def commit_kernel(signature: LayerSignature, target: Target) -> Kernel:
    """A thread takes one column of a few rows."""
    size = signature.request.key_dim
    with Trace(target) as trace:
        args = LayerArguments(signature)
        pdl_launch_dependents()
        pdl_wait()
        number, part = divmod(group_id(), args.request.value_dim // _ROWS)
        pieces, checks = PiecesOfHead(args, number), "redo" in args
        row, stands = pieces.row, (thread_id() < size) & pieces.row.stores

        def own(state: Tensor) -> Tensor:
            return state.starting_at(part * _ROWS).transposed[thread_id()]

        with when(as_value(row.live, BOOL) & (~redo.is_short(row) if checks else True)):
            state = own(args["summaries"][pieces.place(pieces.last)]).load(_ROWS, mask=stands)
            if checks:
                margin = Cell(constant(0.0, F32))
                with loop(0, pieces.last + 1) as ordinal:
                    margin.set(margin.get() + args["margins"][pieces.place(ordinal)].load())
                stands &= redo.decide(args, pieces.number, margin.get(), part + thread_id() == 0)
            own(row.new_state(pieces.head)).store(state, mask=stands)
    return trace.finish("prefill_commit", threads=target.wave_size * math.ceil(size / target.wave_size))
