"""Configuration ids, such as `nw4_wtk16_bpv1+conv_once+state_load_hint=streaming`.

Those of prefill's chunked kernel look like `np4_rt1_bpv2+wgmma`.
An id names the tile and the knobs that are not at their default, so a new knob changes no id.
This is version 1 of the format: it may be written with the prefix `v1:`, and a later one would have to carry its own.
"""

from __future__ import annotations

import functools
import re

from deltawave.kernels.config import Config, Setting, Tile
from deltawave.kernels.knobs import KNOBS
from deltawave.kernels.prefill.spec import ChunkTile
from deltawave.kernels.spec import unknown_size

CPU_ID = "cpu"
"""The CPU's schedule has neither tiles nor knobs, and this one configuration."""

_TILE = re.compile(r"nw([0-9]{1,4})_wtk([0-9]{1,4})_bpv([0-9]{1,4})")
_CHUNK_TILE = re.compile(r"np([0-9]{1,4})_rt([0-9]{1,4})_bpv([0-9]{1,4})")
_VERSION = re.compile(r"v([0-9]+):")


class PinRefused(ValueError):
    """A pinned configuration is malformed, unknown, or illegal for the call. A pin never falls back."""


def format_id(config: Config) -> str:
    knobs = (name if value is True else f"{name}={value}" for name, value in config.settings)
    return "+".join(["nw{}_wtk{}_bpv{}".format(*config.tile), *knobs])


def parse_id(text: str) -> Config:
    refuse = functools.partial(_refusal, text)
    head, *items = _body(text).split("+")
    if is_chunk_id(text):
        raise refuse("it is a configuration of prefill; decode's start with a tile such as nw4_wtk16_bpv1")
    tile = _TILE.fullmatch(head)
    if tile is None:
        raise refuse("an id starts with a tile, such as nw4_wtk16_bpv1; `deltawave configs` lists them")
    sizes = Tile(*map(int, tile.groups()))
    if reason := unknown_size(sizes):
        raise refuse(reason)
    settings: dict[str, Setting] = {}
    for item in items:
        name, has_value, spelling = item.partition("=")
        if name not in KNOBS:
            raise refuse(f"there is no knob {name[:40]!r}; the knobs are {', '.join(KNOBS)}")
        if name in settings:
            raise refuse(f"{name} is given twice")
        spellings = {str(value).lower(): value for value in KNOBS[name].values}
        if (value := spellings.get(spelling if has_value else "true")) is None:
            raise refuse(f"{name} needs one of the values {', '.join(spellings)}")
        settings[name] = value
    return Config.of(sizes, settings)


def format_chunk_id(tile: ChunkTile) -> str:
    return "+".join(["np{}_rt{}_bpv{}".format(*tile), *tile.knobs])


def is_chunk_id(text: str) -> bool:
    return _body(text).startswith("np")


def parse_chunk_id(text: str) -> ChunkTile:
    head, *knobs = _body(text).split("+")
    if (sizes := _CHUNK_TILE.fullmatch(head)) is None:
        raise _refusal(text, "an id starts with a tile, such as np4_rt1_bpv2; `deltawave configs --prefill` lists them")
    for name in knobs:
        if name not in ChunkTile._field_defaults:
            raise _refusal(
                text, f"there is no knob {name[:40]!r}; the knobs are {', '.join(ChunkTile._field_defaults)}"
            )
        if knobs.count(name) > 1:
            raise _refusal(text, f"{name} is given twice")
    tile = ChunkTile._make([*map(int, sizes.groups()), *(name in knobs for name in ChunkTile._field_defaults)])
    if tile.unknown_size:
        raise _refusal(text, tile.unknown_size)
    return tile


def _body(text: str) -> str:
    version = _VERSION.match(body := text.strip())
    if version and version[1] != "1":
        raise _refusal(text, "the id's format is not one that this release reads, which is v1")
    return body[version.end() :] if version else body


def _refusal(text: str, reason: str) -> PinRefused:
    return PinRefused(f"config {text[:200]!r}: {reason}")
