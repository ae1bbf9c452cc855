"""`kernelvet check-task`."""

from __future__ import annotations

import math
import sys
from collections.abc import Collection
from json import dumps
from typing import Annotated

import typer
from rich.console import Console

from kernelvet.cli.output import FAILED, INCONCLUSIVE, MISUSE, private_output, progress_line
from kernelvet.errors import UsageError
from kernelvet.survey.files import task_files
from kernelvet.survey.result import Settings
from kernelvet.survey.terminal import as_text, show
from kernelvet.text import spelt_out

_EXITS = {"unusable": MISUSE, "degenerate": FAILED, "weak": FAILED, "inconclusive": INCONCLUSIVE}
_INTERRUPTED = 130


def check_task(
    references: Annotated[list[str], typer.Argument(metavar="REFERENCE...", help="Task files, or folders of them.")],
    device: Annotated[str, typer.Option(metavar="auto|cpu|cuda", help="Where the standard test runs.")] = "auto",
    json: Annotated[bool, typer.Option("--json", help="Print the results as one JSON object.")] = False,
    seed: Annotated[int, typer.Option(help="Fixes the inputs and the weights.")] = 0,
    full_size: Annotated[bool, typer.Option("--full-size", help="Test at the task's own size, however large.")] = False,
    time_limit: Annotated[float, typer.Option(help="Seconds for one task.")] = 120.0,
    memory_limit: Annotated[float, typer.Option(help="GiB of host memory for one task.")] = 16.0,
) -> None:
    """Check tasks, with no candidate: can a test on them tell a right kernel from a wrong one?

    Exit status: 0 all sound, 1 a weak or degenerate task, 2 misuse or an unusable file, 3 inconclusive.
    """
    if not sys.platform.startswith("linux"):
        raise UsageError(f"kernelvet runs on Linux, as Triton does; this is {sys.platform}")
    if device.lower() not in ("auto", "cpu", "cuda"):
        raise UsageError(f"device is {device!r}; use auto, cpu or cuda")
    for name, value in (("--time-limit", time_limit), ("--memory-limit", memory_limit)):
        if not 0 < value < math.inf:
            raise UsageError(f"{name} is {value:g}; it must be a positive number")
    files = task_files(references)
    with private_output() as stderr, progress_line(stderr) as progress:
        from kernelvet.survey import run

        survey = run.begin(Settings(device.lower(), seed, time_limit, memory_limit, full_size))
        try:
            for result in run.results(files, survey.settings, lambda step, path: progress(step, spelt_out(path))):
                survey.tasks.append(result)
        except KeyboardInterrupt:
            print(f"kernelvet: interrupted after {len(survey.tasks)} of {len(files)} files", file=stderr)
    statuses = {result.status for result in survey.tasks}
    finished = len(survey.tasks) == len(files)
    if finished and statuses == {"skipped"}:
        raise UsageError(f"no file in {', '.join(map(spelt_out, references))} defines a Model")
    if json:
        print(dumps(survey.to_dict(), allow_nan=False))
    elif sys.stdout.isatty():
        show(survey, Console(highlight=False))
    else:
        print(as_text(survey))
    raise typer.Exit(exit_code(statuses) if finished else _INTERRUPTED)


def exit_code(statuses: Collection[str]) -> int:
    return next((code for status, code in _EXITS.items() if status in statuses), 0)
