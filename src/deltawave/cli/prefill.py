"""What `explain`, `configs` and `compile` do with `--prefill`."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from deltawave.cli.printing import config_entry
from deltawave.compiler.ir import BF16, DType
from deltawave.compiler.targets import Target
from deltawave.dispatch.ids import format_chunk_id
from deltawave.dispatch.prefill import PrefillChoice, choose_prefill, legal_tiles
from deltawave.dispatch.table import Size
from deltawave.kernels.knobs import KNOBS
from deltawave.kernels.prefill.spec import ChunkTile
from deltawave.kernels.request import Request
from deltawave.kernels.spec import Spec

_CALLS: Mapping[Size, str] = {
    "long": "heads for an eighth of the processors at most, and rows of 4096 tokens or more",
    "few": "heads for half the processors at most",
    "many": "any other call",
}


def choices(request: Request, target: Target, pin: str | None, inputs: DType = BF16) -> Mapping[Size, PrefillChoice]:
    """Of a layer with a gate and the l2norm."""
    return choose_prefill(request, target, (inputs, inputs, inputs), 1.0, pin)


def entry(choice: PrefillChoice) -> dict[str, Any]:
    specs = choice.pipeline.specs
    return config_entry(specs.config, choice.dropped) if isinstance(specs, Spec) else _tile_entry(specs[0].tile)


def entries(request: Request, target: Target, pin: str | None, tiles_only: bool) -> list[dict[str, Any]]:
    chosen = choices(request, target, pin)["many"]
    legal = [] if pin is not None else legal_tiles(chosen.pipeline.route, target)
    return [_tile_entry(tile) for tile in legal if not (tiles_only and tile.knobs)] or [entry(chosen)]


def describe(chosen: PrefillChoice, by_size: Mapping[Size, PrefillChoice]) -> list[str]:
    pipeline, lines = chosen.pipeline, [chosen.id, f"  source     {chosen.reason}"]
    if not isinstance(pipeline.specs, Spec):
        spec = pipeline.specs[0]
        lines.append(
            "  tile       NP {}, RT {}, BPV {}".format(*spec.tile) + f": {spec.threads} threads, of which "
            f"{spec.scanners * spec.target.wave_size} scan, with {spec.shared_bytes // 1024} KiB of shared memory"
        )
        lines += [f"  redo       {format_chunk_id(x.tile)}, with split operands" for x in pipeline.specs[1:]]
    lines += [f"  dropped    {name}: it needs {KNOBS[name].needs}" for name in chosen.dropped]
    lines.append(f"  workspace  {', '.join(pipeline.workspace) or 'none'}")
    if len({choice.id for choice in by_size.values()}) > 1:
        lines += [f"  {size:9}  {choice.id}: {_CALLS[size]}" for size, choice in by_size.items()]
    return lines


def _tile_entry(tile: ChunkTile) -> dict[str, Any]:
    return {
        "id": format_chunk_id(tile),
        "tile": list(tile[:3]),
        "knobs": dict.fromkeys(tile.knobs, True),
        "dropped": [],
    }
