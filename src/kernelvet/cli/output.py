"""What the commands share: exit codes, a clean stdout, and the progress line."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Callable, Iterator
from typing import TextIO

from rich.console import Console
from rich.progress import Progress, SpinnerColumn, TextColumn, TimeElapsedColumn
from rich.table import Column

FAILED, MISUSE, INCONCLUSIVE = 1, 2, 3


@contextlib.contextmanager
def private_output() -> Iterator[TextIO]:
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
def progress_line(stderr: TextIO) -> Iterator[Callable[[str, str], None]]:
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
