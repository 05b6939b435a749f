"""All of a chunk that needs no state, by one wave."""

from __future__ import annotations

from collections.abc import Iterator

from deltawave.compiler.control import when
from deltawave.compiler.matrix import COLUMNS, Place, multiply_split, split
from deltawave.compiler.values import Mask, Value
from deltawave.kernels.chunk import Chunk
from deltawave.kernels.prefill.handoff import Handoff
from deltawave.kernels.prefill.pairs import gdn_pairs, kda_pairs
from deltawave.kernels.prefill.solve import solve
from deltawave.kernels.prefill.spec import CHUNK, ChunkSpec

_RUN = 8
_LINE_BYTES = 128


def prepare(spec: ChunkSpec, place: Place, wave: Value, first_row: Value, chunk: Chunk, handoff: Handoff) -> Value:
    """Fill the handoff. The result says whether this lane saw a token that needs split operands."""
    for token, column, mask in _dealt(spec, place, spec.span, _RUN):
        inside = spec.span * spec.tile.parts == spec.request.value_dim or first_row + column < spec.request.value_dim
        v = chunk[token]["v"].starting_at(first_row + column).load(_RUN, mask=mask & inside)
        handoff.values(token // COLUMNS, token % COLUMNS).starting_at(column).store(v, mask=mask)

    pairs = (gdn_pairs if spec.request.kind == "gdn" else kda_pairs)(spec, place, chunk, handoff)
    solution = solve(spec, place, wave, chunk, pairs, handoff)
    handoff.m.put(0, split(solution.m, spec.pieces))
    t = split(solution.t, 2)
    for number in range(2 * spec.blocks):
        keys = handoff.z.get(number, 1 if spec.is_exact("k") else 2)
        handoff.z.put(number, split(multiply_split(keys, t, place.zeros()), 2))
    return solution.needs_split


def announce(spec: ChunkSpec, place: Place, first_row: Value, chunk: Chunk) -> None:
    """Call a later chunk's inputs into the L2 cache."""
    request = spec.request
    sizes = {"q": request.key_dim, "k": request.key_dim, "v": spec.span, "b": 1}
    sizes["a"] = request.key_dim if request.kind == "kda" else 1
    with when(chunk.start < chunk.stop):
        for name, size in sizes.items():
            for token, column, mask in _dealt(spec, place, size, _LINE_BYTES // chunk.head.args[name].dtype.size):
                part = chunk[token][name]
                if name == "v":
                    column, mask = first_row + column, mask & (first_row + column < request.value_dim)
                (part.starting_at(column) if size > 1 else part).prefetch_line(mask=mask)


def _dealt(spec: ChunkSpec, place: Place, size: int, run: int) -> Iterator[tuple[Value, Value, Mask]]:
    """Deal the runs of a `[token, size]` matrix to the lanes: each one's token and first column."""
    per_token, wave = -(-size // run), spec.target.wave_size
    for first in range(0, CHUNK * per_token, wave):
        number, mask = place.lane + first, first + wave <= CHUNK * per_token or place.lane < CHUNK * per_token - first
        if wave % per_token:
            yield number // per_token, number % per_token * run, mask
        else:  # The same, but with a column that all turns share.
            yield place.lane // per_token + first // per_token, place.lane % per_token * run, mask
