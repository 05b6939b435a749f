"""What the benchmarks of decode, prefill and the journal print alike."""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

from deltawave.cli.printing import progress_bar

_Case = TypeVar("_Case")
_Result = TypeVar("_Result")


def measure_each(cases: Sequence[_Case], measure: Callable[[_Case], _Result]) -> list[_Result]:
    results = []
    with contextlib.redirect_stdout(sys.stderr), progress_bar() as progress:  # Some peers print as they compile.
        task = progress.add_task("", total=len(cases))
        for done, case in enumerate(cases):
            progress.update(task, description=str(case), completed=done, refresh=True)
            results.append(measure(case))
    return results


def device_of(document: dict[str, Any]) -> str:
    threads = f", {document['threads']} threads" if "threads" in document else ""
    return f"{document['device']}{threads}"


def timed_peers(document: dict[str, Any]) -> list[str]:
    results = document["results"]
    return [name for name in results[0]["peers"] if any(result["peers"][name]["us"] for result in results)]


def print_untimed_peers(document: dict[str, Any]) -> None:
    peers = (peer for result in document["results"] for peer in result["peers"].items())
    for line in dict.fromkeys(f"{name}: {peer['status']}" for name, peer in peers if not peer["us"]):
        print(line)
