"""The solution that one file's table gives for a size."""

from __future__ import annotations

import operator
from dataclasses import dataclass

from deltawave.logic.model import COLUMN_CODES, LibraryType, Logic, Row
from deltawave.logic.predicates import AXES, Size, refusal, unevaluated
from deltawave.logic.search import Entry, Search

_NO_TABLE = {
    LibraryType.FREE_SIZE: "a FreeSize file has no table: its solutions are a pool, to be listed and never chosen",
    LibraryType.PREDICTION: "a Prediction (Origami) file has no table: a model ranks its solutions at run time",
}
_OUTSIDE_THE_FILE = "whether the device and the problem type match this file, and whether another file answers first"


@dataclass(frozen=True)
class Selection:
    row: Row | None  # None if the file gives no solution.
    steps: list[str]  # Why.
    unevaluated: list[str]  # Run-time predicates that could still refuse it.

    @property
    def solution(self) -> int | None:
        """A position in `Logic.solutions`."""
        return self.row.solution if self.row else None


def lookup(logic: Logic, m: int, n: int, batch: int, k: int) -> Selection:
    """What hipBLASLt would choose from this file, as far as a size can tell."""
    size = Size(*map(operator.index, (m, n, batch, k)))
    for axis, value in zip(AXES, size, strict=True):
        if not 0 < value < 1 << 63:
            raise ValueError(f"{axis} is {value}; it needs to be from 1 to 2^63 - 1")
    if logic.library_type in _NO_TABLE:
        return Selection(None, [_NO_TABLE[logic.library_type]], [])
    if not logic.table:
        return Selection(None, ["the table is empty"], [])

    search = Search(_entries(logic), lambda solution: refusal(logic.resolved(solution), logic.problem_type, size))
    if logic.library_type is LibraryType.EQUALITY:
        entry = search.equality(size)
    elif logic.library_type is LibraryType.RANGE:
        entry = search.within_bounds(size)
    else:
        entry = search.kd_tree(size) if logic.extras.get("UseKdTree") and batch == 1 else search.grid(size)
    if entry is None:
        return Selection(None, search.steps, [])
    caveats = [*unevaluated(logic.resolved(entry.solution)), _OUTSIDE_THE_FILE]
    if logic.library_type is not LibraryType.EQUALITY and logic.index_order != list(COLUMN_CODES[logic.library_type]):
        caveats.append("the effect of this unusual IndexOrder: hipBLASLt's search assumes the order M, N, batch, K")
    return Selection(logic.table[entry.row], search.steps, caveats)


def _entries(logic: Logic) -> list[Entry]:
    """As the library holds them: by size, and equal sizes by speed, which a grid does not keep."""
    assert logic.table is not None
    assert logic.index_order is not None
    key_of = operator.itemgetter(*map(logic.index_order.index, COLUMN_CODES[logic.library_type]))
    keeps_speed = logic.library_type is not LibraryType.GRID_BASED
    speeds = [row.speed if keeps_speed and isinstance(row.speed, int | float) else 0 for row in logic.table]
    entries = (Entry(key_of(row.size), row.solution, position) for position, row in enumerate(logic.table))
    return sorted(entries, key=lambda entry: (entry.key, -speeds[entry.row]))
