"""The WY form's (I + L)^-1, by substitution in f32. Sixteen lanes each take a row of P to M, and sixteen a row of T."""

from __future__ import annotations

import functools
import math

from deltawave.compiler.control import pin, wave_barrier
from deltawave.compiler.ir import F32
from deltawave.compiler.maths import fma
from deltawave.compiler.matrix import SIDE, FragmentLayout
from deltawave.compiler.shared_tile import RUN, block_row
from deltawave.compiler.tensor import Tensor
from deltawave.compiler.values import Value, concat, constant, select
from deltawave.kernels.layer import gate
from deltawave.kernels.layer.chunk import Chunk
from deltawave.kernels.layer.recurrence import Step
from deltawave.kernels.layer.signature import MAX_STRENGTH
from deltawave.kernels.prefill.gpu.pairs import Pairs
from deltawave.kernels.prefill.gpu.stage import Stage
from deltawave.kernels.prefill.spec import CHUNK, PADDED, ChunkSpec

_LEAST_SQUARED_LENGTH = 2.0**-20
"""A shorter q or k has too few digits in f16."""
_MAX_CANCELLATION = {"gdn": 3.0, "kda": 2.0}
"""How much smaller q . k may be than for random directions. The output shrinks with it, but S's rounding does not.
KDA also rounds its decayed q."""


def spread(spec: ChunkSpec, layout: FragmentLayout, wave: Value, pairs: Pairs) -> Tensor:
    """Lay the tile out in shared memory, where a lane can take a row or a column. The diagonals take its padding."""
    matrix = Tensor.shared("matrices", F32, spec.tile.producers, SIDE, PADDED)[wave]
    for i, row in enumerate(pairs.across.split(layout.columns)):
        matrix[layout.row + i].starting_at(layout.column).store(row)
        has_diagonal = layout.row // layout.columns == layout.column // layout.columns
        matrix[layout.row + i].starting_at(SIDE).store(concat([pairs.kk[i], pairs.qq[i]]), mask=has_diagonal)
    wave_barrier()
    return matrix


def solve(
    spec: ChunkSpec,
    layout: FragmentLayout,
    wave: Value,
    chunk: Chunk,
    gates: list[Value],
    matrix: Tensor,
    stage: Stage,
) -> Value:
    """`gates` has `b` of this lane's token, then what a GDN decay takes.

    The result is the token's margin. Single operands serve a head whose margins sum to zero or more.
    """
    writes, decays = (Tensor.shared(name, F32, spec.tile.producers, CHUNK)[wave] for name in ("writes", "decays"))
    token, team, is_gdn = layout.lane % CHUNK, layout.lane // CHUNK, spec.request.kind == "gdn"
    takes_p, takes_l = team == 0, team == 1
    row = select(takes_p, matrix[token].load(SIDE), matrix.transposed[token].load(SIDE))
    qk, (kk, qq) = matrix[token, token].load(), matrix[token].starting_at(SIDE).load(2)
    step = Step.of(chunk[token], qq, kk, constant(0.0, F32), gates[0])
    write = select(chunk.has(token), step.write_scale, 0.0)
    # Pairs take one of these from their earlier token, and L the other from its later one. In reverse, beta moves.
    earlier, later = write, step.key_scale
    if spec.scan == "reverse":
        earlier, later = select(chunk.has(token), later, 0.0), earlier
    writes[token].store(earlier, mask=takes_p)
    if is_gdn:
        decays[token].store(select(chunk.has(token), gate.decay_of(chunk[token], *gates[1:]), 1.0), mask=takes_p)
    wave_barrier()

    if spec.registers.min_waves:  # Registers are short, so the writes leave theirs before the decays come.
        row = pin(row * writes.load(CHUNK))
    scale, to_end = select(takes_p, step.output_scale, later), constant(1.0, F32)
    own = pin(token)  # Or the 32 numbers that follow from it would hold registers from chunk to chunk.
    unit = concat(select(own == j, 1.0, 0.0) for j in range(CHUNK))
    if is_gdn:
        all_decays = decays.load(CHUNK)
        between, to_end = _decay_products(unit, all_decays)
        stage.decay.store(all_decays[0] * to_end, mask=layout.lane == 0)
        stage.scales[team % 2, token].store(scale * between[0] * all_decays[0], mask=team < 2)
    else:
        between = concat(select(own >= j, 1.0, 0.0) for j in range(CHUNK))
        stage.scales[team % 2, token].store(scale, mask=team < 2)
    row = (row if spec.registers.min_waves else row * writes.load(CHUNK)) * between * scale
    matrix[token].store(row, mask=takes_l)
    wave_barrier()

    # x (I + L) = p, from the last column to the first. Every lane reads the same row of L.
    if spec.scan == "forward":
        stage.scales[2, token].store(earlier * to_end, mask=takes_l)
    x = list(select(takes_p, row, unit if spec.scan == "forward" else unit * (earlier * to_end)))
    for i in range(SIDE - 1, 0, -1):
        l_row = matrix[i].load(math.ceil(i / 4) * 4)
        x[:i] = [fma(-x[i], l_row[j], x[j]) for j in range(i)]
        if i in (12, 8):  # Or all of L would be read first, into 120 registers.
            x[:i] = pin(concat(x[:i]))
    for run, value in enumerate(block_row(x).split(RUN)):
        stage.solved.run(1 - team % 2, token, 0, run).store(value, mask=team < 2)

    return select(chunk.has(token), _margin(spec, step, write, (qk, kk, qq), x), 0.0)


def _margin(spec: ChunkSpec, step: Step, write: Value, own: tuple[Value, ...], solved: list[Value]) -> Value:
    """Negative if the token's q . k is small, and infinitely so if single operands cannot take the token at all."""
    qk, kk, qq = own
    strength = write * step.key_scale * kk
    is_unfit = (strength < 0.0) | (strength > MAX_STRENGTH)
    if spec.request.kind == "kda":
        overflowed = ~(abs(functools.reduce(Value.__add__, solved)) < math.inf)
        short = [(length > 0.0) & (length < _LEAST_SQUARED_LENGTH) for length in (qq, kk)]
        is_unfit = is_unfit | overflowed | short[0] | short[1]
    scales, slack = step.output_scale * step.key_scale, _MAX_CANCELLATION[spec.request.kind]
    alignment = (qk * qk * (spec.request.key_dim * slack**2) - qq * kk) * scales * scales
    return select(is_unfit, -math.inf, alignment)


def _decay_products(unit: Value, decays: Value) -> tuple[Value, Value]:
    """With `unit` marking the token i: d(i, j) for each j, which is zero past i; and d(15, i)."""
    between, to_end = [unit[CHUNK - 1]], unit[0]
    for j in range(1, CHUNK):
        between.insert(0, fma(between[0], decays[CHUNK - j], unit[CHUNK - 1 - j]))
        to_end = fma(to_end, decays[j], unit[j])
    return concat(between), to_end
