"""hipBLASLt's library logic files: read either format, convert, compare, and look up a size."""

from deltawave.logic.comparison import Difference, compare
from deltawave.logic.conversion import Converted, convert
from deltawave.logic.errors import LogicError
from deltawave.logic.model import LibraryType, Logic, Row
from deltawave.logic.selection import Selection, lookup
from deltawave.logic.source import read

__all__ = [
    "Converted",
    "Difference",
    "LibraryType",
    "Logic",
    "LogicError",
    "Row",
    "Selection",
    "compare",
    "convert",
    "lookup",
    "read",
]
