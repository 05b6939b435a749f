"""A prepared chunk in shared memory. There are two for each wave that prepares: one to fill, and one to be scanned."""

from __future__ import annotations

from collections.abc import Sequence

from deltawave.compiler.ir import BF16, F32, DType
from deltawave.compiler.matrix import COLUMNS, Place
from deltawave.compiler.tensor import Tensor
from deltawave.compiler.values import Index, Value
from deltawave.kernels.prefill.spec import BLOCK, CHUNK, ChunkSpec


class Tiles:
    """Split tiles, kept lane by lane: a lane reads just what the same lane of another wave wrote."""

    def __init__(self, memory: Tensor, pieces: int, place: Place) -> None:
        self._memory, self._pieces, self._place = memory, pieces, place

    def put(self, number: Index, pieces: Sequence[Value]) -> None:
        for i, piece in enumerate(pieces[: self._pieces]):
            self._memory[number, i, self._place.lane].store(piece)

    def get(self, number: Index, pieces: int = 2) -> list[Value]:
        count = min(pieces, self._pieces)
        return [self._memory[number, i, self._place.lane].load(self._place.width) for i in range(count)]


class Handoff:
    def __init__(self, spec: ChunkSpec, place: Place, slot: Value) -> None:
        def shared(name: str, dtype: DType, *shape: int) -> Tensor:
            return Tensor.shared(name, dtype, 2 * spec.tile.preparers, *shape)[slot]

        def tiles(name: str, count: int, pieces: int) -> Tiles:
            return Tiles(shared(name, BF16, count, pieces, spec.target.wave_size, place.width), pieces, place)

        self.q, self.k = (tiles(name, 2 * spec.blocks, spec.pieces_of(name)) for name in "qk")
        self.m = tiles("m", 1, spec.pieces)
        # Z, transposed. Its rounding would reach directions that no key corrects, and so would pile up.
        self.z = tiles("z", 2 * spec.blocks, 2)
        self.q_scales, self.k_scales = (shared(f"{name}_scales", F32, CHUNK) for name in "qk")
        self.decay = shared("decay", F32, spec.blocks * BLOCK if spec.request.kind == "kda" else 4)
        self._values = shared("values", spec.inputs[2], COLUMNS, CHUNK // COLUMNS, spec.value_pitch)

    def values(self, quartet: Index, member: Index) -> Tensor:
        """v of the token `4 * quartet + member`. What the lanes read together lies in adjacent rows."""
        return self._values[member, quartet]
