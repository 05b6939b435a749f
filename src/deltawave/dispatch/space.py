"""The configurations that a request can run. Pins, defaults and the sweep all come through `resolve`."""

from __future__ import annotations

import itertools
from collections.abc import Iterator

from deltawave.compiler.targets import Target
from deltawave.dispatch.ids import PinRefused, format_id
from deltawave.kernels.config import Config, Tile
from deltawave.kernels.knobs import KNOBS, without_unread_knobs
from deltawave.kernels.request import Request
from deltawave.kernels.spec import Spec, refusal


def resolve(request: Request, target: Target, config: Config) -> tuple[Spec, list[str]]:
    """The spec that a configuration means for this request, and the knobs that it drops."""
    if reason := refusal(request, target, config.tile):
        raise PinRefused(f"config {format_id(config)!r}: {reason}")
    return without_unread_knobs(Spec(request, target, config))


def configurations(request: Request, target: Target, tile: Tile) -> Iterator[Config]:
    """Every stack of the knobs that change this tile's code, the bare tile first."""
    everything = Config.of(tile, {name: knob.values[1] for name, knob in KNOBS.items()})
    names = list(resolve(request, target, everything)[0].config.knobs)
    for values in itertools.product(*(KNOBS[name].values for name in names)):
        config = Config.of(tile, dict(zip(names, values, strict=True)))
        spec = Spec(request, target, config)
        if all(KNOBS[name].applies(spec) for name, _ in config.settings):
            yield config
