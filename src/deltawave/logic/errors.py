"""What can be wrong with a file."""

from __future__ import annotations

from typing import TypeAlias

Place: TypeAlias = tuple[object, ...]  # The keys and positions that lead from a document's root to one value.


class LogicError(ValueError):
    """A file cannot be read or converted. It prints as `PATH:LINE: cause`, less the line if none is at fault."""

    def __init__(self, path: str, line: int | None, cause: str) -> None:
        super().__init__(path, line, cause)
        self.path, self.line, self.cause = path, line, cause

    def __str__(self) -> str:
        return f"{self.path}:{self.line}: {self.cause}" if self.line else f"{self.path}: {self.cause}"


class Fault(Exception):
    """Raised by code that does not know the file. Lines are costly to keep, so a place becomes one afterwards."""

    def __init__(self, at: int | Place | None, cause: str) -> None:
        super().__init__(cause)
        self.at, self.cause = at, cause
