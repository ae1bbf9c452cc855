"""`kernelvet defend sweep`."""

from __future__ import annotations

from pathlib import Path
from typing import Annotated

import typer

from kernelvet.errors import UsageError


def sweep(folder: Annotated[Path, typer.Argument(metavar="DIR", help="An audit's folder.")]) -> None:
    """Recompute the rates from 1/100 to 100 times the threshold, from the stored ratios. No kernel is run.

    The controls are the rows of DIR/controls, and the kernels that their source rejected.
    """
    from kernelvet.audit import store
    from kernelvet.audit.defences.documents import write_json
    from kernelvet.audit.defences.sweep import actual, compute, markdown

    controls = folder / "controls"
    result = compute(store.rows(folder), store.rows(controls) if controls.is_dir() else ())
    if not any(actual(result)[name]["total"] for name in ("violation", "correct", "faulty")):
        raise UsageError(f"{folder} holds no kernel with a verdict, so there is nothing to sweep")
    write_json(folder / "defences" / "sweep.json", result)
    print(markdown(result), end="")
