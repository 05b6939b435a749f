"""`deltawave logic check`."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, NamedTuple

import typer

from deltawave.cli import options
from deltawave.cli.logic.common import UNREADABLE, Jobs, error_entry, exit_on_error, gather
from deltawave.cli.options import path
from deltawave.cli.printing import counted, print_error, print_json, printable

if TYPE_CHECKING:
    from deltawave.logic import Difference

_STRICT = "Count notes as differences, such as a key that only one side's defaults pin."
_LISTED = 5  # Notes of one kind, or keys in a summary.
_NOTE_WIDTH = 160


class _Verdict(NamedTuple):
    name: str
    differences: list[Difference]
    notes: list[Difference]


def check(
    a: Annotated[Path, typer.Argument(metavar="A", parser=path, help="A logic file, or a tree of them.")],
    b: Annotated[Path, typer.Argument(metavar="B", parser=path, help="Another.")],
    strict: Annotated[bool, typer.Option("--strict", help=_STRICT)] = False,
    jobs: Jobs = None,
    as_json: options.Json = False,
) -> None:
    """Tell whether A and B mean the same. The status is 0 if they do, 1 if they differ, and 2 if one is unreadable."""
    from deltawave.logic.trees import check_each, check_pairs

    with exit_on_error(UNREADABLE):
        (pairs, unlisted), only_in_a, only_in_b = check_pairs(a, b)
        results = gather("Checking", check_each(pairs, jobs), len(pairs))
    verdicts: list[_Verdict] = []
    errors = list(unlisted)
    for pair, result in results:
        if isinstance(result, tuple):
            errors += result
        else:
            differences = [each for each in result if strict or not each.note]
            verdicts.append(_Verdict(pair.name, differences, [] if strict else [each for each in result if each.note]))
    different = sum(bool(verdict.differences) for verdict in verdicts)
    status = UNREADABLE if errors else int(bool(different or only_in_a or only_in_b))

    if as_json:
        files = [
            {"name": name, "differences": [*map(asdict, differences)], "notes": [*map(asdict, notes)]}
            for name, differences, notes in verdicts
        ]
        lone = {"only_in_a": only_in_a, "only_in_b": only_in_b}
        print_json({"equivalent": not status, "files": files, **lone, "errors": [*map(error_entry, errors)]})
    elif verdicts or a.is_dir():
        for side, names in ((a, only_in_a), (b, only_in_b)):
            for name in names:
                print(printable(f"{name}: only in {side}"))
        for verdict in verdicts:
            for line in _lines(verdict):
                print(printable(line))
        counts = {
            "equivalent": len(verdicts) - different,
            "different": different,
            "on one side only": len(only_in_a) + len(only_in_b),
            "unreadable": len(pairs) - len(verdicts) + len(unlisted),
        }
        print(", ".join(f"{counted(count, 'file')} {what}" for what, count in counts.items() if count))
    for error in errors:
        print_error(str(error))
    raise typer.Exit(status)


def _lines(verdict: _Verdict) -> Iterator[str]:
    from deltawave.logic.comparison import PINNED

    if verdict.differences or verdict.notes:
        yield verdict.name
    yield from (f"  {difference}" for difference in verdict.differences)
    by_reason: dict[str, list[Difference]] = defaultdict(list)
    for note in verdict.notes:
        by_reason[str(note.note)].append(note)
    pinned = by_reason.pop(PINNED, [])
    for reason, notes in by_reason.items():
        if len(notes) <= _LISTED and all(len(str(note)) <= _NOTE_WIDTH for note in notes):
            yield from (f"  note: {note}" for note in notes)
        else:
            yield f"  note: {counted(len(notes), 'differing value')} of {_keys(notes)} ({reason})"
    for side in "AB":
        if notes := [note for note in pinned if (note.a is None) == (side == "B")]:
            yield f"  note: only {side}'s defaults pin {counted(len(notes), 'key')}: {_keys(notes)}"


def _keys(notes: list[Difference]) -> str:
    keys = list(dict.fromkeys(str(note.key) for note in notes))
    more = f" and {len(keys) - _LISTED} more, which --json lists" if len(keys) > _LISTED else ""
    return ", ".join(keys[:_LISTED]) + more
