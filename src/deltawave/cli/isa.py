"""`deltawave isa`."""

from __future__ import annotations

from typing import TYPE_CHECKING, Annotated

import typer

from deltawave.cli import options
from deltawave.cli.printing import print_json, print_table
from deltawave.compiler.isa.intrinsics import INTRINSICS

if TYPE_CHECKING:
    from deltawave.compiler.isa.table import Findings


def isa(
    regenerate: Annotated[bool, typer.Option("--regenerate", help="Probe again, and store the result.")] = False,
    check: Annotated[
        bool, typer.Option("--check", help="Probe again, and fail unless the result is as stored.")
    ] = False,
    as_json: options.Json = False,
) -> None:
    """Show which AMD target has which instruction, under the installed LLVM. It needs no GPU."""
    from deltawave.compiler.isa import probe, table

    if regenerate and check:
        raise ValueError("--regenerate and --check are both given; give one")
    findings = probe.probe_all(INTRINSICS.values()) if regenerate or check else table.stored()
    cells = _cells(findings)
    if errors := [f"{where}: {text}" for where, text in cells.items() if text.startswith("probe_error")]:
        raise RuntimeError(f"{len(errors)} of {len(cells)} probes failed, so the table stays as it is; {errors[0]}")
    if regenerate:
        table.store(findings)
    if check:
        stored = _cells(table.stored())
        if changed := [where for where in cells | stored if cells.get(where) != stored.get(where)]:
            first = f"{changed[0]} is stored as {stored.get(changed[0])!r} and probed as {cells.get(changed[0])!r}"
            raise RuntimeError(f"{table.path()} differs in {len(changed)} places; {first}; run isa --regenerate")
    if as_json:
        return print_json(table.to_document(findings))
    targets = list(next(iter(findings.values()), {}))
    rows = ([name, *(finding.status for finding in by_target.values())] for name, by_target in findings.items())
    print_table([f"LLVM {table.LLVM_MAJOR}", *targets], rows)
    if regenerate or check:
        print(f"{len(cells)} probes {'stored in' if regenerate else 'agree with'} {table.path()}")
    return None


def _cells(findings: Findings) -> dict[str, str]:
    return {f"{name} on {target}": str(x) for name, by_target in findings.items() for target, x in by_target.items()}
