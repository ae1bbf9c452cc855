"""The `gatedscan` command, with a file for each thing that it does."""

import typer

from gatedscan.cli import selftest, train

app = typer.Typer(add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False)
app.command()(selftest.selftest)
app.command()(train.train)


@app.callback()
def _root() -> None:
    """Kernels for the gated linear recurrence family."""
