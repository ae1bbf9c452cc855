"""`kernelvet report`."""

from __future__ import annotations

from pathlib import Path
from typing import Annotated

import typer

from kernelvet.cli.check import FailOn
from kernelvet.text import printable


def report(
    folder: Annotated[Path, typer.Argument(metavar="DIR", help="An audit's folder.")],
    baseline: Annotated[Path | None, typer.Option(metavar="FILE", help="KernelBench's baseline times.")] = None,
    fail_on: Annotated[
        FailOn, typer.Option(help="The mildest verdict that eval_results.json calls incorrect.")
    ] = FailOn.FRAGILE,
) -> None:
    """Write an audit's report.html, report.md and report.json, and print the headline. No kernel is run.

    Each KernelBench run in the audit also gets an eval_results.json, under DIR/kernelbench.
    """
    from kernelvet.audit.reporting import wording, writing

    summary = writing.write(folder, baseline, fail_on)
    print(wording.headline(summary))
    print(f"\nWrote {printable(str(folder / 'report.html'))}, with report.md and report.json beside it.")
    for name in summary["exported"]:
        print(f"Wrote {printable(str(folder / name))}.")
