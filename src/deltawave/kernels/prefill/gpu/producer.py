"""All of a chunk that needs no state, by one wave, which first writes out the chunk whose stage it takes over."""

from __future__ import annotations

from deltawave.compiler.control import Ahead, await_copies, loop, wave_barrier, when
from deltawave.compiler.ir import F32, I32
from deltawave.compiler.maths import minimum
from deltawave.compiler.matrix import FragmentLayout, split
from deltawave.compiler.shared_tile import BLOCK
from deltawave.compiler.tensor import Tensor
from deltawave.compiler.values import Index, Value, as_value, select
from deltawave.kernels.layer import gate
from deltawave.kernels.layer.chunk import Chunk
from deltawave.kernels.layer.rows import Row
from deltawave.kernels.prefill.gpu import epilogue
from deltawave.kernels.prefill.gpu.fetch import Fetch
from deltawave.kernels.prefill.gpu.pairs import KdaPairs, Pairs, gdn_pairs, lane_channels, slice_width
from deltawave.kernels.prefill.gpu.prologue import conversions
from deltawave.kernels.prefill.gpu.solve import solve, spread
from deltawave.kernels.prefill.gpu.stage import Stage
from deltawave.kernels.prefill.spec import CHUNK, ChunkSpec


class Producer:
    def __init__(self, spec: ChunkSpec, row: Row, wave: Value, first_channel: Value, first: Chunk) -> None:
        self._spec, self._wave = spec, wave
        self._row, self._first_channel, self._is_kda = row, first_channel, spec.request.kind == "kda"
        self._fetch = Fetch(spec, first_channel, first)
        self._gates = Ahead(self._load_gates(first))
        self._parameters = [] if self._is_kda else gate.load_parameters(first.head)
        self._rate = gate.load_parameters(first.head)[:1] if spec.registers.holds_rate else []
        self._decays = Ahead(self._load_decays(first, self._rows_of_a(first), 0) if self._is_kda else [])

    def prepare(self, chunk: Chunk, following: Chunk, stage: Stage) -> Value:
        """Fill the stage, and send for the inputs of this wave's next chunk. The result is `solve`'s."""
        spec, gates = self._spec, self._gates.replace(self._load_gates(following))
        opens_row = chunk.start == self._row.first_token
        self._take_over(chunk, stage, opens_row)
        pairs = self._decay_keys(chunk, following, stage) if self._is_kda else gdn_pairs(spec, stage, opens_row)
        matrix = spread(spec, FragmentLayout.here(), self._wave, pairs)
        self._fetch.announce(following)  # Only now, so that what waits in registers does not meet the pairs there.
        return solve(spec, FragmentLayout.here(), self._wave, chunk, gates + self._parameters, matrix, stage)

    def _take_over(self, chunk: Chunk, stage: Stage, opens_row: Value) -> None:
        """Move the last chunk's output out of the stage, and this one's inputs in."""
        spec = self._spec
        self._fetch.deliver([name for name in spec.fetched if name != "v"], chunk, stage)
        if spec.rounds_queries and "q" not in spec.converted:
            with when(opens_row):
                self._fetch.deliver(["q_low"], chunk, stage)
        if spec.stages_output:
            epilogue.emit(spec, chunk.head, self._first_channel, stage)
            epilogue.claim(stage, chunk)
        self._fetch.deliver(["v"], chunk, stage)
        pending = conversions(spec, self._row, chunk, self._first_channel)
        conversion = next(pending, None)
        await_copies()
        wave_barrier()
        while ready := conversion:
            conversion = next(pending, None)  # Its loads land while this one runs.
            ready.run(stage)
            wave_barrier()

    def _decay_keys(self, chunk: Chunk, following: Chunk, stage: Stage) -> Pairs:
        """KDA's q and k pass through the registers, a slice at a time, and return with their decays."""
        spec, layout = self._spec, FragmentLayout.here()
        pairs, tokens = KdaPairs(spec, layout), [layout.row + i for i in range(layout.rows)]
        own, width = lane_channels()
        of_a, last = self._rows_of_a(chunk), spec.blocks * BLOCK // slice_width() - 1
        with loop(0, last + 1) as number:
            loaded = self._decays.replace(self._load_decays(chunk, of_a, minimum(as_value(number + 1, I32), last)))
            decays = [gate.decay_of(chunk.head, a, *self._rate, *loaded[layout.rows :]) for a in loaded[: layout.rows]]
            decays = [select(chunk.has(token), decay, 1.0) for token, decay in zip(tokens, decays, strict=True)]
            channel, types = own + number * slice_width(), dict(zip("qk", spec.route.inputs, strict=False))
            inputs = {x: [stage.load(x, t, channel, width, types[x]).to(F32) for t in tokens] for x in spec.keys}
            if F32 in types.values():  # They reach into a neighbour's place.
                wave_barrier()
            runs = pairs.add(inputs, decays)
            stage.decay.starting_at(channel).store(runs.decays[0], mask=layout.row == 0)
            for name, rows in (runs.later | {"w": runs.w}).items():
                halves = [x for x in (name, f"{name}_low") if x in spec.subtiles]
                for token, row in zip(tokens, rows, strict=True):
                    for half, part in zip(halves, split(row, len(halves)), strict=True):
                        stage.store(half, token, channel, part)
        self._decays.replace(self._load_decays(following, self._rows_of_a(following), 0))
        return pairs.finish()

    def _load_gates(self, chunk: Chunk) -> list[Value]:
        return [chunk[FragmentLayout.here().lane % CHUNK][name].load() for name in ("b" if self._is_kda else "ba")]

    def _rows_of_a(self, chunk: Chunk) -> list[Tensor]:
        layout = FragmentLayout.here()
        return [chunk[layout.row + i]["a"].starting_at(lane_channels()[0]).anchored for i in range(layout.rows)]

    def _load_decays(self, chunk: Chunk, rows: list[Tensor], number: Index) -> list[Value]:
        """A slice of a lane's rows of `a`, and then of the gate's parameters."""
        (own, width), done = lane_channels(), number * slice_width()
        channel, mask = self._spec.channel("a", own + done, self._first_channel)
        loaded = [row.starting_at(done).load(width, mask=mask) for row in rows]
        return loaded + gate.load_parameters(chunk.head, channel, width, mask)[len(self._rate) :]
