"""A logic file, whichever format it came in."""

from __future__ import annotations

from dataclasses import dataclass
from enum import StrEnum
from typing import NamedTuple

from deltawave.logic.values import Parameters, Scalar, Value


class LibraryType(StrEnum):
    EQUALITY = "Equality"
    RANGE = "Range"
    GRID_BASED = "GridBased"
    FREE_SIZE = "FreeSize"
    PREDICTION = "Prediction"


# For each type that has a table, the codes that its IndexOrder must hold, in the order M, N, batch, K.
# Range has a lower and an upper bound for each.
COLUMN_CODES = {
    LibraryType.EQUALITY: (2, 3, 0, 1),
    LibraryType.GRID_BASED: (2, 3, 0, 1),
    LibraryType.RANGE: tuple(range(8)),
}


class Row(NamedTuple):
    """One row of the table. `solution` is a position in `Logic.solutions`, which need not be its `SolutionIndex`."""

    size: tuple[int, ...]
    solution: int
    speed: Scalar


@dataclass(frozen=True, eq=False, repr=False)  # `==` would take 0 for false; `compare` does not.
class Logic:
    """Treat its lists and mappings as read-only: aliases and defaults share them."""

    version: Scalar
    schedule: str
    architecture: str
    cu_count: int | None
    device_names: list[str] | None
    problem_type: Parameters
    defaults: Parameters
    solutions: list[Parameters]  # As stated; see `resolved`.
    index_order: list[int] | None
    table: list[Row] | None
    range_logic: Value
    tile_selection: Value
    perf_metric: str | None
    library_type: LibraryType
    extras: Parameters  # UseKdTree, and any key that this library does not know.
    comments: str = ""  # The lines before the content.

    def resolved(self, position: int) -> Parameters:
        """A solution, then the keys that it takes from the file's defaults. Values are taken whole, never merged."""
        solution = self.solutions[position]
        return solution | {key: value for key, value in self.defaults.items() if key not in solution}

    def __repr__(self) -> str:
        counts = f"{len(self.solutions)} solutions, {len(self.table or ())} rows"
        return f"<Logic {self.architecture} {self.library_type}: {counts}>"
