"""`deltawave configs`."""

from __future__ import annotations

from typing import Annotated

import typer

from deltawave.cli import options
from deltawave.cli import prefill as of_prefill
from deltawave.cli.options import GateKind, StateLayout, StateType
from deltawave.cli.printing import config_entry, print_json
from deltawave.dispatch.select import check_cpu_pin, choose
from deltawave.dispatch.space import configurations
from deltawave.kernels.config import Config
from deltawave.kernels.spec import legal_tiles


def configs(
    arch: options.Arch = "sm_90",
    gate: options.Gate = GateKind.GDN,
    heads: options.Heads = "16/32",
    dims: options.Dims = "128/128",
    state: options.State = StateType.BF16,
    layout: options.Layout = StateLayout.DK,
    conv: options.Conv = False,
    norm: options.Norm = False,
    config: options.Pin = None,
    tiles: Annotated[bool, typer.Option("--tiles", help="List one per legal tile, with the knobs off.")] = False,
    as_json: options.Json = False,
    prefill: options.Prefill = False,
) -> None:
    """List the configurations that a layer can run; with --config, only what that resolves to. It needs no GPU."""
    request, target = options.request_of(gate, heads, dims, state, layout, conv, norm), options.gpu_target(arch)
    if target is None:
        check_cpu_pin(config)
        entries = [config_entry(None)]
    elif prefill:
        entries = of_prefill.entries(request, target, config, tiles)
    elif config is not None:
        entries = [config_entry(choice.spec.config, choice.dropped) for choice in choose(request, target, config)]
    else:
        legal = legal_tiles(request, target)
        listed = map(Config, legal) if tiles else (x for tile in legal for x in configurations(request, target, tile))
        entries = [config_entry(x) for x in listed]
    return print_json(entries) if as_json else print("\n".join(entry["id"] for entry in entries))
