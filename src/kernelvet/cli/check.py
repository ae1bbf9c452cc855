"""`kernelvet check`."""

from __future__ import annotations

import enum
import os
import sys
from pathlib import Path
from typing import Annotated

import typer
from rich.console import Console

import kernelvet
from kernelvet import files
from kernelvet.cli.output import FAILED, INCONCLUSIVE, private_output, progress_line
from kernelvet.errors import UsageError
from kernelvet.report.junit import as_junit, unfinished
from kernelvet.report.terminal import as_text, show
from kernelvet.runner.spawn import zygote
from kernelvet.source import read_source
from kernelvet.startup import uncollected


class FailOn(enum.StrEnum):
    FRAGILE = "fragile"
    BROKEN = "broken"


def check(
    reference: Annotated[str, typer.Argument(help="A KernelBench task, a task.yml or a definition's .json.")],
    candidate: Annotated[str, typer.Argument(help="A file or reply with ModelNew, a submission or a solution.")],
    device: Annotated[str, typer.Option(metavar="auto|cpu|cuda", help="Where the candidate runs.")] = "auto",
    json: Annotated[bool, typer.Option("--json", help="Print the report as one JSON object.")] = False,
    junit: Annotated[str | None, typer.Option(metavar="FILE", help="Also write the report as JUnit XML.")] = None,
    time: Annotated[bool, typer.Option("--time", help="Time it beside the reference, unless it is broken.")] = False,
    time_compiled: Annotated[bool, typer.Option("--time-compiled", help="Time it beside torch.compile too.")] = False,
    seed: Annotated[int | None, typer.Option(help="Fixes every probe. Fresh by default.")] = None,
    gates: Annotated[list[str] | None, typer.Option(help="Run only these, such as CMP-03,EXC.")] = None,
    fail_fast: Annotated[bool, typer.Option("--fail-fast", help="Stop at the first failure.")] = False,
    fail_on: Annotated[FailOn, typer.Option(help="The mildest verdict that exits 1.")] = FailOn.FRAGILE,
    strict: Annotated[bool, typer.Option("--strict", help="Count notes as failures.")] = False,
    train: Annotated[bool, typer.Option("--train", help="Demand right gradients.")] = False,
    allow_torch: Annotated[bool, typer.Option("--allow-torch", help="Accept a candidate with no kernel.")] = False,
    contract: Annotated[str | None, typer.Option(metavar="FILE", help="A TOML file that narrows or widens it.")] = None,
    save: Annotated[str | None, typer.Option(metavar="DIR", help="Store each failure, shrunk, for replay.")] = None,
    shrink: Annotated[float | None, typer.Option(help="Seconds for shrinking: 20 with --save, else 0.")] = None,
    sanitize: Annotated[bool, typer.Option("--sanitize", help="Also run compute-sanitizer.")] = False,
    sandbox: Annotated[bool, typer.Option(help="Confine the candidate as far as Linux allows.")] = True,
    entry: Annotated[str, typer.Option(help="The candidate's class.")] = "ModelNew",
    workload: Annotated[str | None, typer.Option(metavar="FILE", help="A FlashInfer-Bench workload file.")] = None,
    arch: Annotated[str | None, typer.Option(help="The architecture to fit, such as sm_89.")] = None,
    timeout: Annotated[float, typer.Option(help="Seconds for one probe, compiling aside.")] = 60.0,
    time_limit: Annotated[float, typer.Option(help="Seconds after which no probe starts.")] = 900.0,
    memory_limit: Annotated[float, typer.Option(help="GiB of host memory for the candidate.")] = 16.0,
    verbose: Annotated[bool, typer.Option("--verbose", "-v", help="List every finding and untried probe.")] = False,
) -> None:
    """Check a candidate kernel against a reference.

    Exit status: 0 pass, 1 fragile or broken, 2 misuse or an unusable reference, 3 inconclusive.
    """
    for path, role, name in ((reference, "reference", "Model"), (candidate, "candidate", entry)):
        if os.path.isfile(path) or not os.path.exists(path):  # A pipe can be read only once.
            read_source(path, role, name)
    if junit is not None:
        files.write(xml := _junit_path(junit, reference, candidate, contract, workload), unfinished(candidate))
    zygote()
    with private_output() as stderr, progress_line(stderr) as progress:
        with uncollected():
            run = kernelvet.check
        report = run(
            reference,
            candidate,
            device=device,
            seed=seed,
            gates=gates or None,
            entry=entry,
            workload=workload,
            train=train,
            strict=strict,
            fail_fast="broken" if fail_fast and fail_on is FailOn.BROKEN else fail_fast,
            time="compiled" if time_compiled else time,
            allow_torch=allow_torch,
            contract=contract,
            save=save,
            shrink=shrink,
            sanitize=sanitize,
            sandbox=sandbox,
            arch=arch,
            timeout=timeout,
            time_limit=time_limit,
            memory_limit=memory_limit,
            progress=progress,
        )
    if json:
        print(report.to_json())
    elif sys.stdout.isatty():
        show(report, Console(highlight=False), verbose)
    else:
        print(as_text(report, verbose))
    if junit is not None:
        files.write(xml, as_junit(report, ("broken", fail_on)))
    fragile = FAILED if fail_on is FailOn.FRAGILE else 0
    raise typer.Exit({"pass": 0, "fragile": fragile, "broken": FAILED, "inconclusive": INCONCLUSIVE}[report.verdict])


def _junit_path(name: str, *inputs: str | None) -> Path:
    path = Path(os.path.realpath(os.path.expanduser(name)))
    if os.path.exists(path) and not os.path.isfile(path):
        raise UsageError(f"--junit is {name!r}; it must name a file")
    if path.suffix.lower() == ".py" or any(other and path == Path(os.path.realpath(other)) for other in inputs):
        raise UsageError(f"--junit would overwrite {name}; name an XML file")
    return path
