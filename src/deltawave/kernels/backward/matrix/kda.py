"""A KDA head's gradients, from a stretch's products.

Decays differ by channel, so they have to be in the operands. As in prefill's `KdaPairs`, any two chunks lie on opposite
sides of just one cut: that between the stretch's halves, or that between a half's chunks. Pairs across a cut take
matrix products. Those within a chunk are a lane's own work.
"""

from __future__ import annotations

import functools
import itertools
import operator
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

from deltawave.compiler.control import Cell, barrier, loop, schedule_fence, thread_id, wave_barrier, when
from deltawave.compiler.ir import F32
from deltawave.compiler.lanes import distances, lane_sum, swap
from deltawave.compiler.maths import add_dot, fma
from deltawave.compiler.matrix import in_steps, multiply_split, split
from deltawave.compiler.reductions import wave_sum
from deltawave.compiler.tensor import Tensor
from deltawave.compiler.trace import current
from deltawave.compiler.values import Index, Value, concat, constant, select
from deltawave.kernels.backward import slopes
from deltawave.kernels.backward.decays import DecayedGradients, through_decays
from deltawave.kernels.backward.matrix import gates, products
from deltawave.kernels.backward.matrix.checkpoints import STRETCH
from deltawave.kernels.backward.matrix.kda_pairs import KK, QK, Pairs
from deltawave.kernels.backward.matrix.keys import Keys
from deltawave.kernels.backward.matrix.lane import QUARTETS, TILES, Lane, Stretch, as_tiles, columns_of, times
from deltawave.kernels.backward.matrix.loader import Loader
from deltawave.kernels.backward.matrix.memory import Planes
from deltawave.kernels.layer import gate


class _Gradients(NamedTuple):
    """Of a lane's q and beta k, as decayed from the start or to the end of a run of chunks; and of that run's decay."""

    q_from_start: list[Value]
    k_from_start: list[Value]
    k_to_end: list[Value]
    decay: Value


def take_head(lane: Lane, follows: Value, following: Callable[[], Stretch]) -> None:
    loader, keys, pairs, stretch = Loader(lane, follows), Keys(lane.stretch), Pairs(lane), lane.stretch
    given = [(keys.load("q", x), keys.load("k", x), keys.load("a", x), stretch[x]["b"].load()) for x in keys.tokens]
    parameters, betas = _parameters(lane, keys), Tensor.shared("betas", F32, STRETCH)
    loader.open()
    for token, (q, k, a, b) in zip(keys.tokens, given, strict=True):
        beta = gate.beta(stretch.head, b)
        betas[token].store(beta, mask=thread_id() % keys.team.size == 0)
        decays = select(stretch.has(token), gate.decay_of(stretch.head, a, *parameters), 1.0)
        lines = q * keys.keep_scale("q", token, q), k * keys.keep_scale("k", token, k, beta), decays
        for plane, line in enumerate(lines, keys.planes.q):
            for start, run in keys.runs(line):
                keys.planes.line(plane, token).starting_at(start).store(run)
    barrier()

    found = products.multiply(lane, loader, betas)
    pairs.store(lane, found)
    barrier()
    loader.send(following())
    _within_chunk(lane, keys, pairs, _across_chunks(lane, found, pairs, keys.planes))
    loader.announce(following())
    barrier()

    reloaded, head = keys.reload(), stretch[token := thread_id() % STRETCH]
    b = head["b"].load()
    _store_d_a(lane, keys)
    with when((thread_id() < STRETCH) & stretch.has(token)):
        head["d_b"].store(-pairs.diagonal(KK, token) * slopes.beta(head, b))
    keys.finish(reloaded)


def _parameters(lane: Lane, keys: Keys) -> list[Value]:
    args, number = lane.args, lane.stretch.head.number
    return [args["A_log"][number].load(), keys.team.load(args["dt_bias"][number])] if "A_log" in args else []


def _load(planes: Planes, plane: Index, lane: Lane) -> list[Value]:
    return [place.load(lane.layout.rows) for place in planes.places(plane, lane)]


def _across_chunks(lane: Lane, found: products.Products, pairs: Pairs, planes: Planes) -> _Gradients:
    """From the stretch to its halves, and from those to the chunks."""
    spacing, own = lane.layout.column_spacing, functools.reduce(operator.mul, _load(planes, planes.decays, lane))
    with_k = columns_of([-tile for tile in found.state_d_updates])
    d_decay = lane_sum(found.state_d_state, distances(QUARTETS, spacing))
    d = _Gradients(columns_of(found.state_d_outputs), with_k, columns_of(found.d_state_residuals), d_decay)
    partner = swap(own, spacing)
    is_outer = (lane.quartet == 0) | (lane.quartet == QUARTETS - 1)
    d = _cross(lane, pairs, planes, d, 2, swap(own * partner, 2 * spacing), select(is_outer, partner, 1.0))
    wave_barrier()  # Or the decays would wait in registers.
    return _cross(lane, pairs, planes, d, 1, partner, constant(1.0, F32))


def _cross(
    lane: Lane, pairs: Pairs, planes: Planes, d: _Gradients, distance: int, other: Value, between: Value
) -> _Gradients:
    """Halve the runs. `other` is the decay of the cut's other side, and `between` that from this chunk to the cut.

    Tokens before the cut bring k to both products, and those after it bring q to one and k to the other.
    """
    is_later, spacing = (lane.quartet & distance) != 0, lane.layout.column_spacing
    decays = _load(planes, planes.decays, lane)
    from_cut = list(itertools.accumulate(decays, operator.mul, initial=between))[1:]
    to_cut = list(itertools.accumulate(decays[:0:-1], operator.mul, initial=between))[::-1]
    factors = [select(is_later, *both) for both in zip(from_cut, to_cut, strict=True)]
    from_start, d_other, to_end = [], [], d.k_to_end
    for matrix, gradients in ((QK, d.q_from_start), (KK, d.k_from_start)):
        xs = times(_load(planes, select(is_later, planes.q + matrix, planes.k), lane), factors)
        own, idle = _traded(is_later, to_end, gradients)  # So that the product needs no accumulators besides.
        has_more = is_later | (matrix == QK)
        d_other.append(select(has_more, _dot(xs, own), 0.0))
        totals = as_tiles([x * select(has_more, other, 1.0) for x in own])
        schedule_fence()  # Or ptxas would start on the products before the trade has freed their registers.
        found = _multiply([split(tile, 2) for tile in as_tiles(xs)], totals, pairs, matrix, distance)
        to_end, gradients = _traded(is_later, columns_of(found), idle)
        from_start.append(gradients)
    d_own = swap(lane_sum(_total(d_other), distances(distance, spacing)), distance * spacing)
    return _Gradients(from_start[QK], from_start[KK], to_end, fma(other, d.decay, d_own))


def _traded(condition: Value, xs: list[Value], ys: list[Value]) -> tuple[list[Value], list[Value]]:
    both = list(zip(xs, ys, strict=True))
    return [select(condition, y, x) for x, y in both], [select(condition, x, y) for x, y in both]


def _multiply(xs: Sequence[list[Value]], totals: list[Value], pairs: Pairs, matrix: int, distance: int) -> list[Value]:
    for step in in_steps(range(TILES)):
        for down in range(TILES):
            both = [xs[i] for i in step], [pairs.across(matrix, distance, down, i) for i in step]
            left, right = ([concat(half) for half in zip(*tiles, strict=True)] for tiles in both)
            totals[down] = multiply_split(left, right, totals[down])
    return totals


def _within_chunk(lane: Lane, keys: Keys, pairs: Pairs, d: _Gradients) -> None:
    """A lane has the registers for one channel at a time. The log decays' gradients replace the decays."""
    planes, cells = keys.planes, [[Cell(x) for x in each] for each in (*d[:3], [d.decay])]
    with loop(0, lane.layout.rows) as row:
        d_q, d_k, d_to_end, (d_decay,) = ([_pop(cell) for cell in each] for each in cells)
        inputs = (planes.places(plane, lane, row) for plane in (planes.q, planes.k, planes.decays))
        q, k, decays = ([place.load() for place in places] for places in inputs)

        def of_key(j: int) -> tuple[list[Value], list[Value], Value]:
            return pairs.column(QK, j), pairs.column(KK, j)[1:], d_to_end[j]

        *of_keys, d_g = zip(*through_decays(q, k, decays, DecayedGradients(d_q, d_k, d_decay, of_key)), strict=True)
        of_q, of_k = (times(x, lane.scalars(keys.scales[number])) for number, x in enumerate(of_keys))
        keys.add(lane, of_q, of_k, row)
        for place, x in zip(planes.places(planes.decays, lane, row), d_g, strict=True):
            place.store(x)


def _store_d_a(lane: Lane, keys: Keys) -> None:
    stretch, team, parameters = lane.stretch, keys.team, _parameters(lane, keys)
    d_a = [select(stretch.has(x), team.load(keys.planes.line(keys.planes.decays, x)), 0.0) for x in keys.tokens]
    if parameters:
        given = zip(d_a, keys.tokens, strict=True)
        found = [slopes.through_gate(stretch.head, d_g, keys.load("a", token), *parameters) for d_g, token in given]
        d_a, lanes = [x for x, _ in found], current().target.wave_size
        of_bias, of_rate = (gates.terms(lane.args, name, stretch.number, lane.wave) for name in ("dt_bias", "A_log"))
        d_bias = lane_sum(_total(d_a), distances(lanes // team.size, team.size))
        own = of_bias.starting_at(stretch.head.number * lane.request.key_dim)
        team.store(own, d_bias, lane.layout.lane < team.size)
        of_rate[stretch.head.number].store(wave_sum(_total(x for _, x in found)), mask=lane.layout.lane == 0)
    for token, x in zip(keys.tokens, d_a, strict=True):
        team.store(stretch.unclamped("d_a", token), x, stretch.has(token))


def _pop(cell: Cell) -> Value:
    """The first of its one or two elements. The last then takes that place."""
    x = cell.get()
    cell.set(x[-1])
    return x[0]


def _dot(xs: Sequence[Value], ys: Sequence[Value]) -> Value:
    return add_dot(xs[0] * ys[0], xs[1:], ys[1:])


def _total(xs: Iterable[Value]) -> Value:
    return functools.reduce(operator.add, xs)
