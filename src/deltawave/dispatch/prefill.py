"""Choosing prefill's configuration: a tile of the chunked kernel, or else one of decode's, token by token."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

from deltawave.compiler.ir import DType
from deltawave.compiler.targets import Target
from deltawave.dispatch.ids import PinRefused, format_id
from deltawave.dispatch.prefill_ids import format_tile, is_chunked_id, parse_tile
from deltawave.dispatch.select import AUTO, choose
from deltawave.kernels.prefill.launches import Route
from deltawave.kernels.prefill.spec import TILES, ChunkSpec, ChunkTile, Precision
from deltawave.kernels.request import Request
from deltawave.kernels.spec import Spec


@dataclass(frozen=True)
class PrefillChoice:
    route: Route
    specs: tuple[ChunkSpec, ...] | Spec
    """One for each of the route's precisions; or decode's."""
    max_heads: int | None
    """It serves calls of up to this many rows times value heads."""
    reason: str

    @property
    def id(self) -> str:
        return format_id(self.specs.config) if isinstance(self.specs, Spec) else format_tile(self.specs[0].tile)


def choose_prefill(
    request: Request, target: Target, inputs: tuple[DType, DType, DType], strength: float | None, pin: str | None = None
) -> tuple[PrefillChoice, ...]:
    """A choice for each range of call sizes, smallest first. All of them give the same bits."""
    route, pin = Route.of(request, inputs, strength, chunked=True), None if pin == AUTO else pin
    objection = _objection(route, target)
    if pin is not None and is_chunked_id(pin):
        tile = parse_tile(pin)
        if reason := objection or _spec(route, target, tile, route.precisions[0]).refusal:
            raise PinRefused(f"config {format_tile(tile)!r}: {reason}")
        return (PrefillChoice(route, _specs(route, target, tile, tile), None, "pinned"),)
    if pin is not None or objection:
        route = Route.of(request, inputs, strength, chunked=False)
        reason = "pinned, token by token" if pin else f"token by token, with decode's tile, since {objection}"
        return (PrefillChoice(route, choose(route.recurrence, target, pin)[-1].spec, None, reason),)
    return _from_table(route, target)


@functools.cache
def _from_table(route: Route, target: Target) -> tuple[PrefillChoice, ...]:
    bands = [(64, ChunkTile(4, 1, 2, True)), (None, ChunkTile(4, 1, 1, True))]
    return tuple(PrefillChoice(route, _specs(route, target, tile, bands[-1][1]), n, "table") for n, tile in bands)


def for_heads(choices: Sequence[PrefillChoice], heads: int | None) -> PrefillChoice:
    """None stands for a large call."""
    return next(x for x in choices if x.max_heads is None or (heads is not None and heads <= x.max_heads))


def legal_tiles(route: Route, target: Target, precision: Precision | None = None) -> list[ChunkTile]:
    return [tile for tile in TILES if not _spec(route, target, tile, precision or route.precisions[0]).refusal]


def _objection(route: Route, target: Target) -> str | None:
    if not route.precisions:
        return "the chunked kernel needs q, k and v in 16 bits"
    if all(legal_tiles(route, target, precision) for precision in route.precisions):
        return None
    smallest = _spec(route, target, ChunkTile(1, 1, 1), route.precisions[-1])
    return smallest.refusal if smallest.lacks_instruction else f"no tile fits {target.name} at this head size"


def _spec(route: Route, target: Target, tile: ChunkTile, precision: Precision) -> ChunkSpec:
    return ChunkSpec(route.recurrence, target, tile, precision, route.inputs)


def _specs(route: Route, target: Target, tile: ChunkTile, for_redo: ChunkTile) -> tuple[ChunkSpec, ...]:
    """Each tile, or the legal one nearest to it."""

    def nearest(wanted: ChunkTile, precision: Precision) -> ChunkSpec:
        spec = _spec(route, target, wanted, precision)

        def distance(other: ChunkTile) -> tuple[float, ...]:
            unused = replace(spec, tile=other).span * other.parts / route.request.value_dim
            gaps = [abs(math.log(x / y)) for x, y in zip(other[:3], wanted[:3], strict=True)]
            return (2 * gaps[0] + 0.1 * gaps[1] + gaps[2] + math.log(unused) + 0.5 * (other.wgmma != wanted.wgmma), *gaps)

        return spec if not spec.refusal else replace(spec, tile=min(legal_tiles(route, target, precision), key=distance))

    return tuple(map(nearest, (tile, for_redo), route.precisions))
