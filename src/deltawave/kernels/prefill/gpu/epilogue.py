"""A chunk's output on its way from the stage to memory, by the producer that takes the stage over."""

from __future__ import annotations

from deltawave.compiler.control import Ahead, loop, wave_barrier, when
from deltawave.compiler.ir import I32
from deltawave.compiler.matrix import FragmentLayout
from deltawave.compiler.shared_tile import RUN
from deltawave.compiler.values import Index, Value, as_value, concat
from deltawave.kernels.layer.arguments import Head
from deltawave.kernels.layer.chunk import Chunk
from deltawave.kernels.layer.norm import Team
from deltawave.kernels.prefill.gpu.fetch import runs
from deltawave.kernels.prefill.gpu.stage import Stage
from deltawave.kernels.prefill.spec import CHUNK, ChunkSpec


def emit(spec: ChunkSpec, head: Head, first_channel: Value, stage: Stage) -> None:
    """Write out whatever output the stage has."""
    chunk = Chunk(head, *stage.tokens.load(2))
    with when(chunk.start < chunk.stop):
        if spec.norms:
            _normalise(spec, chunk, stage)
        else:
            places = list(runs(spec, "out", chunk, first_channel))
            outputs = [stage.load("v", x.token, x.column, RUN, x.dtype, x.has_room) for x in places]
            for place, output in zip(places, outputs, strict=True):
                place.memory.store(output, mask=place.exists & place.has_room)
    wave_barrier()


def claim(stage: Stage, chunk: Chunk) -> None:
    """Say whose output the stage will have next."""
    stage.tokens.store(concat([chunk.start, as_value(chunk.stop, I32)]), mask=FragmentLayout.here().lane == 0)


def _normalise(spec: ChunkSpec, chunk: Chunk, stage: Stage) -> None:
    team = Team(chunk.head.args, lane := FragmentLayout.here().lane)
    own, step = lane // team.size, spec.target.wave_size // team.size

    def load_z(first: Index) -> Value:
        return team.load(chunk.unclamped("z", own + first), chunk.has(own + first) & (first < CHUNK), "uncached")

    z, weights = Ahead([load_z(0)]), team.weights()
    with loop(0, CHUNK, step) as first:
        token, (gates,) = own + first, z.replace([load_z(first + step)])
        outputs = concat(stage.load_output(token, start, mask) for start, mask in team.runs)
        team.store(chunk.unclamped("out", token), team.normalised(outputs, gates, weights), chunk.has(token))
