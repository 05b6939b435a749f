"""The chunked kernel's tiles, the one rule of which are legal, and the geometry that follows from one."""

from __future__ import annotations

import itertools
import math
from dataclasses import dataclass, replace
from typing import Literal, NamedTuple

from deltawave.compiler.ir import BF16, F32
from deltawave.compiler.matrix import SIDE
from deltawave.compiler.shared_tile import BLOCK
from deltawave.compiler.targets import Target
from deltawave.compiler.values import Mask, Value
from deltawave.kernels.layer.request import Request
from deltawave.kernels.prefill.registers import Registers
from deltawave.kernels.prefill.route import Precision, Route

CHUNK = SIDE
LINE_BYTES = 128
PADDED = SIDE + 4
"""The length of a scratch matrix's rows, at which the lanes' rows fall into different banks."""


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
    fused: bool = False
    """Apply the conv, and the norm if BPV is 1, within the kernel."""


TILE_AXES = {"NP": (1, 2, 3, 4, 6, 8), "RT": (1, 2), "BPV": (1, 2, 4, 8, 16)}
TILES = tuple(itertools.starmap(ChunkTile, itertools.product(*TILE_AXES.values(), *[(False, True)] * 3)))

_OF_VALUES = ("v", "v_low", "z", "out")
_SPARE_STAGES = 2
_ALIGNING_BYTES = 80


@dataclass(frozen=True)
class ChunkSpec:
    route: Route
    target: Target
    tile: ChunkTile
    precision: Precision = "single"
    is_summary: bool = False
    may_norm: bool = True
    """If not, the norm stays a pass for the sake of another kernel of the call."""
    scan: Literal["forward", "reverse"] | None = None
    """Which of the backward pass's it is, if any."""

    @property
    def request(self) -> Request:
        return self.route.request

    @property
    def convolves(self) -> bool:
        return self.tile.fused and self.request.conv

    @property
    def norms(self) -> bool:
        """A token's norm needs all the rows of its head."""
        return self.tile.fused and self.request.norm and self.parts == 1 and self.may_norm and not self.is_summary

    @property
    def summary(self) -> ChunkSpec:
        """It has DK more rows, in more workgroups of the same size."""
        return replace(self, is_summary=True)

    @property
    def rows(self) -> int:
        return self.request.value_dim + self.request.key_dim * self.is_summary

    @property
    def parts(self) -> int:
        """The workgroups of a head. A summary has more than the tile says."""
        return math.ceil(self.rows / self.span) if self.is_summary else self.tile.parts

    @property
    def consumers(self) -> int:
        together = 4 if self.tile.wgmma else 1
        return together * math.ceil(self.request.value_dim / (self.tile.parts * self.tile.row_tiles * SIDE * together))

    @property
    def span(self) -> int:
        """A workgroup's rows of the state."""
        return self.consumers * self.tile.row_tiles * SIDE

    @property
    def threads(self) -> int:
        return (self.consumers + self.tile.producers) * self.target.wave_size

    @property
    def stages_output(self) -> bool:
        """Whether the consumers leave their output in the stage, for a producer to write to memory."""
        is_plain = self.tile.wgmma and not self.request.norm and self.route.inputs[2] is self.route.output
        return self.norms or (is_plain and not self.is_summary and not self.scan)

    @property
    def groups(self) -> int:
        """For each row, or each piece."""
        return self.request.value_heads * self.parts

    @property
    def blocks(self) -> int:
        return math.ceil(self.request.key_dim / BLOCK)

    @property
    def halves(self) -> int:
        """Into how many bf16 numbers the consumers' operands are split."""
        return 1 if self.precision == "single" else 2

    @property
    def keys(self) -> tuple[str, ...]:
        """A forward scan has outputs only for the norm's sake."""
        return ("k",) if self.is_summary or (self.scan == "forward" and not self.request.norm) else ("k", "q")

    @property
    def _has_exact_keys(self) -> bool:
        """Whether GDN's q and k are single bf16 numbers."""
        return self.route.inputs[:2] == (BF16, BF16) and not self.route.has_lows

    @property
    def rounds_queries(self) -> bool:
        """Whether the outputs come from a bf16 q that has lost a low half."""
        return self.subtiles == ("k", "q", "k_low") and "q" in self.keys and not self.scan

    @property
    def subtiles(self) -> tuple[str, ...]:
        """Of the keys' shared tile. `w` is k decayed to the chunk's end; under GDN's one decay, k stands in for it."""
        lows = ("k_low", "q_low")
        if self.request.kind == "kda":
            # In reverse, k updates the state. A forward scan without outputs may share that one's launch.
            updates = self.scan == "reverse" or (self.scan == "forward" and not self.request.norm)
            return "k", "q", *(lows if self.precision == "split" else lows[:updates]), "w", "w_low"
        # The norm's gradient is largest where q . k all but vanishes, and there needs all its digits.
        count = 2 if self.scan and self.request.norm else self.halves
        return "k", "q", *(() if self._has_exact_keys else lows[:count])

    @property
    def keys_to_end(self) -> str:
        return "w" if "w" in self.subtiles else "k"

    def subtiles_of(self, name: str) -> tuple[int, ...]:
        """The numbers of a matrix's subtiles: the high one, and the low one if it has one."""
        return tuple(self.subtiles.index(x) for x in (name, f"{name}_low") if x in self.subtiles)

    @property
    def fetched(self) -> tuple[str, ...]:
        """The operands that are copied into each stage."""
        has_lows = self.route.has_lows and not self.convolves
        return *self.keys, *(f"{x}_low" for x in self.keys if has_lows and f"{x}_low" in self.subtiles), "v"

    @property
    def fetched_bytes(self) -> int:
        """In whole lines."""
        sizes = {x: 2 if self.convolves else dtype.size for x, dtype in zip("qkv", self.route.inputs, strict=True)}
        return CHUNK * LINE_BYTES * sum(math.ceil(self.columns(x) * sizes[x[0]] / LINE_BYTES) for x in self.fetched)

    @property
    def converted(self) -> tuple[str, ...]:
        """Those that the prologue then rewrites."""
        if self.convolves:
            return self.fetched
        return self.keys if self.request.kind == "gdn" and self.route.inputs[:2] != (BF16, BF16) else ()

    def columns(self, name: str) -> int:
        """An operand's, in a stage."""
        return self.span if name in _OF_VALUES else self.blocks * BLOCK

    def channel(self, name: str, column: Value, first_row: Value) -> tuple[Value, Mask]:
        """The channel of one of those, for the workgroup with these rows of the state; and whether it exists."""
        if name in _OF_VALUES:
            size = self.request.value_dim
            return first_row + column, self.span * self.parts == size or first_row + column < size
        return column, self.request.key_dim % BLOCK == 0 or column < self.request.key_dim

    @property
    def value_pitch(self) -> int:
        """Of v's rows in shared memory: 32 bytes past a multiple of 64, so that four rows hit different banks."""
        size = self.route.inputs[2].size
        return ((self.span * size + 31) // 64 * 64 + 32) // size

    @property
    def stage_decays(self) -> int:
        return self.blocks * BLOCK if self.request.kind == "kda" else 4

    @property
    def stage_scales(self) -> int:
        return 3 if self.scan else 2

    @property
    def stages(self) -> int:
        """A ring needs one for each producer and one for the consumers. More let the producers get ahead."""
        producers = self.tile.producers
        if not self.target.has_mbarriers:
            return 2 * producers
        fitting = (self.target.shared_bytes - self._fixed_bytes) // self._stage_bytes
        return max(producers + 1, min(fitting, producers + 1 + _SPARE_STAGES))

    @property
    def shared_bytes(self) -> int:
        return self.stages * self._stage_bytes + self._fixed_bytes

    @property
    def _stage_bytes(self) -> int:
        tiles = (self.blocks * len(self.subtiles) + 2) * SIDE * BLOCK * BF16.size
        words = self.stage_scales * CHUNK + self.stage_decays + 2 + 4 * self.target.has_mbarriers
        return tiles + CHUNK * self.value_pitch * self.route.inputs[2].size + 4 * words

    @property
    def _fixed_bytes(self) -> int:
        scratch = self.tile.producers * (SIDE * PADDED + CHUNK * (1 + (self.request.kind == "gdn")) + 1) * F32.size
        has_first_low = replace(self, is_summary=False).rounds_queries
        return scratch + has_first_low * self.blocks * SIDE * BLOCK * BF16.size + _ALIGNING_BYTES

    @property
    def registers(self) -> Registers:
        return Registers(self)

    @property
    def refusal(self) -> str | None:
        """Why the tile cannot run the request, or None if it can."""
        target, tile = self.target, self.tile
        if tile.wgmma and target.name != "sm_90":
            return f"wgmma is sm_90's alone, and the target is {target.name}"
        if (tile.parts - 1) * self.span >= self.request.value_dim:
            return f"with BPV {tile.parts}, a workgroup would have none of the {self.request.value_dim} rows"
        needed, available = self.registers.needed, self.registers.available()
        if self.threads > target.max_threads or needed > available:
            return f"each of {self.threads} threads needs about {needed} registers, and can have {available}"
        if self.shared_bytes > target.shared_bytes:
            return f"it needs {self.shared_bytes} bytes of shared memory, and {target.name} has {target.shared_bytes}"
        return None
