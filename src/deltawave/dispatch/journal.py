"""Choosing how a GPU takes a call with a journal: the pin if there is one, else the measured rows' nearest kin."""

from __future__ import annotations

import bisect
import functools
import itertools
import math
from dataclasses import replace
from typing import NamedTuple

from deltawave.compiler.ir import F32, DType
from deltawave.compiler.targets import Target
from deltawave.dispatch.ids import parse_id
from deltawave.dispatch.select import AUTO
from deltawave.dispatch.space import resolve
from deltawave.kernels.config import Config
from deltawave.kernels.journal.spec import JournalSpec
from deltawave.kernels.request import Request
from deltawave.kernels.spec import Spec, legal_tiles

_BAND_HEADS = 128, 1024
"""A call's heads, rows times Hv: up to one for each processor, up to as many as run at once, or more."""

_HEAD_SIZE = 128, 128
_BLOCKS = 4, 2, 1


class Defaults(NamedTuple):
    """Ids for each band of heads. All of one state's have the same WTK and columns, and so give the same bits."""

    one_token: tuple[str, str, str]
    several: tuple[str, str, str]


_STREAMING = "+max_registers=128+state_load_hint=streaming"
_TILE_16, _TILE_32 = f"nw4_wtk8_bpv4{_STREAMING}", f"nw4_wtk8_bpv4+interleave_cols{_STREAMING}"

# By the state's bytes per element. Measured on an H100 for GDN 16/32, at batch 1, 16 and 128.
_DEFAULTS = {
    2: Defaults(
        ("nw16_wtk8_bpv2+prefetch=all", f"{_TILE_16}+prefetch=state", _TILE_16),
        ("nw8_wtk8_bpv2+prefetch=all", _TILE_16, _TILE_16),
    ),
    4: Defaults(
        ("nw16_wtk8_bpv2+interleave_cols+prefetch=all", _TILE_32, _TILE_32),
        ("nw8_wtk8_bpv1+interleave_cols+prefetch=all", _TILE_32, _TILE_32),
    ),
}


@functools.cache
def choose_journal(
    request: Request,
    target: Target,
    depth: int,
    output: DType,
    *,
    several: bool,
    keys: DType = F32,
    pin: str | None = None,
) -> tuple[JournalSpec, ...]:
    """A spec for each band."""
    recurrence = replace(request, conv=False, norm=False)
    if pin in (None, AUTO):
        defaults = _DEFAULTS[request.state.size]
        configs = [_adapted(parse_id(x), recurrence, target) for x in defaults[several]]
    else:
        configs = [parse_id(str(pin))] * (len(_BAND_HEADS) + 1)
    tilings = (resolve(recurrence, target, x)[0] for x in configs)
    # Keys that are widened as they arrive need no more room than f32 ones, so their type never changes the block.
    ways = list(itertools.product(_BLOCKS if several else (1,), (keys, F32)))
    return tuple(_fitting([JournalSpec(x, depth, output, *way) for way in ways], request) for x in tilings)


def band_of(heads: int) -> int:
    return bisect.bisect_left(_BAND_HEADS, heads)


def _adapted(measured: Config, request: Request, target: Target) -> Config:
    """The tile that fits the registers and coalesces, with a workgroup and a lane's load like the measured ones."""
    if target.family == "nvidia" and (request.key_dim, request.value_dim) == _HEAD_SIZE and request.layout == "dk":
        return measured
    threads = min(256, 32 * measured.tile.waves)
    load = 32 if request.key_dim <= _HEAD_SIZE[0] else 64  # Larger records leave room for fewer workgroups.
    specs = [Spec(request, target, Config(tile)) for tile in legal_tiles(request, target)]

    def row_cost(spec: Spec) -> tuple[float, ...]:
        return spec.columns > 32, spec.scatter, abs(math.log(spec.columns / 16))

    def load_cost(spec: Spec) -> float:
        return abs(math.log(spec.rows * spec.columns / load)) + abs(math.log(spec.threads / threads))

    # WTK follows from the request alone, so that the bits agree.
    row_lanes = min((x for x in specs if x.rows * x.columns <= 128), key=row_cost, default=specs[-1]).tile.row_lanes
    tile = min((spec for spec in specs if spec.tile.row_lanes == row_lanes), key=load_cost).tile
    return Config.of(tile, measured.knobs | {"max_registers": 0})


def _fitting(specs: list[JournalSpec], request: Request) -> JournalSpec:
    """The first that shared memory has room for."""
    least, target = specs[-1], specs[-1].tiling.target
    fitting = next((spec for spec in specs if spec.shared_bytes(request) <= target.shared_bytes), None)
    if fitting is None:
        journal = f"a journal of depth {least.depth} at head size {request.key_dim}/{request.value_dim}"
        needs = f"{least.shared_bytes(request)} bytes of shared memory"
        raise ValueError(f"{journal} needs {needs}; {target.name} has {target.shared_bytes}")
    return fitting
