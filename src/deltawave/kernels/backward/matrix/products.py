"""A stretch's sums over the channels of v: of dO, dU and R with the checkpoints, and with each other."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import NamedTuple

from deltawave.compiler.control import Cell, await_copies, barrier, loop, publish_tiles, thread_id, when
from deltawave.compiler.ir import F32, I32
from deltawave.compiler.matrix import in_steps, multiply
from deltawave.compiler.shared_tile import BLOCK, RUN, Product, SharedTile, Strip, Term
from deltawave.compiler.tensor import Tensor
from deltawave.compiler.trace import current
from deltawave.compiler.values import Index, Value, as_value, concat, select
from deltawave.kernels.backward.matrix.checkpoints import STRETCH, Checkpoint
from deltawave.kernels.backward.matrix.lane import QUARTET, TILES, Lane, Stretch, locate_token, waves
from deltawave.kernels.backward.matrix.memory import stage, staged
from deltawave.kernels.backward.operands import SHARES
from deltawave.kernels.prefill.spec import LINE_BYTES

_D_OUTPUTS, _D_UPDATES, _RESIDUALS, _D_UPDATES_LOW, _RESIDUALS_LOW, _D_OUTPUTS_LOW = range(0, 6 * TILES, TILES)
"""Subtiles of a stage, in the order of `staged`."""
_CHECKPOINTS = "states", "d_states"


class Products(NamedTuple):
    """A wave's. The first three have its strip's channels in their rows."""

    state_d_outputs: Strip
    state_d_updates: Strip
    d_state_residuals: Strip
    state_d_state: Value
    """Zeros, but on the diagonal."""
    d_qk: Strip
    """dO R^T, in `Lane.pair_tiles`."""
    d_kk: Strip
    """-dU R^T, likewise."""


class Blocks:
    """The constructor starts loading the first block, and `open` the second. Other work can fill each wait."""

    def __init__(self, lane: Lane) -> None:
        self._lane, self._count = lane, math.ceil(lane.request.value_dim / BLOCK)
        self._copy(0)
        self._first_checkpoints = self._load_checkpoints(0)

    def open(self) -> None:
        """It is a barrier too."""
        _await_block()
        if self._count > 1:
            self._copy(1)

    def multiply(self, betas: Tensor) -> Products:
        """It stores the gradient of v on its way, and ends with a barrier."""
        layout, pairs = self._lane.layout, len(self._lane.pair_tiles[1])
        totals = [[Cell(layout.zeros()) for _ in range(count)] for count in (2 * TILES, TILES, pairs, pairs)]
        both, checkpoints = Cell(layout.zeros()), Cell(self._first_checkpoints)
        with loop(0, self._count) as block:
            state, d_state = (x.split(layout.width) for x in checkpoints.get().split(2 * layout.width))
            following = self._load_checkpoints(block + 1)
            for xs, ys in zip(in_steps(state), in_steps(d_state), strict=True):
                both.set(multiply(concat(xs), concat(ys), both.get()))
            sums = zip(self._terms(block, state, d_state), totals, strict=True)
            products = [Product(*terms, len(cells), [[cell.get() for cell in cells]]) for terms, cells in sums]
            self._store_d_v(block, betas)
            for cells, product in zip(totals, products, strict=True):
                for cell, tile in zip(cells, product.result()[0], strict=True):
                    cell.set(tile)
            _await_block()
            with when(as_value(block + 2, I32) < self._count):
                self._copy(block + 2)
            checkpoints.set(following)
        with_state, with_d_state, d_qk, d_kk = ([cell.get() for cell in cells] for cells in totals)
        diagonal = select(layout.tile(Value.__eq__), both.get(), 0.0)
        return Products(with_state[:TILES], with_state[TILES:], with_d_state, diagonal, d_qk, [-x for x in d_kk])

    def _terms(self, block: Index, state: Strip, d_state: Strip) -> list[tuple[SharedTile, list[Term]]]:
        tile, (down, columns) = stage(self._lane.request, block & 1), self._lane.pair_tiles

        def terms(xs: Strip, *subtiles: int) -> list[Term]:
            return [Term([x], subtile, number) for subtile in subtiles for number, x in enumerate(xs)]

        def with_residuals(*halves: int) -> list[Term]:
            high, *low = ([tile.tile(down + x, number, as_left=True) for number in range(2)] for x in halves)
            return terms(high, _RESIDUALS, _RESIDUALS_LOW) + [term for x in low for term in terms(x, _RESIDUALS)]

        return [
            (tile, terms(state, _D_OUTPUTS)),  # The subtiles of dU follow.
            (tile, terms(d_state, _RESIDUALS)),
            (tile.at(columns[0]), with_residuals(_D_OUTPUTS, *[_D_OUTPUTS_LOW] * self._lane.request.norm)),
            (tile.at(columns[0]), with_residuals(_D_UPDATES, _D_UPDATES_LOW)),
        ]

    def _copy(self, block: Index) -> None:
        """Tokens past the row's end get zeros."""
        for token, run in self._own_runs():
            for number, name in enumerate(staged(self._lane.request)):
                source, exists = self._in_memory(name, token, block, run)
                self._place(block, number * TILES, token, run).copy_from(source, RUN, mask=exists)

    def _load_checkpoints(self, block: Index) -> Value:
        """The wave's two tiles of each."""
        lane = self._lane
        checkpoints = (Checkpoint(name, lane.stretch.head, lane.stretch.number) for name in _CHECKPOINTS)
        return concat(x.operand(lane.wave, block * BLOCK, number) for x in checkpoints for number in range(2))

    def _store_d_v(self, block: Index, betas: Tensor) -> None:
        for token, run in self._own_runs():
            high, low = (self._place(block, x, token, run).load(RUN).to(F32) for x in (_D_UPDATES, _D_UPDATES_LOW))
            view, exists = self._in_memory(SHARES["v"], token, block, run)
            view.store(betas[token].load() * (high + low), mask=exists)

    def _own_runs(self) -> Iterator[tuple[Value, Value]]:
        """This thread's of a block: the token, and the run's number."""
        across, threads = BLOCK // RUN, waves(self._lane.request) * current().target.wave_size
        with when(threads <= STRETCH * across or thread_id() < STRETCH * across):
            for done in range(0, STRETCH, threads // across):
                yield thread_id() // across + done, thread_id() % across

    def _in_memory(self, name: str, token: Value, block: Index, run: Value) -> tuple[Tensor, Value]:
        stretch, size, channel = self._lane.stretch, self._lane.request.value_dim, run * RUN + block * BLOCK
        return stretch.unclamped(name, token).starting_at(channel), stretch.has(token) & (
            size % BLOCK == 0 or channel < size
        )

    def _place(self, block: Index, subtile: int, token: Value, run: Value) -> Tensor:
        tile, quartet = locate_token(self._lane.request, token)
        return stage(self._lane.request, block & 1).run(tile + subtile, quartet * QUARTET + token % QUARTET, 0, run)


def _await_block() -> None:
    await_copies()
    publish_tiles()
    barrier()


def announce(stretch: Stretch) -> None:
    """Send for what the workgroup's next head needs first, as far as the L2 cache."""
    args, token = stretch.head.args, thread_id() % STRETCH
    request, threads = args.request, waves(args.request) * current().target.wave_size
    sizes = dict.fromkeys(staged(request), 1) | {"a": request.decays, "b": 1}
    sizes |= {name: request.key_dim for name in ("q", "k", "q_low", "k_low") if name in args}
    lines = [
        (name, start) for name, size in sizes.items() for start in range(0, size, LINE_BYTES // args[name].dtype.size)
    ]
    for team in range(teams := threads // STRETCH):
        with when((thread_id() // STRETCH == team) & stretch.has(token)):
            for name, start in lines[team::teams]:
                view = stretch.unclamped(name, token)
                (view.starting_at(start) if start else view).prefetch_line()
    for name in _CHECKPOINTS:
        Checkpoint(name, stretch.head, stretch.number).announce(threads, stretch.start < stretch.stop)
