"""`kernelvet explain`."""

from __future__ import annotations

import sys
from typing import Annotated

import typer
from rich.console import Console
from rich.markdown import Markdown


def explain(
    gate: Annotated[str | None, typer.Argument(help="A gate's id. Without one, all the gates.")] = None,
) -> None:
    """Say what a gate demands, why, and how it is tried."""
    from kernelvet import gates

    text = "\n".join(gates.manual_page(gates.GATES[name]) for name in gates.select(gate)) if gate else gates.manual()
    if sys.stdout.isatty():
        Console().print(Markdown(text))
    else:
        print(text, end="")
