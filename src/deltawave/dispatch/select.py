"""Choosing a GPU configuration: the pin if there is one, else the table's rows, else their nearest legal kin."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

from deltawave.compiler.targets import Target
from deltawave.dispatch.ids import CPU_ID, PinRefused, is_chunk_id, parse_chunk_id, parse_id
from deltawave.dispatch.space import resolve
from deltawave.dispatch.table import Band, Case, Table, table_for
from deltawave.kernels.config import Config, Tile
from deltawave.kernels.knobs import KNOBS
from deltawave.kernels.request import Request
from deltawave.kernels.spec import Spec, legal_tiles, refusal

AUTO = "auto"


@dataclass(frozen=True)
class Choice:
    spec: Spec
    dropped: tuple[str, ...]
    max_batch: int | None
    reason: str


def choose(request: Request, target: Target, pin: str | None = None) -> tuple[Choice, ...]:
    """A choice for each range of batch sizes, smallest first. All of them give the same bits."""
    if pin not in (None, AUTO):
        spec, dropped = resolve(request, target, parse_id(str(pin)))
        return (Choice(spec, tuple(dropped), None, "pinned"),)
    return _from_table(request, target, table_for(target, Case.of(request)))


@functools.cache
def _from_table(request: Request, target: Target, table: Table) -> tuple[Choice, ...]:
    bands = table.rows[Case.of(request)]
    reason = (
        f"the {table.origin} table for {table.target}" if table.origin == "shipped" else f"the table {table.origin}"
    )
    if credit := table.credit(Case.of(request)):
        reason += f" ({credit})"
    if table.target != target.name:
        reason = f"borrowed from {reason}; not measured on {target.name}"
    if objection := next(filter(None, (_objection(request, target, band.config.tile) for band in bands)), None):
        bands = _fall_back(request, target, table, bands)
        reason += f"; its tile gave way to one chosen by register footprint, since {objection}"
    choices = tuple(_choice(request, target, table, band, reason) for band in bands)
    same_bits = len({choice.spec.rounding for choice in choices}) == 1
    return choices if same_bits and target.family == "nvidia" else choices[-1:]


def for_batch(choices: Sequence[Choice], batch: int | None) -> Choice:
    """None stands for a large batch."""
    return next(x for x in choices if x.max_batch is None or (batch is not None and batch <= x.max_batch))


def check_cpu_pin(pin: str | None) -> None:
    if pin not in (None, AUTO, CPU_ID):
        (parse_chunk_id if is_chunk_id(str(pin)) else parse_id)(str(pin))
        raise PinRefused(f"config {pin!r} is a GPU's; the CPU has no tiles, and the one configuration {CPU_ID!r}")


def _choice(request: Request, target: Target, table: Table, band: Band, reason: str) -> Choice:
    as_measured = (request.key_dim, request.value_dim) == table.head_size and request.layout == "dk"
    knobs = {name: value for name, value in band.config.settings if as_measured or not KNOBS[name].is_occupancy}
    if not as_measured:
        knobs["conv_once"] = True  # A lane's own conv takes registers that the footprint does not count.
    spec, _ = resolve(request, target, Config.of(band.config.tile, knobs))
    return Choice(spec, tuple(name for name in band.config.knobs if not spec.config.has(name)), band.max_batch, reason)


def _objection(request: Request, target: Target, tile: Tile) -> str | None:
    if request.layout == "dv":
        return "it was measured with DK contiguous"
    if reason := refusal(request, target, tile):
        return reason
    return None if Spec(request, target, Config(tile)).fits_registers else "a lane's row outgrows its registers"


def _fall_back(request: Request, target: Target, table: Table, bands: Sequence[Band]) -> tuple[Band, ...]:
    """The tiles that fit the registers and coalesce, with a lane's load as near as can be to the measured one."""
    specs = [Spec(request, target, Config(tile)) for tile in legal_tiles(request, target)]

    def nearest(candidates: list[Spec], measured: Tile) -> Tile:
        elements = math.prod(table.head_size) / (measured.parts * measured.waves * target.wave_size)

        def distance(spec: Spec) -> tuple[float, ...]:
            load, size = math.log(spec.rows * spec.columns / elements), math.log(spec.tile.waves / measured.waves)
            return not spec.fits_registers, spec.scatter, spec.columns, abs(load), abs(size)

        return min(candidates, key=distance).tile

    row_lanes = nearest(specs, bands[-1].config.tile).row_lanes  # One value for all, so that the bits agree.
    alike = [spec for spec in specs if spec.tile.row_lanes == row_lanes]
    return tuple(Band(band.max_batch, replace(band.config, tile=nearest(alike, band.config.tile))) for band in bands)
