"""`kernelvet replay`."""

from __future__ import annotations

import dataclasses
from json import dumps
from pathlib import Path
from typing import Annotated

import typer

from kernelvet.cli.output import FAILED, INCONCLUSIVE, private_output, progress_line
from kernelvet.errors import UsageError
from kernelvet.runner.spawn import zygote
from kernelvet.text import printable

_SCHEMA = 1
_EXITS = {"fails": FAILED, "inconclusive": INCONCLUSIVE, "passes": 0}  # the gravest first


def replay(
    path: Annotated[Path, typer.Argument(help="A counterexample's folder, or the folder that --save was given.")],
    candidate: Annotated[Path | None, typer.Option(help="Run this file in place of the stored candidate.")] = None,
    device: Annotated[str, typer.Option(metavar="auto|cpu|cuda", help="auto is where the fault was found.")] = "auto",
    sandbox: Annotated[bool, typer.Option(help="Confine the candidate as far as Linux allows.")] = True,
    json: Annotated[bool, typer.Option("--json", help="Print the results as one JSON object.")] = False,
) -> None:
    """Run a saved counterexample again. This runs the code in its folder.

    Exit status: 0 it now passes, 1 it still fails, 2 misuse or an unreadable file, 3 inconclusive.
    """
    if not path.exists():
        raise UsageError(f"{path} does not exist")
    zygote()
    with private_output() as stderr, progress_line(stderr) as progress:
        from kernelvet import replaying

        replayed = replaying.replay(path, candidate, device, sandbox, lambda name: progress("replay", name))
    overall = next(result for result in _EXITS if any(one.result == result for one in replayed))
    if json:
        print(dumps({"schema": _SCHEMA, "result": overall, "counterexamples": list(map(dataclasses.asdict, replayed))}))
    else:
        for one in replayed:
            print(printable(f"{one.result}[{one.gate}]: {one.message}"))
            for name, value in (("stored", one.input), ("folder", one.path)):
                if value:
                    print(printable(f"  {name:8}  {value}"))
    raise typer.Exit(_EXITS[overall])
