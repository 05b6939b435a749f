"""A stretch's sums over the channels of v: of dO, dU and R with the checkpoints, and with each other."""

from __future__ import annotations

from typing import NamedTuple

from deltawave.compiler.control import Cell, loop
from deltawave.compiler.ir import F32, I32
from deltawave.compiler.maths import add_dot
from deltawave.compiler.shared_tile import RUN, Product, SharedTile, Strip, Term
from deltawave.compiler.tensor import Tensor
from deltawave.compiler.values import Index, Value, as_value, concat, constant
from deltawave.kernels.backward.matrix.lane import TILES, Lane
from deltawave.kernels.backward.matrix.loader import Loader
from deltawave.kernels.backward.matrix.memory import block_tile
from deltawave.kernels.backward.operands import SHARES

_D_OUTPUTS, _D_UPDATES, _RESIDUALS, _D_UPDATES_LOW, _RESIDUALS_LOW, _D_OUTPUTS_LOW = range(0, 6 * TILES, TILES)
"""Subtiles of a block, in the order of `staged`."""


class Products(NamedTuple):
    """A wave's. The first three have its strip's channels in their rows."""

    state_d_outputs: Strip
    state_d_updates: Strip
    d_state_residuals: Strip
    state_d_state: Value
    """This lane's share, for each of its channels."""
    d_qk: Strip
    """dO R^T, in `Lane.pair_tiles`."""
    d_kk: Strip
    """-dU R^T, likewise."""


def multiply(lane: Lane, loader: Loader, betas: Tensor) -> Products:
    """It stores the gradient of v on its way, and ends with a barrier."""
    layout, pairs = lane.layout, len(lane.pair_tiles[1])
    totals = [[Cell(layout.zeros()) for _ in range(count)] for count in (2 * TILES, TILES, pairs, pairs)]
    both, checkpoints = Cell(constant(0.0, F32, layout.rows)), Cell(loader.first_checkpoints)
    with loop(0, loader.blocks) as block:
        state, d_state = (x.split(layout.width) for x in checkpoints.get().split(2 * layout.width))
        following = loader.checkpoints(block + 1)
        sums = zip(_terms(lane, block, state, d_state), totals, strict=True)
        products = [Product(*terms, len(cells), [[cell.get() for cell in cells]]) for terms, cells in sums]
        for run in loader.own_runs(lane.stretch, block):
            high, low = (run.in_stage(x).load(RUN).to(F32) for x in (_D_UPDATES, _D_UPDATES_LOW))
            run.in_memory(SHARES["v"]).store(betas[run.token].load() * (high + low), mask=run.exists)
        for tiles in zip(state, d_state, strict=True):  # A matrix instruction would have to wait for the products.
            both.set(concat(map(add_dot, both.get(), *(tile.to(F32).split(layout.columns) for tile in tiles))))
        for cells, product in zip(totals, products, strict=True):
            for cell, tile in zip(cells, product.result()[0], strict=True):
                cell.set(tile)
        loader.move_to(as_value(block + 1, I32))
        checkpoints.set(following)
    with_state, with_d_state, d_qk, d_kk = ([cell.get() for cell in cells] for cells in totals)
    return Products(with_state[:TILES], with_state[TILES:], with_d_state, both.get(), d_qk, [-x for x in d_kk])


def _terms(lane: Lane, block: Index, state: Strip, d_state: Strip) -> list[tuple[SharedTile, list[Term]]]:
    tile, (down, columns) = block_tile(lane.args, block), lane.pair_tiles

    def terms(xs: Strip, *subtiles: int) -> list[Term]:
        return [Term([x], subtile, number) for subtile in subtiles for number, x in enumerate(xs)]

    def with_residuals(*halves: int) -> list[Term]:
        high, *low = ([tile.tile(down + x, number, as_left=True) for number in range(2)] for x in halves)
        return terms(high, _RESIDUALS, _RESIDUALS_LOW) + [term for x in low for term in terms(x, _RESIDUALS)]

    return [
        (tile, terms(state, _D_OUTPUTS)),  # The subtiles of dU follow.
        (tile, terms(d_state, _RESIDUALS)),
        (tile.at(columns[0]), with_residuals(_D_OUTPUTS, *[_D_OUTPUTS_LOW] * lane.request.norm)),
        (tile.at(columns[0]), with_residuals(_D_UPDATES, _D_UPDATES_LOW)),
    ]
