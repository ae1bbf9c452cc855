"""The command line. It imports torch only once a command needs it."""

from __future__ import annotations

import contextlib
import enum
import os
import signal
import sys
from collections.abc import Callable, Iterator
from typing import Annotated, NoReturn, TextIO

import typer
from rich.console import Console
from rich.markdown import Markdown
from rich.progress import Progress, SpinnerColumn, TextColumn, TimeElapsedColumn
from rich.table import Column

import kernelvet
from kernelvet.errors import KernelvetError, one_line
from kernelvet.report.terminal import as_text, show
from kernelvet.runner.spawn import zygote
from kernelvet.task.source import read_source

_FAILED, _MISUSE, _INCONCLUSIVE = 1, 2, 3

app = typer.Typer(add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False)


class FailOn(enum.StrEnum):
    FRAGILE = "fragile"
    BROKEN = "broken"


def _print_version(wanted: bool) -> None:
    if wanted:
        print(f"kernelvet {kernelvet.__version__}")
        raise typer.Exit


@app.callback()
def _root(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, is_eager=True, help="Print the version.")
    ] = False,
) -> None:
    """Hold GPU kernels to a contract, and show the input that breaks them."""


@app.command()
def check(
    reference: Annotated[str, typer.Argument(help="A file with Model, get_inputs and get_init_inputs.")],
    candidate: Annotated[str, typer.Argument(help="A file with ModelNew, or a model's reply that holds one.")],
    device: Annotated[str, typer.Option(metavar="auto|cpu|cuda", help="Where the candidate runs.")] = "auto",
    json: Annotated[bool, typer.Option("--json", help="Print the report as one JSON object.")] = False,
    seed: Annotated[int | None, typer.Option(help="Fixes every probe. Fresh by default.")] = None,
    gates: Annotated[list[str] | None, typer.Option(help="Run only these, such as CMP-03,EXC.")] = None,
    fail_fast: Annotated[bool, typer.Option("--fail-fast", help="Stop at the first failure.")] = False,
    fail_on: Annotated[FailOn, typer.Option(help="The mildest verdict that exits 1.")] = FailOn.FRAGILE,
    strict: Annotated[bool, typer.Option("--strict", help="Count notes as failures.")] = False,
    train: Annotated[bool, typer.Option("--train", help="Demand right gradients.")] = False,
    allow_torch: Annotated[bool, typer.Option("--allow-torch", help="Count PyTorch's work as coverage.")] = False,
    entry: Annotated[str, typer.Option(help="The candidate's class.")] = "ModelNew",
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
    zygote()
    with _private_output() as stderr, _progress(stderr) as progress:
        report = kernelvet.check(
            reference,
            candidate,
            device=device,
            seed=seed,
            gates=gates or None,
            entry=entry,
            train=train,
            strict=strict,
            fail_fast=fail_fast,
            allow_torch=allow_torch,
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
    fragile = _FAILED if fail_on is FailOn.FRAGILE else 0
    raise typer.Exit({"pass": 0, "fragile": fragile, "broken": _FAILED, "inconclusive": _INCONCLUSIVE}[report.verdict])


@app.command()
def explain(
    gate: Annotated[str | None, typer.Argument(help="A gate's id. Without one, all the gates.")] = None,
) -> None:
    """Say what a gate demands, why, and how it is tried."""
    from kernelvet import gates

    text = "\n".join(gates.manual_page(gates.GATES[name]) for name in gates.select(gate)) if gate else gates.manual()
    if sys.stdout.isatty():
        Console().print(Markdown(text))
    else:
        print(text, end="")


@contextlib.contextmanager
def _private_output() -> Iterator[TextIO]:
    """Drop what the reference and its libraries print, so that stdout holds the report alone. Yields real stderr."""
    saved = {descriptor: os.dup(descriptor) for descriptor in (1, 2)}
    with open(os.devnull, "w") as null, open(os.dup(2), "w") as stderr:
        try:
            for descriptor in saved:
                os.dup2(null.fileno(), descriptor)
            with contextlib.redirect_stdout(null), contextlib.redirect_stderr(null):
                yield stderr
        finally:
            for descriptor, copy in saved.items():
                os.dup2(copy, descriptor)
                os.close(copy)


@contextlib.contextmanager
def _progress(stderr: TextIO) -> Iterator[Callable[[str, str], None]]:
    detail = TextColumn("{task.fields[detail]}", "dim", markup=False, table_column=Column(no_wrap=True, ratio=1))
    with Progress(
        SpinnerColumn(),
        TimeElapsedColumn(),
        TextColumn("{task.description:9}"),
        detail,
        console=Console(file=stderr),
        expand=True,
        transient=True,
        disable=not stderr.isatty(),
        redirect_stdout=False,
        redirect_stderr=False,
    ) as display:
        task = display.add_task("starting", detail="")
        yield lambda step, words: display.update(task, description=step, detail=words)


def _fail(message: str, code: int) -> NoReturn:
    print(f"kernelvet: {' '.join(message.splitlines())}", file=sys.stderr)
    sys.exit(code)


def main() -> None:
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # So that the scratch folder is removed.
    try:
        app()
    except KernelvetError as error:
        _fail(str(error), _MISUSE)
    except Exception as error:
        _fail(f"a fault of kernelvet's, not of the kernel: {one_line(error)}", _INCONCLUSIVE)
