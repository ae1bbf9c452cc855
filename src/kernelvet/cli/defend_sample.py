"""`kernelvet defend sample`."""

from __future__ import annotations

import sys
from pathlib import Path
from typing import Annotated

import typer

from kernelvet.text import printable


def sample(
    folder: Annotated[Path, typer.Argument(metavar="DIR", help="The --out folder of an audit.")],
    size: Annotated[int | None, typer.Option(help="Verdicts to draw: 60 by default, at most 1,000.")] = None,
    seed: Annotated[int | None, typer.Option(help="Fixes the draw. By default, the audit's.")] = None,
    labels: Annotated[Path | None, typer.Option(metavar="FILE", help="A filled copy of DIR/sample/labels.csv.")] = None,
    rerun: Annotated[bool, typer.Option(help="Make and run the scripts that have not run yet.")] = True,
    jobs: Annotated[int | None, typer.Option(help="Kernels at a time. By default, as in an audit.")] = None,
) -> None:
    """Draw a stratified sample of verdicts into DIR/sample, rerun each by a stand-alone script, and take labels.

    A sample that has been drawn stays as it is, and so does a label that has been taken.
    """
    from kernelvet.audit.defences import sample as defence
    from kernelvet.audit.defences.documents import write_json
    from kernelvet.audit.run import check_limits

    check_limits(jobs, None)
    result = defence.sample(
        folder, size, seed, labels, rerun, jobs, lambda text: print(printable(text), file=sys.stderr)
    )
    write_json(folder / "defences" / "sample.json", result)
    print(defence.markdown(result), end="")
