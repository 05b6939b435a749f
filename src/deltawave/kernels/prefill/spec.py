"""The chunked kernel's tiles, the one rule of which are legal, and the geometry that follows from one."""

from __future__ import annotations

import itertools
import math
from dataclasses import dataclass, replace
from typing import Literal, NamedTuple, TypeAlias

from deltawave.compiler.ir import BF16, F32, DType
from deltawave.compiler.matrix import SIDE
from deltawave.compiler.shared_tile import BLOCK
from deltawave.compiler.targets import Target
from deltawave.kernels.layer.request import Request
from deltawave.kernels.layer.signature import LayerSignature

CHUNK = SIDE
LINE = 64
"""The 16-bit numbers in a cache line."""
PADDED = SIDE + 4
"""The length of a scratch matrix's rows, at which the lanes' rows fall into different banks."""

Precision: TypeAlias = Literal["single", "split"]
"""Whether the consumers' operands are one bf16 number each, or a high and a low one."""


class ChunkTile(NamedTuple):
    producers: int
    """NP: producer waves, which prepare one chunk each at a time."""
    row_tiles: int
    """RT: tiles of 16 rows of the state in each consumer wave."""
    parts: int
    """BPV: workgroups that share a head, each with its own rows. Each prepares every chunk."""
    wgmma: bool = False
    """Consume with `wgmma`, four waves together, instead of each on its own."""
    pieces: bool = False
    """Cut rows into pieces that run side by side."""


TILE_AXES = {"NP": (1, 2, 3, 4, 6, 8), "RT": (1, 2), "BPV": (1, 2, 4, 8, 16)}
TILES = tuple(itertools.starmap(ChunkTile, itertools.product(*TILE_AXES.values(), *[(False, True)] * 2)))

_SIMD_UNITS = 4
_REGISTERS_BESIDE_STATE = 72
_PRODUCER_REGISTERS = {"gdn": 160, "kda": 216}
_WMMA_REGISTERS_BESIDE_STATE, _WMMA_PRODUCER_REGISTERS = 160, 248
_REGISTERS_BESIDE_LOADS, _REGISTERS_BESIDE_OPERANDS = 104, 32


class Route(NamedTuple):
    """How a GPU takes a layer, as far as its types and its gate decide."""

    request: Request
    """Of the recurrence alone."""
    precisions: tuple[Precision, ...]
    """Of the chunked kernels, in order. With none, the recurrence goes token by token."""
    inputs: tuple[DType, ...]
    """The types in which q, k and v reach the recurrence."""
    has_lows: bool = False
    """Whether q and k each arrive with a second bf16 tensor, `q_low` and `k_low`, of what their rounding left out."""

    @staticmethod
    def of(signature: LayerSignature, *, chunked: bool = True) -> Route:
        request, inputs = signature.request, tuple(map(signature.type_of, "qkv"))
        precisions: tuple[Precision, ...] = ("split",) if signature.writes == "strong" else ("single", "split")
        if not chunked or F32 in inputs:
            precisions = ()
        if not request.conv:
            return Route(request.recurrence, precisions, inputs)
        # Only v may be rounded on its way from the conv, and only if no write is strong.
        keys = BF16 if precisions and request.kind == "gdn" else F32
        values = BF16 if precisions and signature.writes == "mild" else F32
        return Route(request.recurrence, precisions, (keys, keys, values), keys is BF16)


@dataclass(frozen=True)
class ChunkSpec:
    route: Route
    target: Target
    tile: ChunkTile
    precision: Precision = "single"
    is_summary: bool = False

    @property
    def request(self) -> Request:
        return self.route.request

    @property
    def job(self) -> str:
        return "summary" if self.is_summary else "piece" if self.tile.pieces else "row"

    @property
    def summary(self) -> ChunkSpec:
        """The launch that comes before the pieces'. It has DK more rows, in workgroups of the same size."""
        parts = math.ceil((self.request.value_dim + self.request.key_dim) / self.span)
        return replace(self, is_summary=True, tile=self.tile._replace(parts=parts))

    @property
    def rows(self) -> int:
        return self.request.value_dim + self.request.key_dim * self.is_summary

    @property
    def consumers(self) -> int:
        together = 4 if self.tile.wgmma else 1
        return together * math.ceil(self.rows / (self.tile.parts * self.tile.row_tiles * SIDE * together))

    @property
    def span(self) -> int:
        """A workgroup's rows of the state."""
        return self.consumers * self.tile.row_tiles * SIDE

    @property
    def threads(self) -> int:
        return (self.consumers + self.tile.producers) * self.target.wave_size

    @property
    def groups(self) -> int:
        """For each row, or each piece."""
        return self.request.value_heads * self.tile.parts

    @property
    def blocks(self) -> int:
        return math.ceil(self.request.key_dim / BLOCK)

    @property
    def halves(self) -> int:
        """Into how many bf16 numbers the consumers' operands are split."""
        return 1 if self.precision == "single" else 2

    @property
    def copies_keys(self) -> bool:
        """Whether q and k reach the matrix instructions as they are stored."""
        return self.request.kind == "gdn" and self.route.inputs[:2] == (BF16, BF16)

    @property
    def rounds_queries(self) -> bool:
        """Whether the outputs come from a bf16 q that has lost a low half."""
        has_low = self.route.has_lows or self.route.inputs[0] is not BF16
        return has_low and self.request.kind == "gdn" and self.precision == "single" and not self.is_summary

    @property
    def subtiles(self) -> tuple[str, ...]:
        """Of the keys' shared tile. `w` is k decayed to the chunk's end; under GDN's one decay, k stands in for it."""
        if self.copies_keys:
            return "k", "q", *("k_low", "q_low")[: self.halves * self.route.has_lows]
        low = ("k_low", "q_low") if self.precision == "split" else ("k_low",) * (self.request.kind == "gdn")
        return "k", "q", *low, *("w", "w_low") * (self.request.kind == "kda")

    @property
    def key_stages(self) -> int:
        """The pipeline's depth for keys. Asynchronous copies run a step ahead of all else."""
        return 3 if self.copies_keys and self.target.copies_async else 2

    def subtiles_of(self, name: str) -> list[int]:
        """The numbers of a matrix's subtiles: the high one, and the low one if it has one."""
        return [self.subtiles.index(subtile) for subtile in (name, f"{name}_low") if subtile in self.subtiles]

    @property
    def update_rounds(self) -> int:
        """ptxas reads all the keys of a round at once. Beside two strips, both halves of all GDN's would spill."""
        has_two_strips = self.target.family == "nvidia" and not self.tile.wgmma and self.tile.row_tiles == 2
        return 2 if has_two_strips and self.request.kind == "gdn" and "k_low" in self.subtiles else 1

    @property
    def value_pitch(self) -> int:
        """Of v's rows in shared memory: 32 bytes past a multiple of 64, so that four rows hit different banks."""
        size = self.route.inputs[2].size
        return ((self.span * size + 31) // 64 * 64 + 32) // size

    @property
    def scratch_tiles(self) -> int:
        """A producer's. On AMD the diagonal of q . q takes the first one's padding, so that two workgroups fit."""
        return 2 if self.target.family == "amd" else 3

    @property
    def shared_bytes(self) -> int:
        tiles = self.key_stages * self.blocks * len(self.subtiles) + 4
        decays = self.blocks * BLOCK if self.request.kind == "kda" else 4
        chunk = tiles * SIDE * SIDE * BF16.size + CHUNK * self.value_pitch * self.route.inputs[2].size
        chunk += (2 * CHUNK + decays) * F32.size
        scratch = (self.scratch_tiles * SIDE * PADDED + 2 * CHUNK + 4) * F32.size
        return self.tile.producers * (2 * chunk + scratch)

    @property
    def min_waves(self) -> int:
        """On each of AMD's SIMD units, if LLVM has to save registers for a second workgroup. Otherwise zero."""
        fits_twice = 2 * self.shared_bytes <= self.target.shared_bytes and self._likely <= self._available(2)
        return self._waves_per_simd(2) if self.target.family == "amd" and fits_twice else 0

    @property
    def may_spill(self) -> bool:
        """Such a tile can be pinned, but `auto` avoids it."""
        summary_may = self.job == "piece" and self.target.family == "amd" and self.summary.may_spill
        return self._likely > self._available(1) or summary_may

    @property
    def fills_registers(self) -> bool:
        """Whether ptxas, left to itself, would spill from the producers."""
        return self.target.family == "nvidia" and self.request.kind == "kda" and self.precision == "split"

    @property
    def holds_rate(self) -> bool:
        """Whether KDA's producers have registers to keep the gate's rate in. If not, each slice waits to derive it."""
        return self.target.name == "sm_90" and self.request.kind == "kda" and not self.fills_registers

    @property
    def _state_registers(self) -> int:
        return self.tile.row_tiles * SIDE * self.blocks * BLOCK // self.target.wave_size

    @property
    def _needed(self) -> int:
        """About the fewest registers with which a lane can do."""
        state = self._state_registers
        if self.target.family == "amd" and self.target.wave_size == 32:
            return max(state + _WMMA_REGISTERS_BESIDE_STATE, _WMMA_PRODUCER_REGISTERS)
        operands = state // 2 * self.halves * self.tile.wgmma  # It takes the whole rounded state at once.
        return max(state + operands + _REGISTERS_BESIDE_STATE, _PRODUCER_REGISTERS[self.request.kind])

    @property
    def _likely(self) -> int:
        """What LLVM takes for AMD, where a chunk's loads wait in registers, and so do all of a product's operands."""
        if self.target.family != "amd":
            return self._needed
        keys, values = (LINE * math.ceil(size / LINE) for size in (self.request.key_dim, self.span))
        by_token = keys * len(self.subtiles) * BF16.size * self.copies_keys + values * self.route.inputs[2].size
        loads = CHUNK * by_token // (4 * self.target.wave_size)
        consumer = self._state_registers * (1 + self.halves) + _REGISTERS_BESIDE_OPERANDS
        return max(self._needed, loads + _REGISTERS_BESIDE_LOADS, consumer)

    def _available(self, workgroups: int) -> int:
        resident = _SIMD_UNITS * self._waves_per_simd(workgroups) * self.target.wave_size
        return min(self.target.lane_registers, self.target.workgroup_registers // resident)

    def _waves_per_simd(self, workgroups: int) -> int:
        return math.ceil(workgroups * self.threads / (_SIMD_UNITS * self.target.wave_size))

    @property
    def refusal(self) -> str | None:
        """Why the tile cannot run the request, or None if it can."""
        target, tile = self.target, self.tile
        if tile.wgmma and target.name != "sm_90":
            return f"wgmma is sm_90's alone, and the target is {target.name}"
        if (tile.parts - 1) * self.span >= self.request.value_dim:
            return f"with BPV {tile.parts}, a workgroup would have none of the {self.request.value_dim} rows"
        needed, available = self._needed, self._available(1)
        if self.threads > target.max_threads or needed > available:
            return f"each of {self.threads} threads needs about {needed} registers, and can have {available}"
        if self.shared_bytes > target.shared_bytes:
            return f"it needs {self.shared_bytes} bytes of shared memory, and {target.name} has {target.shared_bytes}"
        return None
