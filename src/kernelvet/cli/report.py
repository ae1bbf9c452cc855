"""`kernelvet report`."""

from __future__ import annotations

from pathlib import Path
from typing import Annotated

import typer


def report(folder: Annotated[Path, typer.Argument(metavar="DIR", help="An audit's folder.")]) -> None:
    """Write an audit's report.html, report.md and report.json, and print the headline. No kernel is run."""
    from kernelvet.audit.reporting import markup, wording, writing

    print(wording.headline(writing.write(folder)))
    print(f"\nWrote {markup.printable(str(folder / 'report.html'))}, with report.md and report.json beside it.")
