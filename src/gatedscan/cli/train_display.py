"""What `gatedscan train` prints."""

import contextlib
import json
import statistics
import sys
from collections.abc import Callable, Iterator

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn

from gatedscan.training.record import Record, title

_SMOOTHING = 10  # steps
_LINES = 10


def say(words: str) -> None:
    """A file's name or a model's bytes may be more than the terminal can spell."""
    encoding = sys.stdout.encoding or "ascii"
    print(words.encode(encoding, "backslashreplace").decode(encoding), flush=True)


def introduce(record: Record) -> None:
    say(f"{title(record)}: {record['parameters']:,} parameters, on {record['machine']['device']}.")


@contextlib.contextmanager
def progress(steps: int) -> Iterator[Callable[[Record], None]]:
    """A bar on a terminal, and elsewhere a line for each tenth of the run."""
    console = Console(stderr=True)
    columns = (BarColumn(30), MofNCompleteColumn(), TextColumn("{task.description}"), TimeRemainingColumn())
    with Progress(*columns, console=console, transient=True, disable=not console.is_interactive) as bar:
        task = bar.add_task("starting", total=steps)

        def show(record: Record) -> None:
            done, loss = len(record["losses"]), f"loss {statistics.fmean(record['losses'][-_SMOOTHING:]):.3f}"
            bar.update(task, completed=done, description=loss)
            if bar.disable and done * _LINES % steps < _LINES:
                print(f"step {done:,} of {steps:,}: {loss}", file=sys.stderr, flush=True)

        yield show


def summarise(record: Record) -> None:
    if len(record["held_out"]) > 1:
        first, last = record["held_out"][0], record["held_out"][-1]
        say(
            f"Held out, after {last['step']:,} steps: loss {first['loss']:.3f} to {last['loss']:.3f}, "
            f"accuracy {first['accuracy']:.1%} to {last['accuracy']:.1%}."
        )
    if record["tokens_per_second"]:
        say(f"{record['tokens_per_second']:,} tokens a second, through the {record['backend']} back end.")
    if record["sample"]:
        say(f"It continues {record['sample']['prompt']!r} with {record['sample']['continued']!r}.")


def ending(record: Record) -> str:
    cause = f": {record['fault']}" if record["fault"] else ""
    return f"{record['status']} after {len(record['losses']):,} of {record['options']['steps']:,} steps{cause}"


def dump(record: Record) -> None:
    say(json.dumps(record))
