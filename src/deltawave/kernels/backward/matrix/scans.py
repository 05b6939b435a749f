"""The two scans, as jobs of prefill's chunked kernel."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import AbstractContextManager
from dataclasses import replace

from deltawave.compiler.control import Ahead, Cell, group_id, when
from deltawave.compiler.ir import BOOL, F32, I32
from deltawave.compiler.maths import dot, maximum
from deltawave.compiler.matrix import in_steps, multiply, split
from deltawave.compiler.reductions import wave_sum
from deltawave.compiler.shared_tile import Product, Strip, Term, left_operands
from deltawave.compiler.values import Index, Mask, Value, as_value, concat, constant, count_argument
from deltawave.kernels.backward.matrix.checkpoints import STRETCH, Checkpoint
from deltawave.kernels.layer.arguments import LayerArguments
from deltawave.kernels.layer.chunk import Chunk
from deltawave.kernels.layer.rows import first_stretch
from deltawave.kernels.prefill.gpu import redo
from deltawave.kernels.prefill.gpu.consumer import Consumer, split_terms
from deltawave.kernels.prefill.gpu.jobs import Job, Share, WholeRow
from deltawave.kernels.prefill.gpu.stage import Stage
from deltawave.kernels.prefill.spec import CHUNK, ChunkSpec

_REVERSED = {"v": "d_raw", "v_low": "d_raw_low", "source": "d_state", "redo": "redo_reverse"}
_MAX_CANCELLATION = 2.5
"""How much smaller dS k may be than for a random k, if dS is to be one bf16 number."""


def forward(args: LayerArguments, spec: ChunkSpec) -> Sequence[Job]:
    return [_Forward(spec, Share(args, *divmod(group_id(), spec.parts)))]


def reverse(args: LayerArguments, spec: ChunkSpec) -> Sequence[Job]:
    return [_Reverse(spec, Share(args.wired(_REVERSED), *divmod(group_id(), spec.parts)))]


def both(args: LayerArguments, spec: ChunkSpec) -> Sequence[Job]:
    """The reverse scan is the slower, so its workgroups come first."""
    head, part = divmod(group_id(), spec.parts)
    turn, number = divmod(head, count_argument("scan_heads"))
    share = Share(args, number, part)
    return [
        _Reverse(replace(spec, scan="reverse"), share._replace(args=args.wired(_REVERSED)), turn == 0),
        _Forward(replace(spec, scan="forward"), share, turn == 1),
    ]


class _Scan(WholeRow):
    def __init__(self, spec: ChunkSpec, share: Share, is_mine: Mask = True) -> None:
        super().__init__(spec, share, is_mine)
        self.first_stretch = first_stretch(self.args, share.position, self.row, STRETCH)

    def initial(self, row: Value, start: Value, width: int, mask: Mask) -> Value:
        return super().initial(row, start, width, mask) if "source" in self.args else constant(0.0, F32, width)

    def finish(self, consumer: Consumer, margin: Value | None) -> None:
        """A head that is done again overwrites all that it left."""
        if margin is not None:
            redo.decide(self.args, self._number, margin, self._speaks)


class _Forward(_Scan):
    def consumer(self, wave: Value) -> Consumer:
        return _ForwardConsumer(self, wave)


class _Reverse(_Scan):
    def chunk(self, start: Value, stop: Index) -> Chunk:
        """Turns past the row's last come to its first chunk."""
        first = self.row.first_token
        last = maximum(as_value(stop - first - 1, I32), 0).unsigned // CHUNK * CHUNK
        return Chunk(self.head, maximum(last - (start - first), 0) + first, stop)

    def consumer(self, wave: Value) -> Consumer:
        return _ReverseConsumer(self, wave)

    def finish(self, consumer: Consumer, margin: Value | None) -> None:
        super().finish(consumer, margin)
        if "d_source" in self.args:
            consumer.store(self.args["d_source"][self.row.number, self.head.number], True)


class _ScanConsumer(Consumer):
    def __init__(self, scan: _Scan, wave: Value) -> None:
        super().__init__(scan.spec, scan.first_channel, wave, scan.initial)
        self._scan = scan

    def _position(self, chunk: Chunk) -> Value:
        return (chunk.start - self._scan.row.first_token).unsigned

    def _checkpoint(self, name: str, chunk: Chunk) -> None:
        checkpoint = Checkpoint(name, chunk.head, self._scan.first_stretch + self._position(chunk) // STRETCH)
        for i, strip in enumerate(self._state):
            for number, tile in enumerate(strip):
                checkpoint.store(self._row + i * self._layout.rows, number, tile, self._inside)

    def _leave(self, name: str, chunk: Chunk, tiles: Sequence[Value]) -> None:
        layout = self._layout
        views = [chunk.onwards(x, layout.column, self._row) for x in (name, f"{name}_low")]
        for j in range(layout.columns):
            for view, half in zip(views, split(concat(tiles)[j :: layout.columns], 2), strict=True):
                view[j].store(half, mask=chunk.has(layout.column + j) & self._inside)


class _ForwardConsumer(_ScanConsumer):
    def advance(self, chunk: Chunk, stage: Stage) -> None:
        with when(self._position(chunk) % STRETCH == 0):
            self._checkpoint("states", chunk)
        super().advance(chunk, stage)

    def _emit(self, chunk: Chunk, stage: Stage, outputs: Value) -> None:
        self._leave("raw", chunk, [outputs])

    def _writing(
        self, chunk: Chunk, stage: Stage, state: list[Strip], updates: Sequence[Value]
    ) -> AbstractContextManager[None]:
        """T lacks beta here, so that its gradient needs no division."""
        self._leave("residuals", chunk, updates)
        return super()._writing(chunk, stage, state, [x * self._scales(stage, 2) for x in updates])


class _ReverseConsumer(_ScanConsumer):
    """Its state is dS, and its values are dO. With the T and M of `solve`, in which beta has moved:

    dU = T^T (d(15, j) k_j) dS^T + M^T dO       dS <- dS d(15, -1) + dO^T (d(i, -1) q_i) - dU^T (d(i, -1) beta_i k_i)
    """

    def __init__(self, scan: _Scan, wave: Value) -> None:
        super().__init__(scan, wave)
        last = scan.chunk(as_value(scan.row.first_token, I32), scan.row.stop_token)
        self._lows = Ahead(self._load_lows(last))
        self._squares, self._cancels = Cell(constant(0.0, F32)), Cell(constant(False, BOOL))

    def advance(self, chunk: Chunk, stage: Stage) -> None:
        spec, halves = self._spec, 2 if self._spec.request.norm else self._spec.halves
        with when((self._position(chunk) % STRETCH == STRETCH - CHUNK) | (chunk.start + CHUNK >= chunk.stop)):
            self._checkpoint("d_states", chunk)
            self._check_cancellation()
        state = self._state
        refinement = self._read_low_halves(stage, state)
        decay, with_keys = stage.decay.load(), self._start_reading(stage, state, spec.keys_to_end, 1, refinement)
        d_outputs = self._values(stage)
        if lows := self._lows.get():
            d_outputs = [x + low.to(F32) for x, low in zip(d_outputs, self._as_tiles(lows), strict=True)]
        terms = [Term(half, 1) for half in left_operands(d_outputs, halves)]
        terms += [Term(half, 0) for half in left_operands([x for (x,) in with_keys.result()], spec.halves)]

        solved = Product(stage.solved, terms, 2, transposed=True)  # By the high halves, and by the low.
        # Only now, since a wait for the last loads would also be one for these.
        self._lows.replace(self._load_lows(replace(chunk, start=chunk.start - CHUNK)))
        self._decay(stage, state, decay)
        scaled = [x * self._scales(stage, 0) for x in d_outputs]
        terms = split_terms(scaled, spec.halves, spec.subtiles_of("q")[: spec.halves])
        d_updates = [high + low for high, low in solved.result()]

        terms += split_terms([x * -self._scales(stage, 1) for x in d_updates], 2, spec.subtiles_of("k"))
        with self._adding(stage, state, terms):
            self._leave("d_updates", chunk, d_updates)
            if spec.precision == "single":
                self._squares.set(self._squares.get() + dot(concat(d_updates), concat(d_updates)))

    def _check_cancellation(self) -> None:
        """Keys that keep to few directions let dS grow in the others. The last stretch's dU tells for the next."""
        if self._spec.precision == "single":
            state = concat(tile for strip in self._state for tile in strip)
            expected = dot(state, state) * (STRETCH / self._spec.request.key_dim)
            self._cancels.set(wave_sum(self._squares.get() * _MAX_CANCELLATION**2 - expected) < 0.0)
            self._squares.set(0.0)

    def _read_low_halves(self, stage: Stage, state: list[Strip]) -> list[Strip]:
        """Their share of dS k, if that cancels. Each wave decides for itself, so this cannot be `wgmma`'s work."""
        if self._spec.precision == "split":
            return []
        totals, subtiles = [Cell(self._layout.zeros()) for _ in state], self._spec.subtiles_of(self._spec.keys_to_end)
        with when(self._cancels.get()):
            for step in in_steps(self._numbers):
                keys = [concat(stage.keys.tile(subtile, n) for n in step) for subtile in subtiles]
                for total, strip in zip(totals, state, strict=True):
                    high, low = (concat(left_operands([strip[n]], 2)[i][0] for n in step) for i in range(2))
                    for x, y in zip((low, high), keys, strict=False):
                        total.set(multiply(x, y, total.get()))
        return [[total.get()] for total in totals]

    def _load_lows(self, chunk: Chunk) -> list[Value]:
        """Those of dO behind a norm, a chunk ahead. Stages have no room for them."""
        if not self._spec.request.norm:
            return []
        layout, exists = self._layout, (chunk.start >= self._scan.row.first_token) & self._inside
        view = chunk.onwards("v_low", layout.column, self._row)
        masks = (chunk.has(layout.column + j) & exists for j in range(layout.columns))
        return [view[j].load(self._height, mask=mask) for j, mask in enumerate(masks)]
