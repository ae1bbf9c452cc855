"""An audit's progress and summary."""

from __future__ import annotations

import contextlib
import datetime
import sys
import time
from collections.abc import Callable, Iterator

from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn

from kernelvet.audit.run import Summary
from kernelvet.text import spelt_out

LINE_SECONDS = 30.0

_VERDICTS = ("pass", "fragile", "broken", "inconclusive", "error")


@contextlib.contextmanager
def progress(total: int | None) -> Iterator[Callable[[Summary], None]]:
    """A bar on a terminal, and elsewhere a line every so often."""
    if sys.stderr.isatty():
        columns = (BarColumn(30), TextColumn("{task.description}", markup=False))
        with Progress(*columns, console=Console(stderr=True), transient=True, refresh_per_second=2) as bar:
            task = bar.add_task("starting", total=total)
            yield lambda summary: bar.update(task, completed=summary.done, description=standing(summary, total))
        return
    last = time.monotonic()

    def line(summary: Summary) -> None:
        nonlocal last
        if time.monotonic() - last >= LINE_SECONDS:
            last = time.monotonic()
            print(standing(summary, total), file=sys.stderr, flush=True)

    yield line


def standing(summary: Summary, total: int | None) -> str:
    parts = [f"{summary.done:,} kernels" if total is None else f"{summary.done:,} of {total:,} kernels"]
    if summary.judged:
        parts.append(f"{_rate(summary):.1f} a minute")
        if total is not None and total >= summary.done:
            parts.append(f"{datetime.timedelta(seconds=round(60 * (total - summary.done) / _rate(summary)))} left")
    return ", ".join(parts)


def describe(summary: Summary) -> str:
    kernels, workers = _counted(summary.judged, "kernel"), _counted(summary.workers, "worker")
    lines = [f"Judged {kernels} in {summary.seconds:.0f} s on {workers}: {_rate(summary):.1f} kernels a minute."]
    others = {
        "already judged": summary.current,
        "unreadable": summary.unreadable,
        "skipped for a repeated id": summary.repeated,
    }
    for title, counts in (("Besides", others), ("Verdicts", {name: summary.verdicts[name] for name in _VERDICTS})):
        if any(counts.values()):
            lines.append(f"{title}: {', '.join(f'{count:,} {name}' for name, count in counts.items() if count)}.")
    return "\n".join(lines)


def plain(text: str) -> str:
    """A remark may quote a kernel, whose escape codes must not reach the terminal."""
    return spelt_out(text[:1000])


def _rate(summary: Summary) -> float:
    return 60 * summary.judged / max(summary.seconds, 1e-3)


def _counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"
