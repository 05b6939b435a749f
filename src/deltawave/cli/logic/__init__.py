"""`deltawave logic`. Its commands import `deltawave.logic` as they run, so that the others start without it."""

import typer

from deltawave.cli.logic import check, convert, lookup

app = typer.Typer(help="Convert, compare and query hipBLASLt's library logic files. It needs no GPU.")
for command in (convert.convert, check.check, lookup.lookup):
    app.command()(command)
