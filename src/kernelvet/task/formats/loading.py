"""Choosing a format by its file, and loading the task and the candidate."""

from __future__ import annotations

import os
from pathlib import Path
from typing import Any

import torch

from kernelvet.errors import UnusableReference, UsageError, one_line
from kernelvet.source import Source, read_source
from kernelvet.task.candidate import Candidate
from kernelvet.task.formats import flashinfer, gpumode
from kernelvet.task.formats.listed import ListedTask
from kernelvet.task.formats.packing import PACKED, SCHEMA
from kernelvet.task.task import cuda_as

_YAML, _JSON = (".yml", ".yaml"), ".json"
_TASKS = {"gpumode": gpumode.GpuModeTask, "flashinfer": flashinfer.FlashInferTask}


def load_packed(
    reference: object, candidate: object, workload: object, device: str, others: bool = False
) -> tuple[ListedTask, Candidate] | None:
    """None if the reference is in neither format. `others` says that arguments for another kind of task were given."""
    suffix = _suffix(reference)
    if workload is not None and (suffix != _JSON or not isinstance(workload, str | os.PathLike)):
        raise UsageError("workload is the path of a FlashInfer-Bench workload file, and goes with a definition's .json")
    if suffix not in (*_YAML, _JSON) and _suffix(candidate) in _YAML:
        raise UsageError(f"the arguments are swapped: {candidate} is a task; give it first")
    if not isinstance(reference, str | os.PathLike):
        return None
    secrets: tuple[str, ...] = ()
    if suffix in _YAML:
        source, secrets = gpumode.read(reference)
    elif suffix == _JSON:
        source, secrets = flashinfer.read(reference, workload)
    elif suffix != ".py" or not os.path.isfile(reference):
        return None
    elif PACKED not in (source := read_source(reference, "reference", "Model")).code or not source.defines(PACKED):
        return None  # Only a counterexample's reference is stored packed.
    if others or not isinstance(candidate, str | os.PathLike):
        raise UsageError(f"{source.name} takes a candidate as a path or as text, and neither inputs nor an entry")
    task = _task(source, device)
    task.secrets, task.workload = secrets, os.fspath(workload) if workload else None
    return task, task.candidate(candidate)


def _suffix(given: object) -> str:
    is_path = isinstance(given, os.PathLike) or (isinstance(given, str) and "\n" not in given)
    return Path(given).suffix.lower() if is_path else ""  # type: ignore[arg-type]


def _task(source: Source, device: str) -> ListedTask:
    namespace: dict[str, Any] = {"__name__": "kernelvet_reference"}
    try:
        with cuda_as(device), torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(0)
            exec(compile(source.code, source.name, "exec", dont_inherit=True), namespace)
    except (Exception, SystemExit) as error:
        raise UnusableReference(f"the reference {source.name} fails to load: {one_line(error)}") from None
    if namespace[PACKED]["schema"] > SCHEMA:
        raise UsageError(f"{source.name} was stored by a later release of kernelvet")
    return _TASKS[namespace[PACKED]["format"]](source, namespace, device)
