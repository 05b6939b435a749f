"""A workgroup's memory in the stretch kernel. What shared memory has no room for lies in the workspace."""

from __future__ import annotations

import math
from dataclasses import replace

from deltawave.compiler.control import group_id
from deltawave.compiler.ir import BF16, F32, DType
from deltawave.compiler.matrix import SIDE
from deltawave.compiler.shared_tile import BLOCK, SharedTile
from deltawave.compiler.targets import Target
from deltawave.compiler.tensor import Tensor
from deltawave.compiler.trace import current
from deltawave.compiler.values import Index, Value
from deltawave.kernels.backward.matrix.checkpoints import STRETCH
from deltawave.kernels.backward.matrix.lane import QUARTET, QUARTETS, TILES, Lane, locate_token, residents, waves
from deltawave.kernels.formula import Formula
from deltawave.kernels.layer.arguments import LayerArguments
from deltawave.kernels.layer.request import Request
from deltawave.kernels.layer.signature import LayerSignature
from deltawave.kernels.plan import Scratch
from deltawave.kernels.prefill.spec import CHUNK

MOST_STAGE_BLOCKS = 2
_SMALL_BYTES = {"gdn": 3 << 10, "kda": 10 << 10}
"""Of the tensors that are always shared, but for the stages."""


def staged(request: Request) -> tuple[str, ...]:
    """What a block has of the channels of v. Behind a norm, dO has a low half too."""
    return "d_raw", "d_updates", "residuals", "d_updates_low", "residuals_low", *["d_raw_low"] * request.norm


def stage_blocks(signature: LayerSignature, target: Target) -> int:
    """How many blocks each of the two stages has: more than one only if shared memory still holds all `residents`."""
    movable = sum(math.prod(shape) * dtype.size for dtype, shape in _movable(signature).values())
    needed = _fixed_bytes(signature.request, MOST_STAGE_BLOCKS) + movable
    fits = needed * residents(signature.request) <= target.shared_bytes
    return MOST_STAGE_BLOCKS if target.copies_async and fits else 1


def block_tile(args: LayerArguments, block: Index) -> SharedTile:
    count = 2 * stage_blocks(args.signature, current().target)
    return SharedTile.shared("stages", count, len(staged(args.request)) * TILES, 1)(block & (count - 1))


def pair_memory(args: LayerArguments) -> Tensor:
    """Once a head's blocks are done, its pairs take the stages' last two. Stages of two thus leave the first free."""
    return block_tile(args, -2).memory


def workspace(signature: LayerSignature, target: Target) -> dict[str, Scratch]:
    room, found = target.shared_bytes - _fixed_bytes(signature.request, stage_blocks(signature, target)), {}
    for name, (dtype, shape) in _movable(signature).items():
        if (size := math.prod(shape) * dtype.size) <= room:
            room -= size
        else:
            found[name] = Scratch(dtype, Formula.of("workgroups"), (1, *shape))
    return found


def _fixed_bytes(request: Request, blocks: int) -> int:
    return _SMALL_BYTES[request.kind] + 2 * blocks * len(staged(request)) * STRETCH * BLOCK * BF16.size


def tensor(args: LayerArguments, name: str) -> Tensor:
    dtype, shape = _movable(args.signature)[name]
    return args[name][group_id()] if name in args else Tensor.shared(name, dtype, *shape)


def key_halves(signature: LayerSignature) -> int:
    return 1 if signature.type_of("k") is BF16 and not signature.request.conv else 2


def key_tile(args: LayerArguments) -> SharedTile:
    """GDN's q, above k, above k's low half."""
    memory = tensor(args, "key_tile")
    return SharedTile(memory if "key_tile" in args else replace(memory, buffer=replace(memory.buffer, alignment=512)))


def _movable(signature: LayerSignature) -> dict[str, tuple[DType, tuple[int, ...]]]:
    """In the order of their need. The planes' padding keeps the banks of a wave's quartets apart."""
    request, channels = signature.request, waves(signature.request) * SIDE
    planes = {"planes": (F32, (_count_planes(request), QUARTETS, CHUNK * channels + 8))}
    if request.kind == "kda":
        return {**planes}
    tile = channels // BLOCK, (1 + key_halves(signature)) * STRETCH, BLOCK
    return {"key_tile": (BF16, tile), "flows": (F32, (3, waves(request), STRETCH)), **planes}


def _count_planes(request: Request) -> int:
    return 2 if request.kind == "gdn" else 3 if request.group == 1 else 5


class Planes:
    """Each has an f32 number for every token and channel. The first two sum the gradients of q and k.

    KDA has q, beta k and the decays in the last three. If a key head has one value head, the gradients replace them.
    """

    def __init__(self, args: LayerArguments) -> None:
        self._request, memory, count = args.request, tensor(args, "planes"), _count_planes(args.request)
        self._memory = replace(memory, strides=(*memory.strides[:2], waves(args.request) * SIDE, 1))
        self.q, self.k, self.decays = range(count - 3, count)

    def line(self, plane: int, token: Value) -> Tensor:
        tile, quartet = locate_token(self._request, token)
        return self._memory[plane, quartet, tile * QUARTET + token % QUARTET]

    def places(self, plane: Index, lane: Lane, row: Index = 0) -> list[Tensor]:
        """For each of a lane's tokens, from one of its channels."""
        return [self._memory[plane, lane.quartet, i].starting_at(lane.channel + row) for i in range(TILES * QUARTET)]
