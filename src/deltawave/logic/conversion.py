"""Writing a file in either format, and proving the result before it replaces anything."""

from __future__ import annotations

import os
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from deltawave.collector import without_collection
from deltawave.logic.comparison import PINNED, compare
from deltawave.logic.defaults import factored, with_defaults
from deltawave.logic.dumping import dump
from deltawave.logic.errors import LogicError
from deltawave.logic.files import Stamp, real, replace_file, stamp
from deltawave.logic.formats import Format, to_document
from deltawave.logic.model import Logic
from deltawave.logic.source import MAX_BYTES, TOO_LARGE, Source
from deltawave.logic.values import Parameters


@dataclass(frozen=True)
class Converted:
    lines_before: int
    lines_after: int
    written: bool  # False if the destination already held the result.
    pinned_keys: int  # That some solution left to upstream's built-in defaults, and that the file now fixes.
    dropped_comments: int


@dataclass(frozen=True)
class Recipe:
    to: Format
    defaults: Parameters | None
    factor: bool

    @classmethod
    def of(cls, to: str, defaults: str | os.PathLike[str] | None, factor: bool) -> Recipe:
        if to not in list(Format):
            raise ValueError(f"the format is {to!r}; it needs to be dict or list")
        if defaults is not None and factor:
            raise ValueError("defaults and factor are both given, and each makes DefaultSolution; give one")
        if to == Format.LIST and (defaults is not None or factor):
            raise ValueError("defaults and factor are for the dict format; in a list, solutions state every key")
        return cls(Format(to), None if defaults is None else Source.open(Path(defaults)).defaults(), factor)

    def apply(self, logic: Logic) -> str:
        if self.defaults is not None:
            logic = with_defaults(logic, self.defaults)
        elif self.factor:
            logic = factored(logic)
        return logic.comments + dump(to_document(logic, self.to))


@dataclass(frozen=True)
class Draft:
    """A result that has been proved, and not yet written."""

    source: Path
    source_stamp: Stamp
    content: bytes
    lines_before: int
    pinned_keys: int
    dropped_comments: int

    def write(self, destination: Path) -> Converted:
        in_place = real(destination) == real(self.source)
        written = replace_file(destination, self.content, self.source_stamp if in_place else None)
        return Converted(self.lines_before, self.content.count(b"\n"), written, self.pinned_keys, self.dropped_comments)


def convert(
    source: str | os.PathLike[str],
    destination: str | os.PathLike[str],
    *,
    to: Literal["dict", "list"] = "dict",
    defaults: str | os.PathLike[str] | None = None,
    factor: bool = False,
) -> Converted:
    """Convert one file, as `deltawave logic convert` does. `destination` may be `source`."""
    return draft(Recipe.of(to, defaults, factor), Path(source)).write(Path(destination))


def draft(recipe: Recipe, path: Path) -> Draft:
    source_stamp = stamp(path)
    with without_collection():
        source = Source.open(path)
        original = source.logic()
        result = Source("the result", recipe.apply(original))
        content = result.text.encode()
        if len(content) > MAX_BYTES:
            raise LogicError(source.name, None, f"not converted: the result would be {TOO_LARGE}")
        try:
            differences = compare(original, result.logic())
        except LogicError as error:
            raise LogicError(source.name, None, f"not converted: it would not read back ({error})") from None
    for difference in differences:
        if not (recipe.defaults and difference.note == PINNED and difference.a is None):
            raise LogicError(source.name, None, f"not converted: it would change {difference}")
    dropped_comments = max(source.comment_count() - result.comment_count(), 0)
    return Draft(path, source_stamp, content, source.line_count(), len(differences), dropped_comments)
