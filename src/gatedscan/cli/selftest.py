"""`gatedscan selftest`."""

import json
import math
from pathlib import Path
from typing import Annotated, Any

import typer

from gatedscan.cli.status import FAILED, refuse
from gatedscan.selftest import process, report

_DEVICE = "cuda:0"


def selftest(
    out: Annotated[Path, typer.Option(help="Where to write the report.")] = Path("gatedscan-selftest.json"),
    time_limit: Annotated[float, typer.Option(help="Seconds before a trial counts as hung.")] = process.TIME_LIMIT,
) -> None:
    """Check the native backward against float64 on the first visible GPU, time it, and write a report to send us.

    Exits with 0 if it passes, 1 if it fails, and 2 if it cannot run here.
    """
    if not (math.isfinite(time_limit) and time_limit > 0):
        refuse(f"--time-limit must be a positive number of seconds, not {time_limit}")
    if obstacle := report.obstacle(_DEVICE):
        refuse(f"the native backward needs {obstacle}")
    try:
        out.open("a").close()
    except OSError as error:
        refuse(f"cannot write {out}: {error.strerror}")

    found = report.gather(_DEVICE, time_limit, _show)
    out.write_text(json.dumps(found, indent=1) + "\n")
    print(f"{'Passed' if found['passed'] else 'FAILED'} on {found['machine']['gpu']}.")
    print(f"Please attach {out} to an issue. It holds these results, the GPU's model, and the versions in use.")
    raise typer.Exit(0 if found["passed"] else FAILED)


def _show(row: dict[str, Any]) -> None:
    if row["fault"]:
        outcome = f"FAILED: {row['fault']}"
    elif "native_ms" not in row:
        outcome = f"ok, worst error {max(row['errors'].values()):.1e}"
    else:
        outcome = f"backward in {row['native_ms']:.2f} ms; portable {row['portable_ms']:.2f} ms"
    print(f"{row['member']:<17} V = {row['V']:<3} in blocks of {row['scan_block']:<3}  {outcome}", flush=True)
