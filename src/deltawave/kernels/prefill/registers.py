"""What a tile of the chunked kernel needs of a lane's registers, and what the kernel does where they are short."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import TYPE_CHECKING

from deltawave.compiler.matrix import SIDE
from deltawave.compiler.shared_tile import BLOCK

if TYPE_CHECKING:
    from deltawave.kernels.prefill.spec import ChunkSpec

SIMD_UNITS = 4
_BESIDE_STATE = 72
_PRODUCERS = {"gdn": 160, "kda": 216}
_NVIDIA_BESIDE_STATE, _NVIDIA_PRODUCERS, _BESIDE_WGMMA = 64, 128, 48
_WMMA_BESIDE_STATE, _WMMA_PRODUCERS, _WMMA_BESIDE_LOADS = 160, 248, 136
_BESIDE_LOADS, _BESIDE_OPERANDS, _GATHERED_LOW_KEYS = 104, 32, 64


@dataclass(frozen=True)
class Registers:
    spec: ChunkSpec

    @property
    def needed(self) -> int:
        """About the fewest with which the average lane can do."""
        spec, state = self.spec, self._state
        if spec.target.family == "amd" and spec.target.wave_size == 32:
            return max(state + _WMMA_BESIDE_STATE, _WMMA_PRODUCERS)
        operands = state // 2 * spec.halves * spec.tile.wgmma
        if spec.target.family == "nvidia" and spec.precision == "single" and spec.tile.row_tiles == 1:
            beside = max(_NVIDIA_BESIDE_STATE, operands // 2 + _BESIDE_WGMMA)
            return max(state + beside, _NVIDIA_PRODUCERS)
        return max(state + operands + _BESIDE_STATE, _PRODUCERS[spec.request.kind])

    def available(self, workgroups: int = 1) -> int:
        target = self.spec.target
        resident = SIMD_UNITS * self._waves_per_simd(workgroups) * target.wave_size
        return min(target.lane_registers, target.workgroup_registers // resident)

    @property
    def read_rounds(self) -> int:
        """`wgmma` takes a round's share of the rounded state at once, in registers."""
        return 2 if self.spec.tile.wgmma and self.available() < self._state * 3 // 2 + _BESIDE_WGMMA else 1

    @property
    def update_rounds(self) -> int:
        """ptxas reads all the keys of a round at once. Beside two strips, both halves of all GDN's would spill."""
        spec = self.spec
        has_two_strips = spec.target.family == "nvidia" and not spec.tile.wgmma and spec.tile.row_tiles == 2
        return 2 if has_two_strips and spec.request.kind == "gdn" and "k_low" in spec.subtiles else 1

    @property
    def holds_addresses(self) -> bool:
        """Whether a producer has room for all that is the same in every chunk. If not, it derives that anew."""
        return self.spec.request.kind == "gdn" and not self.spec.converted

    @property
    def holds_inputs(self) -> bool:
        """Whether a producer's next chunk waits in its registers."""
        target = self.spec.target
        beside = _WMMA_BESIDE_LOADS if target.wave_size == 32 else _BESIDE_LOADS
        return not target.copies_async and self._loads + beside <= target.lane_registers

    @property
    def holds_rate(self) -> bool:
        """Whether KDA's producers have room for the gate's rate. If not, each slice waits to derive it."""
        return self.spec.target.name == "sm_90" and self.spec.request.kind == "kda"

    @property
    def min_waves(self) -> int:
        """On each of AMD's SIMD units, if LLVM has to save registers for a second workgroup. Otherwise zero."""
        target = self.spec.target
        fits_twice = 2 * self.spec.shared_bytes <= target.shared_bytes and self._likely <= self.available(2)
        return self._waves_per_simd(2) if target.family == "amd" and fits_twice else 0

    @property
    def may_spill(self) -> bool:
        """Such a tile can be pinned, but `auto` avoids it."""
        return self._likely > self.available()

    @property
    def _state(self) -> int:
        return self.spec.tile.row_tiles * SIDE * self.spec.blocks * BLOCK // self.spec.target.wave_size

    @property
    def _loads(self) -> int:
        return self.spec.fetched_bytes // (4 * self.spec.target.wave_size)

    @property
    def _likely(self) -> int:
        """What LLVM takes for AMD, where a chunk's loads wait in registers, and so do all of a product's operands."""
        if self.spec.target.family != "amd":
            return self.needed
        gathered = 0 if self.spec.target.transposes_reads else _GATHERED_LOW_KEYS * (self.spec.halves - 1)
        consumer = self._state * (1 + self.spec.halves) + gathered + _BESIDE_OPERANDS
        return max(self.needed, self._loads * self.holds_inputs + _BESIDE_LOADS, consumer)

    def _waves_per_simd(self, workgroups: int) -> int:
        return math.ceil(workgroups * self.spec.threads / (SIMD_UNITS * self.spec.target.wave_size))
