"""What a workgroup of the chunked kernel takes on: which tokens, from which state, and where the results go."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import NamedTuple

from deltawave.compiler.control import group_id, thread_id
from deltawave.compiler.ir import BOOL
from deltawave.compiler.values import Index, Mask, Value, as_value, concat, count_argument, select
from deltawave.kernels.layer.arguments import Head, LayerArguments
from deltawave.kernels.layer.chunk import Chunk
from deltawave.kernels.layer.rows import locate_row
from deltawave.kernels.layer.snapshots import RowSnapshots
from deltawave.kernels.prefill.gpu import redo
from deltawave.kernels.prefill.gpu.consumer import Consumer
from deltawave.kernels.prefill.gpu.pieces import PieceOfRow, locate_piece
from deltawave.kernels.prefill.spec import ChunkSpec


class Share(NamedTuple):
    """A workgroup's."""

    args: LayerArguments
    number: Value
    """Of a head, among those of all rows or pieces."""
    part: Value
    """Which of that head's workgroups it is."""

    @property
    def position(self) -> Value:
        return self.number // self.args.request.value_heads


class Job(ABC):
    """Some rows of one head's state, over some tokens of a row."""

    def __init__(self, spec: ChunkSpec, share: Share, snapshots: RowSnapshots, is_mine: Mask = True) -> None:
        self.args, self.spec, self.snapshots, self.row = share.args, spec, snapshots, snapshots.row
        self.head = Head.at(self.args, self.row.number, share.number % spec.request.value_heads)
        self.first_channel, self.is_mine = share.part % spec.parts * spec.span, is_mine
        self.checks = "redo" in self.args and spec.precision == "single" and not spec.is_summary
        self.redoes = "redo" in self.args and spec.precision == "split"
        self.takes_part = as_value(is_mine & self.row.live & (~redo.is_short(self.row) if self.checks else True), BOOL)

    @property
    def tokens(self) -> tuple[Index, Index]:
        return self.snapshots.tokens

    def chunk(self, start: Value, stop: Index) -> Chunk:
        """The one whose turn comes at this token."""
        return Chunk(self.head, start, stop)

    def consumer(self, wave: Value) -> Consumer:
        return Consumer(self.spec, self.first_channel, wave, self.initial)

    def initial(self, row: Value, start: Value, width: int, mask: Mask) -> Value:
        source = self.row.state(self.head.number)[row]
        return source.starting_at(start).load(width, mask=mask & self.row.has_initial_state)

    @abstractmethod
    def finish(self, consumer: Consumer, margin: Value | None) -> None: ...

    @property
    def _speaks(self) -> Value:
        """One thread does, for all the head's workgroups, which come to the same margin."""
        return (thread_id() == 0) & (self.first_channel == 0)


class WholeRow(Job):
    """From its slot to its slot."""

    def __init__(self, spec: ChunkSpec, share: Share, is_mine: Mask = True) -> None:
        super().__init__(spec, share, RowSnapshots(share.args, locate_row(share.args, share.position)), is_mine)
        self._number = share.number
        if self.redoes:
            self.takes_part = redo.is_due(self.row, self._number) & is_mine

    def finish(self, consumer: Consumer, margin: Value | None) -> None:
        stands = True if margin is None else redo.decide(self.args, self._number, margin, self._speaks)
        consumer.store(self.row.new_state(self.head.number), stands & self.row.stores)


class Piece(Job):
    """It ends in the workspace. A row's first starts from the slot."""

    def __init__(self, spec: ChunkSpec, share: Share, piece: PieceOfRow, is_mine: Mask) -> None:
        snapshots = RowSnapshots(share.args, piece.row, (piece.first, piece.stop), takes_any=not spec.is_summary)
        super().__init__(spec, share, snapshots, piece.exists & is_mine)
        self._place = piece.place * spec.request.value_heads + self.head.number
        self._stores: Mask = True

    def finish(self, consumer: Consumer, margin: Value | None) -> None:
        if margin is not None:
            self.args["margins"][self._place].store(margin, mask=self._speaks)
        consumer.store(self.args["summaries"][self._place], self._stores)


class Summary(Piece):
    """What a piece does to any state: `S @ A + B`. B is what becomes of zeros, and A of the identity without v."""

    def initial(self, row: Value, start: Value, width: int, mask: Mask) -> Value:
        diagonal = row - self.spec.request.value_dim
        return concat(select(diagonal == start + i, 1.0, 0.0) for i in range(width))


class LaterPiece(Piece):
    """From the state that the chain has found for the end of the piece before."""

    def __init__(self, spec: ChunkSpec, share: Share) -> None:
        piece = locate_piece(share.args, share.position)
        super().__init__(spec, share, piece, piece.ordinal > 0)
        self._stores = piece.is_last

    def initial(self, row: Value, start: Value, width: int, mask: Mask) -> Value:
        source = self.args["summaries"][self._place - self.spec.request.value_heads, row]
        return source.starting_at(start).load(width, mask=mask)


def row(args: LayerArguments, spec: ChunkSpec) -> Sequence[Job]:
    return [WholeRow(spec, Share(args, *divmod(group_id(), spec.parts)))]


def lead(args: LayerArguments, spec: ChunkSpec) -> Sequence[Job]:
    """The workgroups of A come last, since they are the quickest."""
    part, number = divmod(group_id(), count_argument("piece_heads"))
    piece = locate_piece(args, (share := Share(args, number, part)).position)
    return [
        Piece(spec, share, piece, (piece.ordinal == 0) & (part < spec.parts)),
        Summary(spec.summary, share, piece, (piece.ordinal > 0) & ~piece.is_last),
    ]


def rest(args: LayerArguments, spec: ChunkSpec) -> Sequence[Job]:
    return [LaterPiece(spec, Share(args, *divmod(group_id(), spec.parts)))]
