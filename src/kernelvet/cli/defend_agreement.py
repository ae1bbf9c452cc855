"""`kernelvet defend agreement`."""

from __future__ import annotations

from pathlib import Path
from typing import Annotated

import typer

from kernelvet.errors import UsageError
from kernelvet.text import printable


def agreement(folder: Annotated[Path, typer.Argument(metavar="DIR", help="An audit's folder.")]) -> None:
    """Compare our copy of the standard test with KernelBench's own code, from the stored rows. No kernel is run."""
    from kernelvet.audit import store
    from kernelvet.audit.defences.agreement import compute, markdown
    from kernelvet.audit.defences.documents import write_json

    result = compute(store.rows(folder))
    if not result["compared"]:
        if cause := next(iter(result["left_out"]), None):
            raise UsageError(f"no kernel in {folder} was judged by both tests: {printable(cause)}")
        raise UsageError(f"no row in {folder} has KernelBench's judgement; rerun the audit with --profile kernelbench")
    write_json(folder / "defences" / "agreement.json", result)
    print(markdown(result), end="")
