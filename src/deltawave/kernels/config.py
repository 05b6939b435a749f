"""A GPU kernel's configuration: a tile, and knobs."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple, TypeAlias

from deltawave.compiler.ir import Hint

Setting: TypeAlias = bool | int | str


class Tile(NamedTuple):
    waves: int
    """NW: waves in a workgroup."""
    row_lanes: int
    """WTK: lanes that share a row of the state, each with eight columns at a time."""
    parts: int
    """BPV: workgroups that share a head, each with its own rows."""


@dataclass(frozen=True)
class Config:
    tile: Tile
    settings: tuple[tuple[str, Setting], ...] = ()
    """The knobs that are not at their default, by name."""

    @staticmethod
    def of(tile: Tile, settings: Mapping[str, Setting]) -> Config:
        return Config(tile, tuple(sorted(item for item in settings.items() if item[1] not in (False, "default"))))

    @property
    def knobs(self) -> dict[str, Setting]:
        return dict(self.settings)

    def has(self, knob: str) -> bool:
        return any(name == knob for name, _ in self.settings)

    def hint(self, knob: str) -> Hint:
        return "streaming" if self.has(knob) else "default"

    @property
    def occupancy(self) -> dict[str, int]:
        """The knobs that cap a lane's registers, as `Trace.finish` takes them."""
        names = {"max_registers": "max_registers", "min_waves": "waves_per_eu"}
        return {argument: int(self.knobs.get(knob, 0)) for argument, knob in names.items()}
