"""(I + L)^-1, by substitution in f32. Sixteen lanes each take a row of P to M, and sixteen a row of T."""

from __future__ import annotations

import functools
import math

from deltawave.compiler.control import wave_barrier
from deltawave.compiler.ir import F32
from deltawave.compiler.maths import fma
from deltawave.compiler.matrix import COLUMNS, SIDE, Place, split
from deltawave.compiler.panel import RUN
from deltawave.compiler.tensor import Tensor
from deltawave.compiler.values import Value, concat, constant, select
from deltawave.kernels import gate
from deltawave.kernels.chunk import Chunk
from deltawave.kernels.prefill.handoff import Handoff
from deltawave.kernels.prefill.pairs import Pairs
from deltawave.kernels.prefill.spec import CHUNK, MAX_STRENGTH, PADDED, ChunkSpec
from deltawave.kernels.recurrence import Step

_LEAST_SQUARED_LENGTH = 2.0**-20
"""A shorter q or k has too few digits in f16."""


def spread(spec: ChunkSpec, place: Place, wave: Value, pairs: Pairs) -> Tensor:
    """Lay the tiles out in shared memory, where a lane can take a whole row."""
    matrices = Tensor.shared("matrices", F32, spec.tile.preparers, len(pairs), SIDE, PADDED)[wave]
    for number, tile in enumerate(pairs):
        for i, row in enumerate([] if tile is None else tile.split(COLUMNS)):
            matrices[number, place.row + i].starting_at(place.column).store(row)
    wave_barrier()
    return matrices


def solve(
    spec: ChunkSpec, place: Place, wave: Value, chunk: Chunk, gates: list[Value], matrices: Tensor, handoff: Handoff
) -> Value:
    """`gates` has `b` of this lane's token, then what a GDN decay takes. Returns whether it needs split operands."""
    writes, decays = (Tensor.shared(name, F32, spec.tile.preparers, CHUNK)[wave] for name in ("writes", "decays"))
    token, team, is_gdn = place.lane % CHUNK, place.lane // CHUNK, spec.request.kind == "gdn"
    takes_p, takes_l = team.equals(0), team.equals(1)
    row, kk, qq = matrices[team % 2, token].load(SIDE), *(matrices[n, token, token].load() for n in (1, 2))
    step = Step.of(chunk[token], qq, kk, constant(0.0, F32), gates[0])
    write = select(chunk.has(token), step.write_scale, 0.0)
    writes[token].store(write, mask=takes_p)
    if is_gdn:
        decays[token].store(select(chunk.has(token), gate.decay_of(chunk[token], *gates[1:]), 1.0), mask=takes_p)
    wave_barrier()

    scale, to_end = select(takes_p, step.output_scale, step.key_scale), constant(1.0, F32)
    between = scale
    if is_gdn:
        all_decays = decays.load(CHUNK)
        between, scale, to_end = _decay_products(token, all_decays, scale)
        handoff.decay.store(all_decays[0] * to_end, mask=place.lane.equals(0))
    handoff.scales[team % 2, token].store(scale, mask=team < 2)
    row = row * writes.load(CHUNK) * between
    matrices[1, token].store(row, mask=takes_l)
    wave_barrier()

    x = [
        select(token.equals(j) & takes_l, write * to_end, select((token >= j) & takes_p, p, 0.0))
        for j, p in enumerate(row)
    ]
    for i in range(SIDE - 1, 0, -1):
        l_row = matrices[1, i].load(math.ceil(i / COLUMNS) * COLUMNS)
        x[:i] = [fma(-x[i], l_row[j], x[j]) for j in range(i)]
    pieces = split(concat(x[j] for j in sorted(range(SIDE), key=place.position)), 2)
    for run, value in enumerate(concat(pieces).split(RUN)):
        handoff.solved.store(1 - team % 2, token, 0, run, value, mask=team < 2)

    strength = write * step.key_scale * kk
    needs_split = (strength < 0.0) | (strength > MAX_STRENGTH)
    if not is_gdn:
        overflowed = ~(abs(functools.reduce(Value.__add__, x)) < math.inf)
        short = [(length > 0.0) & (length < _LEAST_SQUARED_LENGTH) for length in (qq, kk)]
        needs_split = needs_split | overflowed | short[0] | short[1]
    return needs_split


def _decay_products(token: Value, decays: Value, scale: Value) -> tuple[Value, Value, Value]:
    """`scale` times d(token, j) for each j; `scale` times d(token, -1); and d(15, token)."""
    between, so_far, to_end = [], scale, constant(1.0, F32)
    for j in reversed(range(CHUNK)):
        between.append(so_far)
        so_far, to_end = select(token >= j, so_far * decays[j], so_far), select(token >= j, to_end, to_end * decays[j])
    return concat(reversed(between)), so_far, to_end
