"""The chunked kernel's tiles, the one rule of which are legal, and the geometry that follows from one."""

from __future__ import annotations

import itertools
import math
from dataclasses import dataclass, replace
from typing import Literal, NamedTuple, TypeAlias

from deltawave.compiler.ir import BF16, F32, DType
from deltawave.compiler.matrix import SIDE
from deltawave.compiler.panel import BLOCK
from deltawave.compiler.targets import Target
from deltawave.kernels.request import Request
from deltawave.kernels.spec import outside_axes

CHUNK = SIDE
MAX_STRENGTH = 1.25
"""Up to this beta |k|^2, the recurrence does not amplify the rounding of single bf16 operands. Near 2 it does."""
PADDED = SIDE + 4
"""The length of a scratch matrix's rows, at which the lanes' rows fall into different banks."""

Precision: TypeAlias = Literal["single", "split"]
"""Whether the scan's operands are one bf16 number each, or a high and a low one."""


class ChunkTile(NamedTuple):
    preparers: int
    """NP: waves that prepare, one chunk each at a time."""
    row_tiles: int
    """RT: tiles of 16 rows of the state in each wave that scans."""
    parts: int
    """BPV: workgroups that share a head, each with its own rows. Each prepares every chunk."""
    wgmma: bool = False
    """Scan with `wgmma`, four waves together, instead of each on its own."""
    pieces: bool = False
    """Cut rows into pieces that run side by side."""

    @property
    def knobs(self) -> list[str]:
        return [name for name in self._field_defaults if getattr(self, name)]

    @property
    def unknown_size(self) -> str | None:
        return outside_axes(TILE_AXES, self[:3])


TILE_AXES = {"NP": (1, 2, 3, 4, 6, 8), "RT": (1, 2), "BPV": (1, 2, 4, 8, 16)}
TILES = tuple(itertools.starmap(ChunkTile, itertools.product(*TILE_AXES.values(), *[(False, True)] * 2)))

_REGISTERS_BESIDE_STATE = 72
_PREPARER_REGISTERS = {"gdn": 160, "kda": 216}


@dataclass(frozen=True)
class ChunkSpec:
    request: Request
    target: Target
    tile: ChunkTile
    precision: Precision = "single"
    inputs: tuple[DType, DType, DType] = (BF16, BF16, BF16)
    """The types in which q, k and v reach this kernel."""
    has_lows: bool = False
    """Whether q and k each arrive with a second bf16 tensor, `q_low` and `k_low`, of what their rounding left out."""
    job: Literal["row", "piece", "summary"] = "row"

    @property
    def summary(self) -> ChunkSpec:
        """The launch that comes before the pieces'. It has DK more rows, in workgroups of the same size."""
        parts = math.ceil((self.request.value_dim + self.request.key_dim) / self.span)
        return replace(self, job="summary", tile=self.tile._replace(parts=parts))

    @property
    def rows(self) -> int:
        return self.request.value_dim + self.request.key_dim * (self.job == "summary")

    @property
    def scanners(self) -> int:
        together = 4 if self.tile.wgmma else 1
        return together * math.ceil(self.rows / (self.tile.parts * self.tile.row_tiles * SIDE * together))

    @property
    def span(self) -> int:
        """A workgroup's rows of the state."""
        return self.scanners * self.tile.row_tiles * SIDE

    @property
    def threads(self) -> int:
        return (self.scanners + self.tile.preparers) * self.target.wave_size

    @property
    def groups(self) -> int:
        """For each row, or each piece."""
        return self.request.value_heads * self.tile.parts

    @property
    def blocks(self) -> int:
        return math.ceil(self.request.key_dim / BLOCK)

    @property
    def limbs(self) -> int:
        """Into how many bf16 numbers the scan's operands are split."""
        return 1 if self.precision == "single" else 2

    @property
    def copies_keys(self) -> bool:
        """Whether q and k reach the matrix instructions as they are stored, and so need not pass through registers."""
        return self.request.kind == "gdn" and self.inputs[:2] == (BF16, BF16)

    @property
    def bands(self) -> tuple[str, ...]:
        """Of the keys' panel. `w` is k decayed to the chunk's end; under GDN's one decay, k stands in for it."""
        if self.copies_keys:
            return "k", "q", *("k_low", "q_low")[: self.limbs * self.has_lows]
        low = ("k_low", "q_low") if self.precision == "split" else ("k_low",) * (self.request.kind == "gdn")
        return "k", "q", *low, *("w", "w_low") * (self.request.kind == "kda")

    @property
    def key_turns(self) -> int:
        """For how many turns there is room for keys. Copies run a turn ahead of all else."""
        return 3 if self.copies_keys else 2

    def bands_of(self, name: str) -> list[int]:
        """The numbers of a matrix's bands: the high one, and the low one if it has one."""
        return [self.bands.index(band) for band in (name, f"{name}_low") if band in self.bands]

    @property
    def value_pitch(self) -> int:
        """Of v's rows in shared memory: 32 bytes past a multiple of 64, so that four rows hit different banks."""
        size = self.inputs[2].size
        return ((self.span * size + 31) // 64 * 64 + 32) // size

    @property
    def shared_bytes(self) -> int:
        tiles = self.key_turns * self.blocks * len(self.bands) + 4
        decays = self.blocks * BLOCK if self.request.kind == "kda" else 4
        chunk = tiles * SIDE * SIDE * BF16.size + CHUNK * self.value_pitch * self.inputs[2].size
        chunk += (2 * CHUNK + decays) * F32.size
        scratch = (3 * SIDE * PADDED + 2 * CHUNK + 4) * F32.size
        return self.tile.preparers * (2 * chunk + scratch)

    @property
    def refusal(self) -> str | None:
        """Why the tile cannot run the request, or None if it can."""
        target, tile = self.target, self.tile
        if tile.wgmma and target.name != "sm_90":
            return f"wgmma is sm_90's alone, and the target is {target.name}"
        if (tile.parts - 1) * self.span >= self.request.value_dim:
            return f"with BPV {tile.parts}, a workgroup would have none of the {self.request.value_dim} rows"
        state = tile.row_tiles * SIDE * self.blocks * BLOCK // target.wave_size
        operands = state // 2 * self.limbs * tile.wgmma  # It takes the whole rounded state at once.
        needed = max(state + operands + _REGISTERS_BESIDE_STATE, _PREPARER_REGISTERS[self.request.kind])
        resident = 4 * target.wave_size * math.ceil(self.threads / (4 * target.wave_size))  # Over four SIMD units.
        available = min(target.lane_registers, target.workgroup_registers // resident)
        if self.threads > target.max_threads or needed > available:
            return f"each of {self.threads} threads needs about {needed} registers, and can have {available}"
        if self.shared_bytes > target.shared_bytes:
            return f"it needs {self.shared_bytes} bytes of shared memory, and {target.name} has {target.shared_bytes}"
        return None
