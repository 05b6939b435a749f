"""Choosing prefill's configuration: a tile of the chunked kernel, or else one of decode's, token by token."""

from __future__ import annotations

import functools
import math
from collections.abc import Mapping
from dataclasses import dataclass

from deltawave.compiler.targets import Target
from deltawave.dispatch.ids import PinRefused, format_chunk_id, format_id, is_chunk_id, parse_chunk_id
from deltawave.dispatch.select import AUTO, choose
from deltawave.dispatch.table import SIZES, Size, Table, prefill_table_for
from deltawave.kernels.prefill.launches import Inputs, Pipeline, Route
from deltawave.kernels.prefill.spec import TILES, ChunkSpec, ChunkTile, Precision
from deltawave.kernels.request import Request
from deltawave.kernels.spec import Spec

_LEAST_PIECES = 8
_LEAST_LONG_ROW = 4096
_PIECE_GRAIN = 64


@dataclass(frozen=True)
class PrefillChoice:
    pipeline: Pipeline
    reason: str
    dropped: tuple[str, ...] = ()

    @property
    def id(self) -> str:
        specs = self.pipeline.specs
        return format_id(specs.config) if isinstance(specs, Spec) else format_chunk_id(specs[0].tile)


def size_of(rows: int, tokens: int, heads: int, processors: int) -> Size:
    """A call's, with `tokens` in all: whether its heads fill the GPU, could each take two processors, or many."""
    if 0 < rows * heads * _LEAST_PIECES <= processors and tokens >= rows * _LEAST_LONG_ROW:
        return "long"
    return "few" if 0 < rows * heads * 2 <= processors else "many"


def possible_sizes(heads: int, processors: int) -> set[Size]:
    return {
        size_of(rows, rows * length, heads, processors) for rows in (1, processors) for length in (1, _LEAST_LONG_ROW)
    }


def piece_tokens(rows: int, tokens: int, groups: int, processors: int) -> int:
    """The length of a piece, such that all of them, with `groups` workgroups each, are resident at once."""
    pieces = max(1, processors // groups - (rows - 1))  # Each further row may leave a short one.
    return _PIECE_GRAIN * max(1, math.ceil(tokens / (pieces * _PIECE_GRAIN)))


def choose_prefill(
    request: Request, target: Target, inputs: Inputs, strength: float | None, pin: str | None = None
) -> Mapping[Size, PrefillChoice]:
    route, pin = Route.of(request, inputs, strength), None if pin == AUTO else pin
    objection, table = _objection(route, target), prefill_table_for(target, request.kind)
    if pin is not None and is_chunk_id(pin):
        tile = parse_chunk_id(pin)
        if reason := objection or _spec(route, target, tile, route.precisions[0]).refusal:
            raise PinRefused(f"config {format_chunk_id(tile)!r}: {reason}")
        return dict.fromkeys(SIZES, PrefillChoice(_pipeline(route, target, tile, table), "pinned"))
    if pin is not None or objection:
        route = Route.of(request, inputs, strength, chunked=False)
        reason = "pinned, token by token" if pin else f"token by token, with decode's tile, since {objection}"
        choice = choose(route.recurrence, target, pin)[-1]
        return dict.fromkeys(SIZES, PrefillChoice(Pipeline(route, choice.spec), reason, choice.dropped))
    return _from_table(route, target, table)


def legal_tiles(route: Route, target: Target) -> list[ChunkTile]:
    return [] if _objection(route, target) else _fitting(route, target, route.precisions[0])


@functools.cache
def _from_table(route: Route, target: Target, table: Table) -> Mapping[Size, PrefillChoice]:
    choices = {}
    source = f"the shipped table for {table.target}" if table.origin == "shipped" else f"the table {table.origin}"
    if table.target != target.name:
        source = f"borrowed from {source}; not measured on {target.name}"
    for size, tile in _tiles(route, target, table).items():
        objection = _spec(route, target, tile, route.precisions[0]).refusal
        reason = f"{source}; its tile gave way to the nearest legal one, since {objection}" if objection else source
        choices[size] = PrefillChoice(_pipeline(route, target, tile, table), reason)
    return choices


def _tiles(route: Route, target: Target, table: Table) -> Mapping[Size, ChunkTile]:
    tiles = table.prefill[route.request.kind]
    if table.target == target.name:
        return tiles
    # Without wgmma each wave reads the keys for itself, so with a whole head in the workgroup it takes twice the rows.
    return {size: x._replace(wgmma=False, row_tiles=2 if x.parts == 1 else x.row_tiles) for size, x in tiles.items()}


@functools.cache
def _objection(route: Route, target: Target) -> str | None:
    if not route.precisions:
        return "the chunked kernel needs q, k and v in 16 bits"
    if target.matrix is None:
        return f"{target.name} has no matrix instruction that deltawave uses"
    fits = all(_fitting(route, target, precision) for precision in route.precisions)
    return None if fits else f"no tile of the chunked kernel fits {target.name} at this head size"


@functools.cache
def _fitting(route: Route, target: Target, precision: Precision) -> list[ChunkTile]:
    return [tile for tile in TILES if not _spec(route, target, tile, precision).refusal]


def _spec(route: Route, target: Target, tile: ChunkTile, precision: Precision) -> ChunkSpec:
    return ChunkSpec(
        route.recurrence, target, tile, precision, route.inputs, route.has_lows, "piece" if tile.pieces else "row"
    )


@functools.cache
def _pipeline(route: Route, target: Target, tile: ChunkTile, table: Table) -> Pipeline:
    """The kernel that redoes heads seldom has work, so one tile serves it for all sizes and pins."""

    def nearest(wanted: ChunkTile, precision: Precision) -> ChunkSpec:
        def distance(other: ChunkTile) -> tuple[float, ...]:
            preparers, strips, parts = (abs(math.log(x / y)) for x, y in zip(other[:3], wanted[:3], strict=True))
            padding = math.log(_spec(route, target, other, precision).span * other.parts / route.request.value_dim)
            return other != wanted, 2 * preparers + parts + padding + 0.1 * strips + 0.5 * (other.wgmma != wanted.wgmma)

        fitting = _fitting(route, target, precision)
        alike = [x for x in fitting if x.pieces == wanted.pieces] or fitting
        return _spec(route, target, min(alike, key=distance), precision)

    first, *redo = route.precisions
    return Pipeline(route, (nearest(tile, first), *(nearest(_tiles(route, target, table)["few"], x) for x in redo)))
