"""Prefill as a kernel family: a tile of the chunked kernel, or else one of decode's, token by token."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Iterable, Sequence
from dataclasses import replace

from deltawave.compiler.targets import Target
from deltawave.kernels.config import FLAG, Config, Knob
from deltawave.kernels.decode.family import DECODE
from deltawave.kernels.family import Band, Choice, Family, Measured
from deltawave.kernels.layer.signature import LayerSignature
from deltawave.kernels.plan import Plan, Rule, first
from deltawave.kernels.prefill import passes
from deltawave.kernels.prefill.registers import SIMD_UNITS
from deltawave.kernels.prefill.route import Precision, Route
from deltawave.kernels.prefill.spec import TILE_AXES, TILES, ChunkSpec, ChunkTile

_LONG, _FEW, _MANY = range(3)
_LEAST_LONG_ROW = 2048
_MAX_SWEPT_PARTS = 2  # More could win on the one shape that is timed, but would overfill the GPU on others of its size.
_USUAL_PRODUCERS = SIMD_UNITS
"""One for each SIMD unit. Further ones only fill the waits of those, and need Hopper's shared memory."""
REDO_TILE = ChunkTile(_USUAL_PRODUCERS, 2, 1)
"""The kernel that redoes heads seldom has work, so one tile serves it for all sizes and pins."""


_BANDS = {
    "long": f"heads for half the processors at most, and rows of {_LEAST_LONG_ROW} tokens or more",
    "few": "heads for half the processors at most",
    "many": "any other call",
}
_KNOBS: list[Knob[ChunkSpec]] = [
    Knob("wgmma", FLAG, "the consumers multiply with wgmma, four waves together, instead of each on its own", "sm_90"),
    Knob("pieces", FLAG, "rows are cut into pieces that run side by side"),
    Knob(
        "fused",
        FLAG,
        "the kernel applies the conv, and with BPV 1 the norm",
        "conv or norm, and unless pinned BPV 1 and four producers",
        lambda x: x.request.fused,
    ),
]


class PrefillFamily(Family[ChunkSpec]):
    name, workload, fallback, needs_vectors = "prefill", "prompts", DECODE, True
    axes, knobs = TILE_AXES, {knob.name: knob for knob in _KNOBS}
    operands = *DECODE.operands, "cu_seqlens", "has_initial_state"
    case_fields, band_field, band_names = ("gate",), "size", _BANDS

    def objection(self, signature: LayerSignature, target: Target) -> str | None:
        if not (route := Route.of(signature)).precisions:
            return "the chunked kernel needs q, k and v in 16 bits"
        if target.matrix is None:
            return f"{target.name} has no matrix instruction that deltawave uses"
        fits = all(_fitting(route, target, precision) for precision in route.precisions)
        return None if fits else f"no tile of the chunked kernel fits {target.name} at this head size"

    def refusal(self, signature: LayerSignature, target: Target, config: Config) -> str | None:
        return self.spec(signature, target, config).refusal

    def spec(self, signature: LayerSignature, target: Target, config: Config) -> ChunkSpec:
        route = Route.of(signature)
        return ChunkSpec(route, target, _tile(config), route.precisions[0])

    def adapt(self, signature: LayerSignature, target: Target, rows: Measured) -> tuple[list[Config], str | None]:
        """The rows are measured on a plain layer. With conv or norm, all but the few short rows get them fused."""
        route, tiles = Route.of(signature), [_tile(config) for config in rows.configs]
        if route.request.fused:
            tiles = [tile if band == _FEW else _fused(tile) for band, tile in enumerate(tiles)]
        spec = functools.partial(ChunkSpec, route, target, precision=route.precisions[0])
        if rows.target != target.name:
            tiles = list(map(_borrowed, tiles))
            # Two workgroups with half the producers each do as much, and fill each other's waits at a handover.
            halved = tiles[_MANY]._replace(producers=max(1, tiles[_MANY].producers // 2))
            tiles[_MANY] = halved if spec(halved).registers.min_waves else tiles[_MANY]
        nearest = [nearest_fitting(spec(tile)).tile for tile in tiles]
        nearest = [tile if _pays_to_fuse(tile) else tile._replace(fused=False) for tile in nearest]
        return list(map(_config, nearest)), next(filter(None, (spec(tile).refusal for tile in tiles)), None)

    def plan(
        self, signature: LayerSignature, target: Target, choices: Sequence[Choice], *, dense: bool, processors: int
    ) -> Plan:
        if choices[0].family is not self:
            return Plan(
                {0: functools.partial(passes.token_by_token, signature, choices[0].spec, target)}, limits=passes.LIMITS
            )
        select = self.selector(signature, choices, processors)
        # A layer of many heads never has few for the GPU, and need not compile for that.
        bands = {select(*sizes) for sizes in ((0, 0), (1, 1), (1, _LEAST_LONG_ROW))}
        route, tile = Route.of(signature), REDO_TILE._replace(fused=any(x.config.has("fused") for x in choices))
        redo = nearest_fitting(ChunkSpec(route, target, tile, "split")) if len(route.precisions) > 1 else None
        variants = {x: functools.partial(passes.chunked, signature, choices[x].spec, redo, processors) for x in bands}
        return Plan(variants, select, limits=passes.LIMITS)

    def selector(self, signature: LayerSignature, choices: Sequence[Choice], processors: int) -> Rule:
        """Whether a call's heads fill the GPU; and if not, whether its rows are worth cutting."""
        heads, is_ragged = signature.request.value_heads, signature.tokens == "ragged"

        def select(rows: int, tokens: int) -> int:
            if not 0 < rows * heads * 2 <= processors:
                return _MANY
            return _LONG if tokens >= _LEAST_LONG_ROW * (rows if is_ragged else 1) else _FEW

        return select if len(choices) > 1 else first

    def order_bands(self, bands: Sequence[Band]) -> tuple[Band, ...]:
        if sorted(str(band.limit) for band in bands) != sorted(_BANDS):
            raise ValueError(f"need one for each size of {tuple(_BANDS)}")
        if any(band.config.has("pieces") and band.limit != "long" for band in bands):
            raise ValueError("may have pieces only where the size is 'long'")
        return tuple(sorted(bands, key=lambda band: list(_BANDS).index(str(band.limit))))

    def spell_knobs(self, config: Config) -> list[str]:
        return [name for name in self.knobs if config.has(name)]

    def seeds(self, signature: LayerSignature, target: Target, band: str | None) -> Iterable[Config]:
        """For each shape of the consumers, the two most producers that fit."""
        legal = _fitting(route := Route.of(signature), target, route.precisions[0])
        legal = [tile for tile in legal if not tile.fused]
        likely = [tile for tile in legal if tile.parts <= _MAX_SWEPT_PARTS and tile.pieces == (band == "long")]
        likely = sorted(likely or [tile for tile in legal if not tile.pieces], key=lambda x: (x[1:], -x.producers))
        return (
            _config(x)
            for _, alike in itertools.groupby(likely, key=lambda x: x[1:])
            for x in itertools.islice(alike, 2)
        )

    def describe(self, spec: ChunkSpec) -> str:
        consumers, kib = spec.consumers * spec.target.wave_size, spec.shared_bytes // 1024
        return f"{spec.threads} threads, of which {consumers} are consumers, with {kib} KiB of shared memory"


def _tile(config: Config) -> ChunkTile:
    return ChunkTile._make((*config.tile, *map(config.has, ChunkTile._fields[3:])))


def _config(tile: ChunkTile) -> Config:
    return Config.of(tile[:3], dict(zip(ChunkTile._fields[3:], tile[3:], strict=True)))


def _fused(tile: ChunkTile) -> ChunkTile:
    """The conv and the norm are the producers' work, so it takes the most."""
    return tile._replace(fused=True, producers=max(TILE_AXES["NP"]))


def _pays_to_fuse(tile: ChunkTile) -> bool:
    """Fewer producers would leave SIMD units idle, and each workgroup of a head would convolve q and k again."""
    return tile.producers >= _USUAL_PRODUCERS and tile.parts == 1


def _borrowed(tile: ChunkTile) -> ChunkTile:
    """Without wgmma, a wave reads the keys for itself, so in a whole head's workgroup it takes twice the rows."""
    producers, row_tiles = min(tile.producers, _USUAL_PRODUCERS), 2 if tile.parts == 1 else tile.row_tiles
    return tile._replace(producers=producers, row_tiles=row_tiles, wgmma=False)


@functools.cache
def _fitting(route: Route, target: Target, precision: Precision) -> list[ChunkTile]:
    return [tile for tile in TILES if not ChunkSpec(route, target, tile, precision).refusal]


@functools.cache
def nearest_fitting(asked: ChunkSpec) -> ChunkSpec:
    route, wanted = asked.route, asked.tile

    def distance(spec: ChunkSpec) -> tuple[float, ...]:
        other = spec.tile
        producers, strips, parts = (abs(math.log(x / y)) for x, y in zip(other[:3], wanted[:3], strict=True))
        usual = abs(math.log(min(other.producers, _USUAL_PRODUCERS) / min(wanted.producers, _USUAL_PRODUCERS)))
        padding = math.log(spec.span * other.parts / route.request.value_dim)
        apart = 1.5 * usual + 0.5 * producers + parts + padding + 0.1 * strips + 0.5 * (other.wgmma != wanted.wgmma)
        return spec.registers.may_spill, other != wanted, apart

    kept = wanted.pieces, wanted.fused
    alike = (x for x in _fitting(route, asked.target, asked.precision) if (x.pieces, x.fused) == kept)
    return min((spec for tile in alike if not (spec := replace(asked, tile=tile)).refusal), key=distance)


PREFILL = PrefillFamily()
