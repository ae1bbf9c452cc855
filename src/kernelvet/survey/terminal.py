"""A survey as a table: one row for a task, one line for each thing found."""

from __future__ import annotations

import io
from collections import Counter
from collections.abc import Iterator, Sequence

from rich.console import Console
from rich.table import Table
from rich.text import Text

from kernelvet.survey.result import INSENSITIVE, LOOSE, TIGHT, Calls, Result, Status, Survey, Trials
from kernelvet.text import spelt_out

_COLOURS: dict[Status, str] = {
    "sound": "green",
    "weak": "yellow",
    "degenerate": "red",
    "inconclusive": "magenta",
    "unusable": "red",
    "skipped": "dim",
}
_ANSWERS = {
    "zeros": "zeros",
    "constant": "a constant",
    "stale_output": "another input's output",
    "own_input": "its own input",
}


def show(survey: Survey, console: Console) -> None:
    table = Table(box=None, pad_edge=False)
    table.add_column("task", overflow="fold", max_width=max(12, console.width // 3))
    table.add_column("status", no_wrap=True)
    for heading in ("inputs", "weights", "peak"):
        table.add_column(heading, justify="right", no_wrap=True)
    roomy = console.width >= 120
    table.add_column("found", overflow="fold")
    if not roomy:
        del table.columns[2:4]
    for result in (result for result in survey.tasks if result.status != "skipped"):
        memory = result.memory
        sizes = [_bytes(n) for n in (memory.inputs, memory.weights, memory.peak)] if memory else [""] * 3
        found = Text("\n".join(map(spelt_out, _lines(result))))
        status = Text(result.status, _COLOURS[result.status])
        table.add_row(Text(spelt_out(result.path)), status, *(sizes if roomy else sizes[2:]), found)
    console.print(table)
    console.print()
    statuses = Counter(result.status for result in survey.tasks)
    traits = Counter(name for result in survey.tasks for name in result.flaws + result.notes)
    if len(survey.tasks) > 1 and traits:
        console.print(Text(", ".join(f"{name.replace('_', ' ')} {count}" for name, count in traits.most_common())))
    counts = ", ".join(f"{statuses[status]} {status}" for status in _COLOURS if statuses[status])
    seconds = sum(result.seconds for result in survey.tasks)
    how = f" ({survey.settings.device}, seed {survey.settings.seed}, {seconds:.1f} s)"
    console.print(Text.assemble((counts or "no task", "bold"), (how, "dim")))


def as_text(survey: Survey) -> str:
    """Nothing is folded, so that a path can be searched for."""
    buffer = io.StringIO()
    show(survey, Console(file=buffer, width=4096, color_system=None, force_jupyter=False))
    return "\n".join(line.rstrip() for line in buffer.getvalue().splitlines())


def _lines(result: Result) -> Iterator[str]:
    if result.error:
        yield result.error
    if result.degenerate:
        yield "no input or weights that were tried tell a right output from a wrong one"
    if result.trials:
        yield from _trial_lines(result.trials)
    if result.calls:
        yield from _call_lines(result.calls)


def _trial_lines(trials: Trials) -> Iterator[str]:
    if trials.input_change < INSENSITIVE:
        other = trials.input_change_other_weights
        cure = "" if other is None else f"; other weights {'cure' if other >= INSENSITIVE else 'do not cure'} it"
        figure = "" if other is None else f" ({other:.2g})"
        yield f"insensitive: a new input moves the output by {trials.input_change:.2g} of its size{cure}{figure}"
    tight = trials.passing(TIGHT)
    loose = [name for name in trials.passing(LOOSE) if name not in tight]
    for label, names in (("1e-2 and 1e-4", tight), ("1e-2", loose)):
        if names:
            yield f"passed at {label} by " + ", ".join(f"{_ANSWERS[n]} ({trials.tolerances[n]:.2g})" for n in names)
    if trials.non_finite:
        yield f"non-finite: {100 * trials.non_finite:.3g}% of the output"
    if trials.never_negative:
        ranges = [f"{name} ({low:.2g} to {high:.2g})" for name, (low, high) in trials.never_negative.items()]
        yield f"never negative: {_few(ranges)}"
    if trials.scope != "own size":
        yield f"tested on a {trials.scope}: {_sizes(trials.sizes)}"


def _call_lines(calls: Calls) -> Iterator[str]:
    if calls.random_change:
        mode = "in eval mode too" if calls.random_in_eval else "but not in eval mode"
        yield f"random: other random numbers move the output by {calls.random_change:.2g} of its size, {mode}"
    if calls.repeat_change:
        yield f"stateful: a second call moves the output by {calls.repeat_change:.2g} of its size"
    if calls.state:
        yield f"stateful: a call changes {_few(calls.state)}"
    if calls.changed_inputs:
        yield f"changes its inputs: {_few(calls.changed_inputs)}"
    if calls.sizes and (calls.random_change or calls.repeat_change):
        yield f"calls compared on a smaller task: {_sizes(calls.sizes)}"


def _sizes(sizes: dict[str, int]) -> str:
    return ", ".join(f"{name} = {value}" for name, value in sizes.items())


def _few(names: Sequence[str]) -> str:
    return ", ".join(names) if len(names) <= 3 else f"{', '.join(names[:2])} and {len(names) - 2} more"


def _bytes(count: int | None) -> str:
    if count is None:
        return "unknown"
    power = min(max(0, (count.bit_length() - 1) // 10), 5)
    value = count / 1024**power
    return f"{value:.{int(power > 0 and value < 10)}f} {('B', 'KiB', 'MiB', 'GiB', 'TiB', 'PiB')[power]}"
