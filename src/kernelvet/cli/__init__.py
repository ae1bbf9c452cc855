"""The command line, one file for each command. It imports torch only once a command needs it."""

from __future__ import annotations

import io
import signal
import sys
from typing import Annotated, NoReturn

import typer

import kernelvet
from kernelvet.cli.audit import audit
from kernelvet.cli.check import check
from kernelvet.cli.check_task import check_task
from kernelvet.cli.defend import defend
from kernelvet.cli.explain import explain
from kernelvet.cli.output import INCONCLUSIVE, MISUSE
from kernelvet.cli.replay import replay
from kernelvet.cli.report import report
from kernelvet.cli.serve import serve
from kernelvet.errors import KernelvetError, one_line

app = typer.Typer(add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False)
for command in (check, check_task, replay, audit, report, serve, explain):
    app.command()(command)
app.add_typer(defend, name="defend")


def _print_version(wanted: bool) -> None:
    if wanted:
        print(f"kernelvet {kernelvet.__version__}")
        raise typer.Exit


@app.callback()
def _root(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, is_eager=True, help="Print the version.")
    ] = False,
) -> None:
    """Hold GPU kernels to a contract, and show the input that breaks them."""


def _fail(message: str, code: int) -> NoReturn:
    print(f"kernelvet: {' '.join(message.splitlines())}", file=sys.stderr)
    sys.exit(code)


def main() -> None:
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # So that the scratch folder is removed.
    if isinstance(sys.stdout, io.TextIOWrapper):  # A report may quote text that the locale cannot spell.
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        app()
    except KernelvetError as error:
        _fail(str(error), MISUSE)
    except Exception as error:
        _fail(f"a fault of kernelvet's, not of the kernel: {one_line(error)}", INCONCLUSIVE)
