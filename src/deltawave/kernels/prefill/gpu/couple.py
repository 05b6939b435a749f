"""Two chunks as one of 32 tokens, so that GDN's consumers round, decay and await the state half as often.

Both then start from the same state, and the second also needs what the first one writes. With T and M as stages have
them, and the scales left out:

    U1 = T1 R1 - T1 (k1 . k0) T0 R0          O1 = d0 q1 S^T + M1 R1 + (q1 . k0 - M1 (k1 . k0)) T0 R0
"""

from __future__ import annotations

from deltawave.compiler.control import wave_barrier
from deltawave.compiler.matrix import FragmentLayout, multiply_split, split
from deltawave.compiler.shared_tile import RUN, column_runs
from deltawave.compiler.values import Value
from deltawave.kernels.prefill.gpu.stage import Stage
from deltawave.kernels.prefill.spec import CHUNK, ChunkSpec


def couple(spec: ChunkSpec, first: Stage, second: Stage) -> None:
    """Store the factors of R0, and give the second chunk's scales the first one's decay."""
    layout = FragmentLayout.here()
    wave_barrier()

    def keys(stage: Stage, name: str, number: int, as_left: bool) -> list[Value]:
        return [stage.keys.tile(subtile, number, as_left=as_left) for subtile in spec.subtiles_of(name)]

    def operand(tile: Value) -> list[Value]:
        return split(tile.take(layout.hardware_order), 2)

    kk, qk = layout.zeros(), layout.zeros()
    for number in range(2 * spec.blocks):
        kk = multiply_split(keys(first, "k", number, True), keys(second, "k", number, False), kk)
        if "q" in spec.keys:
            qk = multiply_split(keys(second, "q", number, True), keys(first, "k", number, False), qk)
    kk = kk * -layout.in_every_row(second.scales[1].starting_at(layout.column).load(layout.columns))
    qk = qk * layout.in_every_column(second.scales[0].starting_at(layout.row).load(layout.rows))
    first_t = [first.solved.tile(0, half, transposed=True) for half in range(2)]
    for subtile, direct in enumerate([layout.zeros(), qk][: len(spec.keys)]):
        own = [second.solved.tile(subtile, half, as_left=True) for half in range(2)]
        factor = multiply_split(operand(multiply_split(own, operand(kk), direct)), first_t, layout.zeros())
        for i, row in enumerate(factor.split(layout.columns)):
            for (start, columns), far in zip(column_runs(0), column_runs(1), strict=True):
                for at, half in zip((start, far[0]), split(row[columns], 2), strict=True):
                    second.coupling.run(subtile, layout.row + i, 0, at // RUN).starting_at(at % RUN).store(half)
    wave_barrier()
    scale = second.scales[layout.lane // CHUNK, layout.lane % CHUNK]
    scale.store(scale.load() * first.decay.load())
