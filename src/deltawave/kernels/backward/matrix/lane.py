"""Which of a stretch's tokens, and which channels of q and k, a lane of the stretch kernel has."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass

from deltawave.compiler.matrix import SIDE, FragmentLayout
from deltawave.compiler.tensor import Tensor
from deltawave.compiler.trace import current
from deltawave.compiler.values import Value, concat
from deltawave.kernels.backward.matrix.checkpoints import STRETCH
from deltawave.kernels.layer.chunk import Chunk
from deltawave.kernels.layer.request import Request
from deltawave.kernels.prefill.spec import CHUNK

TILES = STRETCH // SIDE
QUARTET = 4
"""A lane's columns of a tile, on every target that has this kernel."""
QUARTETS = SIDE // QUARTET
MAX_KEY_DIM = 8 * SIDE


def waves(request: Request) -> int:
    """One for each strip of 16 channels."""
    return TILES * math.ceil(request.key_dim / (TILES * SIDE))


def threads(request: Request) -> int:
    return waves(request) * current().target.wave_size


def residents(request: Request) -> int:
    """How many workgroups a processor has registers for. Its shared memory may hold fewer."""
    return MAX_KEY_DIM // (waves(request) * SIDE)


def locate_token(request: Request, token: Value) -> tuple[Value, Value]:
    """Its tile, and its quartet there."""
    chunk, quartet = token // CHUNK, token % CHUNK // QUARTET
    return (quartet, chunk) if request.kind == "kda" else (chunk, quartet)


@dataclass(frozen=True)
class Stretch(Chunk):
    number: Value
    """Among those of all rows. One that lies outside its row has no tokens."""


class Lane:
    """A wave's tiles have its strip of channels in their rows, and tokens in their columns.

    For GDN a tile is a chunk. For KDA, tile t has the tokens 4 t to 4 t + 3 of each chunk. A lane's quartets then make
    up one chunk, so that it can follow a channel's decay from token to token without its neighbours.
    """

    def __init__(self, stretch: Stretch, wave: Value) -> None:
        self.stretch, self.wave, self.args = stretch, wave, stretch.head.args
        self.request, self.layout = self.args.request, FragmentLayout.here()
        self.quartet, self.channel = self.layout.column // QUARTET, wave * SIDE + self.layout.row

    @property
    def pair_tiles(self) -> tuple[Value, list[Value]]:
        """Of a matrix with tokens in its rows too: the wave's row of tiles, and its columns."""
        count = TILES * TILES // waves(self.request)
        return self.wave % TILES, [self.wave // TILES * count + i for i in range(count)]

    def scalars(self, vector: Tensor) -> list[Value]:
        """This lane's, of one for each of the stretch's tokens."""
        tile_step, quartet_step = (QUARTET, CHUNK) if self.request.kind == "kda" else (CHUNK, QUARTET)
        starts = (self.quartet * quartet_step + tile * tile_step for tile in range(TILES))
        return [x for start in starts for x in vector.starting_at(start).load(QUARTET)]


def columns_of(tiles: Sequence[Value]) -> list[Value]:
    return [tile[j::QUARTET] for tile in tiles for j in range(QUARTET)]


def as_tiles(tokens: Sequence[Value]) -> list[Value]:
    quartets = (tokens[first : first + QUARTET] for first in range(0, len(tokens), QUARTET))
    return [concat(x[i] for i in range(tokens[0].width) for x in quartet) for quartet in quartets]


def times(xs: Sequence[Value], ys: Sequence[Value]) -> list[Value]:
    return [x * y for x, y in zip(xs, ys, strict=True)]
