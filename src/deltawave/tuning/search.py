"""Which configurations a sweep tries, and which it chooses. Given the same times it takes the same path."""

from __future__ import annotations

import itertools
import math
import statistics
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, TypeAlias

from deltawave.compiler.targets import Target
from deltawave.dispatch.ids import format_id
from deltawave.dispatch.space import resolve
from deltawave.dispatch.table import Band
from deltawave.kernels.config import Config, Setting, Tile
from deltawave.kernels.knobs import KNOBS
from deltawave.kernels.spec import TILE_AXES, Spec, legal_tiles
from deltawave.tuning.shapes import Shape

Times: TypeAlias = Mapping[Config, Sequence[float]]
"""Microseconds at each shape, of the configurations that ran and were right."""

_USUAL_KNOBS: dict[str, Setting] = dict.fromkeys(
    ("interleave_cols", "stream_rows", "conv_once", "out_lds", "cluster_taps", "dpp_reduce"), True
) | {"prefetch": "all"}
_LANE_ELEMENTS = range(16, 129)
_CLIMBERS = (3, 2, 2, 1)
"""For each round of the climb, from how many families."""
_FINALISTS_PER_BAND = 3
_TIE = 1.002
_WORTH_A_KERNEL = 1.01


class NothingPassed(RuntimeError):
    pass


@dataclass(frozen=True)
class Search:
    """The shapes are of one case of the table, at one head size."""

    shapes: Sequence[Shape]
    target: Target

    def run(self, measure: Callable[[list[Config]], Times], retime: Callable[[list[Config]], Times]) -> Outcome:
        """Try every likely tile, climb from the best by one change at a time, then race the leaders."""
        times = dict(_some(measure(self._seeds())))
        for families in _CLIMBERS:
            leaders = self._leaders(times, 1, families)
            times |= measure(self._canonical(step for leader in leaders for step in _neighbours(leader)))
        of_each_shape = [min(times, key=lambda config: times[config][i]) for i in range(len(self.shapes))]
        final = _some(retime(list(dict.fromkeys(self._leaders(times, _FINALISTS_PER_BAND, 2) + of_each_shape))))
        return Outcome(self, self._best(self._families(final)[0], final), final, len(times))

    @property
    def bands(self) -> list[list[int]]:
        """The positions of the shapes that each row of the table serves. Only NVIDIA's rows may depend on the batch."""
        batches = sorted({shape.batch for shape in self.shapes})
        groups = [[batch] for batch in batches] if self.target.family == "nvidia" else [batches]
        return [[i for i, shape in enumerate(self.shapes) if shape.batch in group] for group in groups]

    def _seeds(self) -> list[Config]:
        request = self.shapes[0].request
        specs = [Spec(request, self.target, Config(tile)) for tile in legal_tiles(request, self.target)]
        likely = [s for s in specs if s.fits_registers and s.columns <= 16 and s.rows * s.columns in _LANE_ELEMENTS]
        return self._canonical(Config.of(spec.tile, _USUAL_KNOBS) for spec in likely or specs)

    def _canonical(self, configs: Iterable[Config]) -> list[Config]:
        """Those that are legal, less the knobs that no shape reads, each once."""
        tiles, kept = legal_tiles(self.shapes[0].request, self.target), []
        for config in (config for config in configs if config.tile in tiles):
            read = {item for shape in self.shapes for item in self._spec(config, shape).config.settings}
            kept.append(Config.of(config.tile, dict(read)))
        return list(dict.fromkeys(kept))

    def _spec(self, config: Config, shape: Shape) -> Spec:
        return resolve(shape.request, self.target, config)[0]

    def _families(self, times: Times) -> list[list[Config]]:
        """The sets of configurations that give the same bits, and so may share a table's case; the best first."""
        families: dict[object, list[Config]] = {}
        for config in times:
            families.setdefault(self._spec(config, self.shapes[0]).rounding, []).append(config)

        def score(family: list[Config]) -> float:
            return math.prod(min(_mean(times[config], band) for config in family) for band in self.bands)

        return sorted(families.values(), key=score)

    def _leaders(self, times: Times, per_band: int, families: int) -> list[Config]:
        return [
            config
            for family in self._families(times)[:families]
            for band in self.bands
            for config in sorted(family, key=lambda config: _mean(times[config], band))[:per_band]
        ]

    def _best(self, family: list[Config], times: Times) -> list[Config]:
        """For each band the lowest geometric mean; among ties, the fewest knobs.

        A band keeps the next larger one's choice if that is nearly as good: every row lengthens the first call.
        """
        winners: list[Config] = []
        for band in reversed(self.bands):
            means = {config: _mean(times[config], band) for config in family}
            lowest = min(means.values())
            tied = [config for config in winners[-1:] if means[config] <= lowest * _WORTH_A_KERNEL]
            tied = tied or [config for config in family if means[config] <= lowest * _TIE]
            winners.append(min(tied, key=lambda config: (len(config.settings), means[config])))
        return winners[::-1]


@dataclass(frozen=True)
class Outcome:
    search: Search
    winners: list[Config]
    times: Times
    tried: int

    @property
    def rows(self) -> tuple[Band, ...]:
        """A row ends at the geometric midpoint between its batch size and the next."""
        batches = [self.search.shapes[band[0]].batch for band in self.search.bands]
        limits = [*(math.isqrt(low * high) for low, high in itertools.pairwise(batches)), None]
        following = [*self.winners[1:], None]
        return tuple(Band(n, x) for n, x, after in zip(limits, self.winners, following, strict=True) if x != after)

    @property
    def comparison(self) -> list[dict[str, Any]]:
        """The choice against each shape's own best."""
        entries = {}
        for band, winner in zip(self.search.bands, self.winners, strict=True):
            for i in band:
                best = min(self.times, key=lambda config: self.times[config][i])
                entries[i] = {"shape": str(self.search.shapes[i]), "id": format_id(winner), "us": self.times[winner][i]}
                entries[i] |= {"best_id": format_id(best), "best_us": self.times[best][i]}
        return [entries[i] for i in sorted(entries)]


def _neighbours(config: Config) -> Iterator[Config]:
    """One knob changed, or one side of the tile halved or doubled."""
    for name, knob in KNOBS.items():
        yield from (Config.of(config.tile, config.knobs | {name: value}) for value in knob.values)
    hints = ("state_load_hint", "state_store_hint")
    yield Config.of(config.tile, config.knobs | dict.fromkeys(hints, "streaming"))
    for axis in range(len(TILE_AXES)):
        for size in (config.tile[axis] // 2, config.tile[axis] * 2):
            yield replace(config, tile=Tile._make((*config.tile[:axis], size, *config.tile[axis + 1 :])))


def _some(times: Times) -> Times:
    if not times:
        raise NothingPassed("no configuration ran and matched the reference")
    return times


def _mean(times: Sequence[float], positions: Sequence[int]) -> float:
    return statistics.geometric_mean(times[i] for i in positions)
