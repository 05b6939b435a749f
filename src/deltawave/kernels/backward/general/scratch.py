"""A workgroup's own matrices. They are in the workspace, since at most head sizes no shared memory would hold them."""

from __future__ import annotations

import math
from dataclasses import dataclass, fields, replace

from deltawave.compiler.ir import F32
from deltawave.compiler.targets import Target
from deltawave.compiler.tensor import Tensor
from deltawave.compiler.values import Index
from deltawave.kernels.layer.request import Request

CHUNK = 16
SEGMENT_CHUNKS = 8
"""With 128/128 heads, a segment's states and factors then fill about a core's second cache."""
SEGMENT = CHUNK * SEGMENT_CHUNKS


@dataclass(frozen=True)
class Factors:
    """What a chunk's forward sweep leaves for its reverse one. Matrices have a row for each token."""

    state: Tensor
    """`[DK, DV]`, before the chunk."""
    q: Tensor
    k: Tensor
    log2_decays: Tensor
    decays: Tensor
    q_from_start: Tensor
    k_from_start: Tensor
    k_to_end: Tensor
    chunk_decay: Tensor
    """The two rows of `gate.split_decay`."""
    residuals: Tensor
    updates: Tensor
    outputs: Tensor
    """Before the scale and the norm, which alone needs them."""
    qk: Tensor
    kk: Tensor
    q_scales: Tensor
    k_scales: Tensor
    betas: Tensor


@dataclass(frozen=True)
class Gradients:
    """Of the chunk at hand."""

    state: Tensor
    q: Tensor
    k: Tensor
    k_to_end: Tensor
    """Once used, it gives way to those of the log decays."""
    chunk_decay: Tensor
    with_k: Tensor
    """Of the state's product with the keys, and so minus that of v."""
    updates: Tensor
    outputs: Tensor
    qk: Tensor
    kk: Tensor
    A_log: Tensor
    """This and the next two are summed over the row's chunks."""
    dt_bias: Tensor
    norm_weight: Tensor


_SHARED = {"qk": (CHUNK, CHUNK), "kk": (CHUNK, CHUNK), "q_scales": (CHUNK,), "k_scales": (CHUNK,), "betas": (CHUNK,)}


class Layout:
    """The gradients, and then the factors of each of a segment's chunks."""

    def __init__(self, request: Request, target: Target) -> None:
        keys, values, decays = (CHUNK, request.key_dim), (CHUNK, request.value_dim), (CHUNK, request.decays)
        self._padding = target.vector_bytes // F32.size  # Or a column would fall into few of a cache's sets.
        self._shapes = {
            "state": (request.key_dim, request.value_dim),
            "A_log": (CHUNK, 1),
            "chunk_decay": (2, request.key_dim),
            **dict.fromkeys(("q", "k", "q_from_start", "k_from_start", "k_to_end"), keys),
            **dict.fromkeys(("residuals", "updates", "outputs", "with_k", "norm_weight"), values),
            **dict.fromkeys(("log2_decays", "decays", "dt_bias"), decays),
        }
        self.size = self._size(Gradients) + SEGMENT_CHUNKS * self._size(Factors)

    def gradients(self, memory: Tensor) -> Gradients:
        shared = {name: Tensor.shared(f"d_{name}", F32, *_SHARED[name]) for name in ("qk", "kk")}
        return Gradients(**self._views(Gradients, memory), **shared)

    def factors(self, memory: Tensor, chunk: Index) -> Factors:
        own = memory.starting_at(chunk * self._size(Factors) + self._size(Gradients))
        shared = {name: Tensor.shared(name, F32, SEGMENT_CHUNKS, *shape)[chunk] for name, shape in _SHARED.items()}
        return Factors(**self._views(Factors, own), **shared)

    def _padded(self, kind: type) -> dict[str, tuple[int, int]]:
        shapes = {x.name: self._shapes[x.name] for x in fields(kind) if x.name not in _SHARED}
        step = self._padding
        return {name: (rows, (-(-columns // step) | 1) * step) for name, (rows, columns) in shapes.items()}

    def _size(self, kind: type) -> int:
        return sum(map(math.prod, self._padded(kind).values()))

    def _views(self, kind: type, memory: Tensor) -> dict[str, Tensor]:
        views = {}
        for name, (rows, pitch) in self._padded(kind).items():
            views[name], memory = replace(memory, strides=(pitch, 1)), memory.starting_at(rows * pitch)
        return views
