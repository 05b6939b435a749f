"""What the logic commands share."""

from __future__ import annotations

import contextlib
from collections.abc import Generator, Iterator
from typing import TYPE_CHECKING, Annotated, Any, TypeVar

import typer

from deltawave.cli.printing import print_error, progress_bar

if TYPE_CHECKING:
    from deltawave.logic import LogicError
    from deltawave.logic.trees import Pair

UNREADABLE = 2
_Result = TypeVar("_Result")

Jobs = Annotated[
    int | None, typer.Option("--jobs", "-j", min=1, help="Files to work on at once. By default, one for each core.")
]


def gather(title: str, results: Generator[tuple[Pair, _Result]], total: int) -> list[tuple[Pair, _Result]]:
    """In the order of their names."""
    gathered = []
    with contextlib.closing(results), progress_bar() as progress:
        task = progress.add_task(title, total=total)
        progress.refresh()
        for result in results:
            gathered.append(result)
            progress.update(task, advance=1, refresh=True)
    return sorted(gathered, key=lambda result: result[0].name)


@contextlib.contextmanager
def exit_on_error(status: int) -> Iterator[None]:
    """A file that cannot be opened is told as a broken one is: `PATH: cause`."""
    try:
        yield
    except OSError as error:
        print_error(f"{error.filename}: {error.strerror}" if error.filename else str(error))
        raise typer.Exit(status) from None
    except (ValueError, MemoryError) as error:
        print_error(str(error) or "out of memory")
        raise typer.Exit(status) from None


def error_entry(error: LogicError) -> dict[str, Any]:
    return {"path": error.path, "line": error.line, "cause": error.cause}
