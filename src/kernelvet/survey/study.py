"""One task, step by step. Each step yields fields of its `Result`, so that a stop loses only what is left."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import torch

from kernelvet.errors import KernelvetError, UnusableReference, UsageError, one_line
from kernelvet.judge import baseline
from kernelvet.judge.process_state import undisturbed
from kernelvet.judge.reference import Reference
from kernelvet.probes.probe import Probe
from kernelvet.source import read_source
from kernelvet.survey.calls import compare_calls
from kernelvet.survey.footprint import footprint
from kernelvet.survey.result import INSENSITIVE, TIGHT, Settings, Trials
from kernelvet.survey.scale import affordable, batch_only, scale
from kernelvet.survey.trials import run_trials
from kernelvet.task.kernelbench import KernelBenchTask
from kernelvet.task.sizes import Sizer
from kernelvet.task.task import OWN

Fields = dict[str, Any]

_QUICK_FOR_THE_ORACLE = 2**21  # in the units of `Measure.cost`


def warm_up() -> None:
    """Do the imports that the meta device makes on first use, which every task would repeat."""
    with torch.device("meta"):
        torch.nn.functional.layer_norm(torch.empty(2, 2) + 1, (2,))


def study(path: str, named: bool, settings: Settings) -> Iterator[Fields]:
    """A file that was not `named` is skipped if it is no task."""
    try:
        with undisturbed(settings.device):
            yield from _steps(path, named, settings)
    except KernelvetError as error:
        cause = str(error).removeprefix("the reference ").removeprefix("file ").removeprefix(path).lstrip(", ")
        yield _starved(error) or {"stopped": "unusable", "error": cause}
    except SystemExit as error:
        yield {"stopped": "unusable", "error": f"exits with {error.code!r}"}
    except Exception as error:
        yield _starved(error) or {"stopped": "inconclusive", "error": f"cannot be surveyed: {one_line(error)}"}


def _starved(error: BaseException) -> Fields | None:
    words = ("out of memory", "can't allocate memory", "MemoryError")
    starved = any(word in one_line(error, 1000) for word in words)
    return {"stopped": "inconclusive", "error": "runs out of memory"} if starved else None


def _steps(path: str, named: bool, settings: Settings) -> Iterator[Fields]:
    if "\n" in path:
        raise UsageError("has a line break in its name")
    source = read_source(path, "reference", "Model")
    if not source.syntax_error() and not any(map(source.defines, ("Model", "get_inputs", "*"))):
        yield {"stopped": "unusable" if named else "skipped", "error": "defines no Model"}
        return
    task = KernelBenchTask(source)
    if memory := footprint(task.variant(OWN), affordable=False):
        yield {"memory": memory}
    own = Sizer(task).own
    if (memory is None or memory.peak is None) and affordable(own, "cpu"):
        yield {"memory": footprint(task.variant(OWN), affordable=True) or memory}
    reference = Reference(batch_only(task, own, settings.device), settings.seed, settings.device)
    smallest = reference.ladder[0]
    yield {"calls": (calls := compare_calls(reference, smallest))}
    scope, sizes = scale(reference, settings.full_size)
    try:
        trials = run_trials(reference, scope, sizes, stateful=calls.repeat_change > 0)
    except Exception as error:
        if sizes == OWN and not _starved(error):
            _blame_if_it_fails(reference)
        raise
    yield {"trials": trials}
    if reference.sizer.cost(smallest) > _QUICK_FOR_THE_ORACLE and _responds(trials):
        yield {"degenerate": False}
        return
    if reference.task is not task:
        reference = Reference(task, settings.seed, settings.device)
    # Raises for a reference that cannot be recorded, which is not therefore degenerate.
    reference.prepare(Probe(reference.ladder[0]), frozenset())
    rungs = baseline.stand_ins(reference)
    yield {"degenerate": not rungs}
    if rungs and rungs[0] != reference.ladder[0]:
        yield {"calls": compare_calls(reference, rungs[0])}


def _responds(trials: Trials) -> bool:
    """Whether the output plainly depends on the input, with these weights or with others."""
    if trials.input_change < INSENSITIVE:
        return (trials.input_change_other_weights or 0) >= INSENSITIVE
    return not trials.non_finite and "stale_output" not in trials.passing(TIGHT)


def _blame_if_it_fails(reference: Reference) -> None:
    try:
        reference.run(Probe(), reference.device)
    except Exception as error:
        raise UnusableReference(f"fails on its own inputs: {one_line(error)}") from None
