"""What mbarriers order, as a vector clock for each wave."""

from __future__ import annotations

from collections.abc import Hashable
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from deltawave.compiler.simulator.faults import Ints, KernelFault

_PLAIN, _FENCED = range(2)


@dataclass
class _Mbarrier:
    waves: int
    gathered: Ints
    """The clocks of all who have arrived."""
    published: Ints
    """Those of the last complete phase."""
    waits: Ints
    """When each wave last waited for that phase."""
    arrivals: int = 0
    phase: int = 0


class Clocks:
    """A wave's clock says up to which time it has seen each of its workgroup's waves. Each arrival ends a time.

    A second row counts only what a proxy fence has covered, which is all that `wgmma` is sure to see.
    """

    def __init__(self, groups: int, waves: int) -> None:
        self._waves = waves
        self._history = [np.array([np.arange(waves) == own, [0] * waves], np.int64) for own in range(waves)]
        self.epochs = np.tile(np.arange(waves), groups)
        """Each wave's place in the history."""
        self._mbarriers: dict[Hashable, _Mbarrier] = {}
        self._table = np.array(self._history)

    def init(self, name: Hashable, waves: int) -> None:
        never = np.zeros((2, self._waves), np.int64)
        self._mbarriers[name] = _Mbarrier(waves, never, never, never[0].copy())

    def fence(self, wave: int) -> None:
        self._advance(wave, self._now(wave)[[_PLAIN, _PLAIN]])

    def arrive(self, name: Hashable, wave: int) -> None:
        mbarrier, now = self._named(name), self._now(wave)
        if (now < mbarrier.published).any():
            raise KernelFault("race: an arrival at an mbarrier might count towards the phase before its own")
        mbarrier.gathered, mbarrier.arrivals = np.maximum(mbarrier.gathered, now), mbarrier.arrivals + 1
        if mbarrier.arrivals == mbarrier.waves:
            if (mbarrier.gathered[_PLAIN] < mbarrier.waits).any():
                raise KernelFault("race: an mbarrier might complete another phase before a wave has seen the last")
            mbarrier.published, mbarrier.arrivals, mbarrier.phase = mbarrier.gathered, 0, mbarrier.phase + 1
        later = now.copy()
        later[_PLAIN, wave % self._waves] += 1
        self._advance(wave, later)

    def is_complete(self, name: Hashable, parity: int) -> bool:
        return self._named(name).phase % 2 != parity

    def acquire(self, name: Hashable, wave: int) -> None:
        mbarrier, own = self._named(name), wave % self._waves
        mbarrier.waits[own] = self._now(wave)[_PLAIN, own]
        self._advance(wave, np.maximum(self._now(wave), mbarrier.published))

    def orders(self, wave: Ints, earlier: Ints, later: Ints, needs_fence: NDArray[np.bool_]) -> NDArray[np.bool_]:
        """Whether what `wave` did in the epoch `earlier` is seen by another wave, in its epoch `later`."""
        if len(self._table) < len(self._history):
            self._table = np.array(self._history)
        own = wave % self._waves
        return np.asarray(self._table[later, needs_fence * _FENCED, own] >= self._table[earlier, _PLAIN, own])

    def _named(self, name: Hashable) -> _Mbarrier:
        if name not in self._mbarriers:
            raise KernelFault("an mbarrier is used before it is initialised")
        return self._mbarriers[name]

    def _now(self, wave: int) -> Ints:
        return self._history[self.epochs[wave]]  # type: ignore[no-any-return]

    def _advance(self, wave: int, clock: Ints) -> None:
        self.epochs[wave] = len(self._history)
        self._history.append(clock)
