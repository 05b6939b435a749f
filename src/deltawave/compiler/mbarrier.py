"""NVIDIA's mbarriers: counters in shared memory, at which some waves arrive and others wait. No arrival blocks."""

from __future__ import annotations

from deltawave.compiler.control import publish_tiles, thread_id, wave_barrier
from deltawave.compiler.ir import BOOL, I32, I64, Access
from deltawave.compiler.tensor import Tensor
from deltawave.compiler.trace import current
from deltawave.compiler.values import Index, Value, as_value, emit


class Mbarriers:
    """Each completes a phase whenever all lanes of `waves` have arrived. A `barrier` has to follow their making."""

    def __init__(self, name: str, count: int, waves: int) -> None:
        if not current().target.has_mbarriers:
            raise ValueError(f"{current().target.name} has no mbarriers")
        self._words = Tensor.shared(name, I64, count)
        self._emit("mbarrier_init", thread_id(), thread_id() < count, as_value(waves * current().target.wave_size, I32))

    def arrive(self, number: Index, *, fills_tiles: bool = False) -> None:
        """Publish this wave's earlier accesses. One that has stored to a `SharedTile` must say so.

        One lane could arrive for all, but is no faster, and racecheck would not see the others' accesses ordered.
        """
        if fills_tiles:
            publish_tiles()
        wave_barrier()
        self._emit("mbarrier_arrive", number, as_value(True, BOOL))

    def wait(self, number: Index, phase: Index) -> None:
        """Until this phase is complete; -1 always is. Only its parity counts, so it must be the last or the next."""
        self._emit("mbarrier_wait", number, as_value(True, BOOL), as_value(phase & 1, I32))

    def _emit(self, code: str, number: Index, mask: Value, *more: Value) -> None:
        word = self._words[number]
        emit(code, [as_value(word.offset, I32), mask, *more], attr=Access(word.buffer, word.displacement, 1))
