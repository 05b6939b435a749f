"""The faults that can be found in a kernel's text, or in the log of its accesses."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

from deltawave.compiler.ir import Kernel, Op, walk

if TYPE_CHECKING:
    from deltawave.compiler.simulator.mbarriers import Clocks

_PAIRS_AT_ONCE = 1 << 22

Ints = NDArray[np.int64]


class KernelFault(Exception):
    """The kernel did something whose result on hardware is undefined."""


def check_dependent_launch(kernel: Kernel) -> None:
    """Before its wait, a kernel may store nothing, and what it loads may only steer prefetches."""
    stale: set[Op] = set()
    early = kernel.uses_pdl
    for op in walk(kernel.body):
        early &= op.code != "pdl_wait"
        if (early and op.code == "load") or not stale.isdisjoint(op.args):
            stale.update([op, *walk(op.body), *(op.args[:1] if op.code == "set" else ())])
        if op.code == "store" and op.attr.buffer.space == "global" and (early or op in stale):
            raise KernelFault(f"a store to {op.attr.buffer.name} precedes the wait, or depends on a load that does")


@dataclass(frozen=True)
class Touch:
    """One load or store, by each of `threads`, and how many barriers of each kind they had passed."""

    name: str
    writes: bool
    by_proxy: bool
    """Whether it is `wgmma` that reads."""
    size: int
    addresses: Ints
    threads: Ints
    barriers: Ints
    cluster_barriers: Ints
    wave_barriers: Ints
    epochs: Ints
    """Of their waves' clocks."""


class Arrivals:
    """Each workgroup's `Tensor.arrive`: at which counter, after how many barriers, and whether it was the last."""

    def __init__(self, grid: int) -> None:
        self.counter, self.barriers, self.is_last = np.full(grid, -1), np.zeros(grid, int), np.zeros(grid, bool)

    def orders(self, reader: Ints, read_at: Ints, writer: Ints, written_at: Ints) -> NDArray[np.bool_]:
        met = self.is_last[writer] & (self.counter[reader] == self.counter[writer]) & (reader != writer)
        return np.asarray(met & (read_at < self.barriers[reader]) & (written_at > self.barriers[writer]))


class _Log:
    """Accesses to one memory, with an entry for each thread and each cell: the most that any access takes whole."""

    def __init__(self, touches: list[Touch], kernel: Kernel) -> None:
        self._touches, self._kernel, grain = touches, kernel, min(touch.size for touch in touches)
        self._cells = [touch.size // grain for touch in touches]
        self._source = np.repeat(np.arange(len(touches)), [len(t.addresses) * (t.size // grain) for t in touches])
        self.cell = np.concatenate(
            [np.add.outer(t.addresses // grain, np.arange(t.size // grain)).ravel() for t in touches]
        )
        self.writes, self.thread, self.barriers = self.flag("writes"), self.column("threads"), self.column("barriers")

    def flag(self, field: str) -> NDArray[np.bool_]:
        return np.asarray(np.array([getattr(touch, field) for touch in self._touches])[self._source])

    def column(self, field: str) -> Ints:
        return np.concatenate(
            [np.repeat(getattr(x, field), n) for x, n in zip(self._touches, self._cells, strict=True)]
        )

    def require(self, ordered: NDArray[np.bool_], *pair: Ints) -> None:
        if not ordered.all():
            who = [
                f"thread {self.thread[i] % self._kernel.threads} of workgroup {self.thread[i] // self._kernel.threads} "
                f"{'writes' if self.writes[i] else 'reads'} {self._touches[self._source[i]].name}"
                for i in sorted((x[ordered.argmin()] for x in pair), key=lambda i: not self.writes[i])
            ]
            raise KernelFault(f"race: {who[0]} where {who[1]}")


def check_shared_races(touches: list[Touch], kernel: Kernel, clocks: Clocks) -> None:
    """The log is in an order that the barriers allow, so each access need only follow a cell's last write, and precede
    its next."""
    if not any(touch.writes for touch in touches):
        return
    log = _Log(touches, kernel)
    order = np.argsort(log.cell, kind="stable")
    writes, cell, places = log.writes[order], log.cell[order], np.arange(len(order))
    last_write = np.maximum.accumulate(np.where(writes, places, 0))[:-1]
    next_write = np.minimum.accumulate(np.where(writes, places, places[-1])[::-1])[::-1][1:]
    wave_barriers, epochs, by_proxy = log.column("wave_barriers"), log.column("epochs"), log.flag("by_proxy")
    for write, *pair in ((last_write, last_write, places[1:]), (next_write, places[:-1], next_write)):
        meet = writes[write] & (cell[pair[0]] == cell[pair[1]])
        earlier, later = (order[x[meet]] for x in pair)
        wave, other = (log.thread[x] // kernel.target.wave_size for x in (earlier, later))
        in_wave = (log.thread[earlier] == log.thread[later]) | (wave_barriers[earlier] != wave_barriers[later])
        signalled = clocks.orders(wave, epochs[earlier], epochs[later], by_proxy[later])
        ordered = np.where(wave == other, in_wave, signalled) | (log.barriers[earlier] != log.barriers[later])
        log.require(ordered, earlier, later)


def check_global_races(touches: list[Touch], kernel: Kernel, arrivals: Arrivals) -> None:
    """Two threads race if they touch one byte, one of them writes, and no barrier or arrival lies between."""
    if not any(touch.writes for touch in touches):
        return
    log = _Log(touches, kernel)
    cell, writes, thread, barriers = log.cell, log.writes, log.thread, log.barriers
    cluster_barriers, group = log.column("cluster_barriers"), thread // kernel.threads
    cluster = group // kernel.cluster

    order = np.argsort(cell, kind="stable")
    writers = order[writes[order]]
    first = np.searchsorted(cell[order], cell[writers], "left")
    counts = np.searchsorted(cell[order], cell[writers], "right") - first
    step = max(1, _PAIRS_AT_ONCE // int(counts.max(initial=1)))
    for start in range(0, len(writers), step):
        count = counts[start : start + step]
        writer = np.repeat(writers[start : start + step], count)
        other = order[np.repeat(first[start : start + step] - (count.cumsum() - count), count) + np.arange(count.sum())]
        ordered = thread[writer] == thread[other]
        ordered |= (group[writer] == group[other]) & (barriers[writer] != barriers[other])
        read_earlier = ~writes[other] & (cluster_barriers[other] < cluster_barriers[writer])
        ordered |= (cluster[writer] == cluster[other]) & read_earlier
        if arrivals.is_last.any():
            ordered |= ~writes[other] & arrivals.orders(group[other], barriers[other], group[writer], barriers[writer])
        log.require(ordered, writer, other)
