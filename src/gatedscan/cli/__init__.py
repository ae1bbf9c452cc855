"""The `gatedscan` command, with a file for each thing that it does."""

from typing import Annotated

import typer

from gatedscan.cli import selftest, train
from gatedscan.selftest.report import installed_version

app = typer.Typer(add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False)
app.command()(selftest.selftest)
app.command()(train.train)


def _print_version(wanted: bool) -> None:
    if wanted:
        print(f"gatedscan {installed_version()}")
        raise typer.Exit


@app.callback()
def _root(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, is_eager=True, help="Print the version.")
    ] = False,
) -> None:
    """Kernels for the gated linear recurrence family."""
