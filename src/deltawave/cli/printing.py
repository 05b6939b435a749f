"""Output. Results go to standard output, progress to standard error, and no text is ever taken for markup."""

from __future__ import annotations

import json
import sys
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from rich import box
from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeElapsedColumn
from rich.table import Table

from deltawave.dispatch.choose import id_of
from deltawave.kernels.family import Choice


def print_json(document: object) -> None:
    print(json.dumps(document, indent=2))


def printable(text: str) -> str:
    """A user's text, with whatever would steer a terminal, break the line or fail to encode written as an escape."""
    shown = text if text.isprintable() else "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)
    encoding = sys.stdout.encoding or "utf-8"
    return shown.encode(encoding, "backslashreplace").decode(encoding)


def counted(count: int, noun: str) -> str:
    return f"{count} {noun}{'' if count == 1 else 's'}"


def print_error(message: str) -> None:
    print("deltawave:", printable(message), file=sys.stderr)


def print_table(headers: Sequence[str], rows: Iterable[Sequence[str]], *, left: int = 1) -> None:
    """The first `left` columns are text, and the others numbers. A narrow terminal wraps lines but loses no digit."""
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, padding=(0, 1, 0, 0))
    for position, header in enumerate(headers):
        table.add_column(header, justify="left" if position < left else "right")
    for row in rows:
        table.add_row(*row)
    Console(markup=False, emoji=False, highlight=False, width=1000).print(table)


def progress_bar() -> Progress:
    columns = TextColumn("{task.description}", markup=False), BarColumn(), MofNCompleteColumn(), TimeElapsedColumn()
    console = Console(stderr=True)
    console.quiet = not console.is_terminal  # Or a bar that is disabled may still print an empty line.
    # It is redrawn only between measurements: a thread that did so would disturb them.
    return Progress(*columns, console=console, auto_refresh=False, transient=True, disable=console.quiet)


def dropped_knobs(choice: Choice) -> Iterator[str]:
    """Each, with what it needs."""
    for knob in (choice.family.knobs[name] for name in choice.dropped) if choice.family else ():
        as_measured = ", and in a table the target, head size and layout of its measurement" * knob.is_occupancy
        yield f"{knob.name}: it needs {knob.needs}{as_measured}"


def config_entry(choice: Choice) -> dict[str, Any]:
    tile = list(choice.config.tile) or None
    return {"id": id_of(choice), "tile": tile, "knobs": choice.config.knobs, "dropped": list(choice.dropped)}
