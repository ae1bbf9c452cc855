"""`kernelvet audit`."""

from __future__ import annotations

import contextlib
import math
import os
import secrets
import shlex
import sys
import time
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from kernelvet.cli.output import FAILED, INCONCLUSIVE
from kernelvet.errors import UsageError
from kernelvet.startup import uncollected

if TYPE_CHECKING:
    from kernelvet.audit.crew import Crew
    from kernelvet.audit.item import Settings

_PROFILES = ("paper", "kernelbench")


def audit(
    source: Annotated[str, typer.Argument(help="A folder of pairs, a KernelBench run, JSONL, Parquet, or a data set.")],
    out: Annotated[Path, typer.Option(metavar="DIR", help="Where the rows go. A rerun resumes.")],
    preset: Annotated[str | None, typer.Option(help="The columns of a known data set.")] = None,
    column: Annotated[list[str] | None, typer.Option(metavar="FIELD=NAME", help="The column of a field.")] = None,
    references: Annotated[Path | None, typer.Option(help="KernelBench's tasks, if the source lacks them.")] = None,
    entry: Annotated[str | None, typer.Option(help="The candidates' class.")] = None,
    device: Annotated[str, typer.Option(metavar="auto|cpu|cuda", help="Where the candidates run.")] = "auto",
    seed: Annotated[int | None, typer.Option(help="Fixes every probe. Fresh at first, then the folder's.")] = None,
    gates: Annotated[list[str] | None, typer.Option(help="Run only these, such as CMP-03,EXC.")] = None,
    profile: Annotated[list[str] | None, typer.Option(metavar="paper|kernelbench", help="Judge so as well.")] = None,
    timed: Annotated[bool, typer.Option("--time", help="Time each kernel that is not broken.")] = False,
    time_compiled: Annotated[bool, typer.Option("--time-compiled", help="Beside torch.compile too.")] = False,
    allow_torch: Annotated[bool, typer.Option("--allow-torch", help="Accept candidates with no kernel.")] = False,
    no_sandbox: Annotated[bool, typer.Option("--no-sandbox", help="Confine no candidate or reference.")] = False,
    timeout: Annotated[float | None, typer.Option(help="Seconds for one probe, compiling aside: 60.")] = None,
    jobs: Annotated[int | None, typer.Option(help="Workers. By default, as cores and memory allow.")] = None,
    ray: Annotated[str | None, typer.Option(metavar="ADDRESS", help="Run on this Ray cluster.")] = None,
    time_limit: Annotated[float | None, typer.Option(help="Seconds after which the audit stops.")] = None,
    keep_going: Annotated[bool, typer.Option("--keep-going", help="Even if nearly all kernels fail at once.")] = False,
) -> None:
    """Judge many kernels, one row each in DIR/results.jsonl.

    Exit status: 0 every kernel has its row, 1 the source fails the standard test wholesale, 2 misuse or a full disk,
    3 stopped early.
    """
    began = time.monotonic()
    from kernelvet.audit import run, sources, store
    from kernelvet.audit.cluster import Cluster
    from kernelvet.audit.pool import Pool
    from kernelvet.cli import audit_display

    run.check_limits(jobs, time_limit)
    if timeout is not None and not 0 < timeout <= 86400:
        raise UsageError(f"timeout is {timeout}; it must be a positive number of seconds, a day at most")
    if (device := device.lower()) not in ("auto", "cpu", "cuda"):
        raise UsageError(f"device is {device!r}; use auto, cpu or cuda (CUDA_VISIBLE_DEVICES chooses among GPUs)")
    given: dict[str, Any] = {
        "device": None if device == "auto" else device,
        "seed": seed,
        "profiles": _profiles(profile or []),
        "allow_torch": allow_torch or None,
        "sandbox": False if no_sandbox else None,
        "timeout": timeout,
        "time": "compiled" if time_compiled else timed or None,
    }
    stored = asdict(store.settings(out)) if os.path.exists(out / store.SETTINGS) else {}
    chosen = stored | {name: value for name, value in given.items() if value is not None}
    items = sources.open_source(
        source, preset=preset, columns=_columns(column or []), references=references, entry=entry
    )
    crew: Crew = Pool(chosen.get("sandbox", True)) if ray is None else Cluster(ray)
    with contextlib.closing(crew), audit_display.progress(items.count) as progress:
        summary = run.audit(
            items,
            out,
            _settings(chosen, gates, crew),
            jobs=jobs,
            time_limit=time_limit and max(time_limit - (time.monotonic() - began), math.ulp(1)),
            keep_going=keep_going,
            readable=[str(path) for path in (source, references) if path and os.path.isdir(path)],
            progress=progress,
            crew=crew,
        )
    summary.seconds = time.monotonic() - began
    print(audit_display.describe(summary))
    for remark in summary.remarks:
        print(f"kernelvet: {audit_display.plain(remark)}", file=sys.stderr)
    if summary.stopped == "wholesale":
        print("Stopped: check the source and the machine, or add --keep-going.")
        raise typer.Exit(FAILED)
    if summary.stopped:
        print(f"Stopped by the {summary.stopped}. The same command resumes.")
        raise typer.Exit(INCONCLUSIVE)
    print(f"Next: {shlex.join(['kernelvet', 'report', str(out)])}")


def _settings(chosen: dict[str, Any], gates: list[str] | None, crew: Crew) -> Settings:
    from kernelvet.audit.item import Settings

    with uncollected():
        from kernelvet.gates import select

    chosen = {"seed": secrets.randbits(48), **chosen}
    if gates or "gates" not in chosen:
        chosen["gates"] = select(gates or None)
    if "device" not in chosen:
        chosen["device"] = "cuda" if crew.has_gpu() else "cpu"
    return Settings(**chosen)


def _profiles(given: list[str]) -> tuple[str, ...]:
    names = " ".join(given).replace(",", " ").lower().split()
    if unknown := [name for name in names if name not in _PROFILES]:
        raise UsageError(f"there is no profile {unknown[0]!r}; the profiles are {' and '.join(_PROFILES)}")
    return tuple(dict.fromkeys(names))


def _columns(given: list[str]) -> dict[str, str]:
    if malformed := [pair for pair in given if not all(pair.partition("="))]:
        raise UsageError(f"--column is {malformed[0]!r}; give FIELD=NAME, such as candidate=code")
    return dict(pair.split("=", 1) for pair in given)
