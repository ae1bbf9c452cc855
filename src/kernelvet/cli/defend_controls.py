"""`kernelvet defend controls`."""

from __future__ import annotations

from pathlib import Path
from typing import Annotated

import typer

from kernelvet.cli.output import FAILED, INCONCLUSIVE


def controls(
    folder: Annotated[Path, typer.Argument(metavar="DIR", help="The --out folder of an audit.")],
    jobs: Annotated[int | None, typer.Option(min=1, help="Kernels at a time. By default, as in an audit.")] = None,
) -> None:
    """Audit trusted kernels that must pass, and count the rejected kernels that fail.

    Exit status: 0 they pass, 1 one fails, 2 misuse, 3 one could not be judged or fewer than 7 ran.
    """
    from kernelvet.audit.defences import controls as defence
    from kernelvet.audit.defences.documents import write_json

    result = defence.controls(folder, jobs)
    print(defence.markdown(result), end="")
    write_json(folder / "defences" / "controls.json", result)
    raise typer.Exit({"pass": 0, "fail": FAILED, "inconclusive": INCONCLUSIVE}[result["status"]])
