"""`deltawave logic convert`."""

from __future__ import annotations

import os
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from deltawave.cli import options
from deltawave.cli.logic.common import Jobs, error_entry, exit_on_error, gather
from deltawave.cli.options import path
from deltawave.cli.printing import counted, print_error, print_json, printable

if TYPE_CHECKING:
    from deltawave.logic import Converted
    from deltawave.logic.trees import Pair

_DEFAULTS = "Take DefaultSolution from this dict file, and strip the solutions against it as upstream does."
_FACTOR = (
    "Move the commonest value of each key that all solutions state into DefaultSolution. "
    "Upstream's loader reads the result correctly, but its merge tool may not."
)


def _destination(text: str) -> str:
    """As it was typed, since a last slash says that it is a folder."""
    path(text)
    return text


def convert(
    source: Annotated[Path, typer.Argument(metavar="SRC", parser=path, help="A logic file, or a tree of them.")],
    output: Annotated[
        str | None, typer.Option("--output", "-o", metavar="DST", parser=_destination, help="Where to write.")
    ] = None,
    in_place: Annotated[bool, typer.Option("--in-place", help="Replace the sources.")] = False,
    to: Annotated[str, typer.Option(metavar="dict|list", help="The format to write.")] = "dict",
    defaults: Annotated[Path | None, typer.Option(metavar="FILE", parser=path, help=_DEFAULTS)] = None,
    factor: Annotated[bool, typer.Option("--factor", help=_FACTOR)] = False,
    force: options.Force = False,
    jobs: Jobs = None,
    as_json: options.Json = False,
) -> None:
    """Convert between the list and dict formats. Each result is read back and checked before it is written."""
    from deltawave.logic import Converted, LogicError
    from deltawave.logic.conversion import Recipe
    from deltawave.logic.trees import conversion_pairs, convert_each

    if bool(output) == in_place:
        raise ValueError("give either -o DST or --in-place")
    destination = Path(output) if output else None
    if output and output.endswith(("/", os.sep)) and not source.is_dir():
        destination = Path(output, source.name)
    with exit_on_error(1):
        recipe = Recipe.of(to, defaults, factor)
        pairs, left_out = conversion_pairs(source, destination, force)
    results = gather("Converting", convert_each(recipe, pairs, jobs, force), len(pairs))

    done = [(pair, result) for pair, result in results if isinstance(result, Converted)]
    errors = left_out + [result for _, result in results if isinstance(result, LogicError)]
    before, after = sum(each.lines_before for _, each in done), sum(each.lines_after for _, each in done)
    if_factored = _total([each.lines_if_factored for _, each in done])
    if as_json:
        totals = {"lines_before": before, "lines_after": after, "lines_if_factored": if_factored}
        print_json({"files": [_entry(*each) for each in done], "errors": [*map(error_entry, errors)], **totals})
    elif done:
        width = len(str(max(before, after)))
        for pair, each in done:
            print(_lines(each.lines_before, each.lines_after, width), printable(pair.name) + _remarks(each))
        print(_lines(before, after, width), f"in total, for {len(done)} of {counted(len(done) + len(errors), 'file')}")
        if if_factored is not None:
            print(_advice(before, after, if_factored))
    for error in errors:
        print_error(str(error))
    if errors:
        raise typer.Exit(1)


def _entry(pair: Pair, result: Converted) -> dict[str, Any]:
    return {"source": str(pair.a), "destination": str(pair.b), **asdict(result)}


def _lines(before: int, after: int, width: int) -> str:
    return f"{before:{width}} -> {after:{width}} lines {after / before - 1:+7.1%} "


def _total(counts: list[int | None]) -> int | None:
    return None if not counts or None in counts else sum(filter(None, counts))


def _advice(before: int, after: int, if_factored: int) -> str:
    if if_factored >= min(before, after):
        return f"--factor would not shrink this: it gives {if_factored} lines."
    return (
        f"--factor would shrink this to {if_factored} lines ({if_factored / before - 1:+.1%}).\n"
        "For a file that upstream's merge tool will read, use --defaults FILE instead."
    )


def _remarks(result: Converted) -> str:
    remarks = [] if result.written else ["unchanged"]
    if (if_factored := result.lines_if_factored) and if_factored < min(result.lines_before, result.lines_after):
        remarks.append(f"{if_factored} with --factor")
    if result.pinned_keys:
        remarks.append(f"{counted(result.pinned_keys, 'key')} newly pinned")
    return f" ({'; '.join(remarks)})" if remarks else ""
