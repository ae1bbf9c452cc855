"""How a command ends."""

from typing import NoReturn

import typer

FAILED, CANNOT_RUN, INTERRUPTED = 1, 2, 130


def stop(message: str, status: int) -> NoReturn:
    typer.echo(f"gatedscan: {message}", err=True)
    raise typer.Exit(status)


def refuse(message: str) -> NoReturn:
    stop(message, CANNOT_RUN)
