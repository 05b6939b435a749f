"""A GDN head's gradients. There is one decay to a pair of tokens, so the matrices of pairs can take it."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace

from deltawave.compiler.control import barrier, publish_tiles, when
from deltawave.compiler.ir import F32, I32
from deltawave.compiler.maths import exp2, fma, sums
from deltawave.compiler.matrix import SIDE, split
from deltawave.compiler.shared_tile import BLOCK, Product, SharedTile, Strip, Term
from deltawave.compiler.tensor import Tensor
from deltawave.compiler.values import Value, as_value, select
from deltawave.kernels.backward.matrix import products
from deltawave.kernels.backward.matrix.checkpoints import STRETCH
from deltawave.kernels.backward.matrix.gdn_decays import Decays
from deltawave.kernels.backward.matrix.keys import Keys
from deltawave.kernels.backward.matrix.lane import QUARTET, TILES, Lane, Stretch, as_tiles, columns_of, times, waves
from deltawave.kernels.backward.matrix.loader import Loader
from deltawave.kernels.backward.matrix.memory import key_halves, key_tile, pair_memory

_Q, _K = 0, TILES
"""Subtiles of `key_tile`."""
_QK, _KK = 0, 2 * TILES
"""Subtiles of `_pairs`."""


def take_head(lane: Lane, follows: Value, following: Callable[[], Stretch]) -> None:
    loader, keys = Loader(lane, follows), Keys(lane.stretch)
    decays = Decays(lane, keys)
    with when(as_value(lane.stretch.head.member, I32) == 0):
        _stage_keys(lane, keys)
    decays.share_betas()
    loader.open()
    decays.share_factors()

    found = products.multiply(lane, loader, decays.betas)
    loader.send(following())
    d_q, d_k = _through_states(lane, found, decays)
    _share_pairs(lane, found, decays)
    publish_tiles()
    barrier()

    pending = _through_pairs(lane, d_q, d_k)
    loader.announce(following())
    (d_q,), (as_later,), (as_earlier,) = (product.result() for product in pending)
    keys.add(lane, columns_of(d_q), columns_of(list(map(Value.__add__, as_later, as_earlier))))
    barrier()

    reloaded = keys.reload()
    decays.finish()
    keys.finish(reloaded)


def _key_subtiles(lane: Lane) -> range:
    """Where each half of k starts."""
    return range(_K, _K + key_halves(lane.args.signature) * TILES, TILES)


def _pairs(lane: Lane) -> SharedTile:
    """The gradients of q . k above those of k . k, and each high half above its low one."""
    return SharedTile(replace(pair_memory(lane.args), strides=(4 * STRETCH * BLOCK, BLOCK, 1)))


def _stage_keys(lane: Lane, keys: Keys) -> None:
    for name, subtiles in (("q", [_Q]), ("k", list(_key_subtiles(lane)))):
        for token in keys.tokens:
            keys.keep_scale(name, token, line := keys.load(name, token))
            for start, run in keys.runs(line):
                for subtile, half in zip(subtiles, split(run, len(subtiles)), strict=True):
                    key_tile(lane.args).store(token // SIDE + subtile, token % SIDE, start, half)


def _key_pairs(lane: Lane) -> list[Strip]:
    """q . k and k . k, as they are stored, in `Lane.pair_tiles`."""
    tile, (down, columns), numbers = key_tile(lane.args), lane.pair_tiles, range(waves(lane.request))
    lefts = [[tile.tile(down + x, number, as_left=True) for x in (_Q, _K)] for number in numbers]
    terms = [Term(xs, subtile, number) for subtile in _key_subtiles(lane) for number, xs in enumerate(lefts)]
    return Product(tile.at(columns[0]), terms, len(columns)).result()


def _share_pairs(lane: Lane, found: products.Products, decays: Decays) -> None:
    """Give the pairs their decays and their scales, for every wave to read."""
    layout, (down, columns) = lane.layout, lane.pair_tiles

    def in_rows(vector: Tensor) -> Value:
        return layout.in_every_column(vector.starting_at(down * SIDE + layout.row).load(layout.rows))

    flows = []
    for right, d_qk, d_kk, qk, kk in zip(columns, found.d_qk, found.d_kk, *_key_pairs(lane), strict=True):
        column = right * SIDE + layout.column
        powers, writes = (
            layout.in_every_row(x.starting_at(column).load(QUARTET)) for x in (decays.powers, decays.writes)
        )
        lag = layout.tile(Value.__sub__) + (down - right) * SIDE
        decays.store_d_betas(down, right, -d_kk)
        factors = exp2(in_rows(decays.powers) - powers) * writes
        d_qk = select(lag >= 0, d_qk * factors * in_rows(decays.reads), 0.0)
        d_kk = select(lag > 0, d_kk * factors * in_rows(decays.writes), 0.0)
        flows.append(select(lag > 0, fma(d_qk, qk, d_kk * kk), 0.0))
        for matrix, tile in ((_QK, d_qk), (_KK, d_kk)):
            for subtile, half in enumerate(split(tile, 2)):
                for i, row in enumerate(half.split(QUARTET)):
                    _pairs(lane).store(down + matrix + subtile * TILES, layout.row + i, column, row)
    decays.add_pairs(flows)


def _strip(lane: Lane, subtile: int) -> Strip:
    """The wave's channels of a part of `key_tile`, as left operands."""
    return [key_tile(lane.args).tile(subtile + i, lane.wave, True, as_left=True) for i in range(TILES)]


def _through_states(lane: Lane, found: products.Products, decays: Decays) -> tuple[Strip, Strip]:
    """What the checkpoints give to the gradients of q and k, and to those of the log decays."""
    q, k = (columns_of([x.take(lane.layout.hardware_order).to(F32) for x in _strip(lane, part)]) for part in (_Q, _K))
    q_reads, k_reads, k_writes = (lane.scalars(x) for x in decays.factors)
    d_q = times(columns_of(found.state_d_outputs), q_reads)
    read = times(columns_of(found.state_d_updates), [-x for x in k_reads])
    written = times(columns_of(found.d_state_residuals), k_writes)
    reads = list(map(fma, d_q, q, times(read, k)))
    decays.add_tokens(sums(reads), sums(times(written, k)), found.state_d_state)
    return as_tiles(d_q), as_tiles(list(map(Value.__add__, read, written)))


def _through_pairs(lane: Lane, d_q: Strip, d_k: Strip) -> list[Product]:
    """Add what q and k get as the later of a pair; and by the transposes, find what k gets as the earlier."""
    q, *k = (_strip(lane, subtile) for subtile in (_Q, *_key_subtiles(lane)))

    def terms(halves: list[Strip], matrix: int, transposed: bool = False) -> list[Term]:
        both = [(halves[0], matrix), (halves[0], matrix + TILES), *((low, matrix) for low in halves[1:])]
        return [Term([x], y + i) if transposed else Term([x], y, i) for xs, y in both for i, x in enumerate(xs)]

    as_later = [Product(_pairs(lane), terms(k, matrix), TILES, [total]) for matrix, total in ((_QK, d_q), (_KK, d_k))]
    return [*as_later, Product(_pairs(lane), terms([q], _QK, True) + terms(k, _KK, True), TILES, transposed=True)]
