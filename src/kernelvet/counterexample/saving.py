"""The files of one counterexample."""

from __future__ import annotations

import dataclasses
import re
from dataclasses import replace
from pathlib import Path

import torch

from kernelvet._version import __version__
from kernelvet.counterexample.folder import publish
from kernelvet.counterexample.record import CANDIDATE, REFERENCE, SCRIPT, Fault, Record, Run, Settings
from kernelvet.counterexample.script import script_for
from kernelvet.counterexample.storage import to_files
from kernelvet.judge.lab import Lab
from kernelvet.report.model import Finding
from kernelvet.source import Source
from kernelvet.task.candidate import Candidate

_NO_FILES = "callables are not stored, so there is no script and nothing to replay"
_IMPORT = re.compile(r"^[ \t]*(?:from|import)[ \t]+(\w+)", re.MULTILINE)


def save(
    lab: Lab, candidate: Candidate, finding: Finding, folder: Path, shown: tuple[Run, Fault] | str
) -> tuple[Path, list[str]]:
    """`shown` is the failing run, or why there is none. Returns the subfolder, and what it lacks."""
    task, limits = lab.reference.task, []
    run, fault = (None, None) if isinstance(shown, str) else shown
    sources = {}
    if fault and candidate.source:  # These only choose the script's parts, so a guess will do.
        code = candidate.source.code
        imported = "cpp_extension" not in code and any(trial.execution.has_kernels for trial in lab.trials.values())
        fault = replace(
            fault, triton="triton" in code or imported, autotuned=fault.autotuned or "triton.autotune" in code
        )
        stray = fault.kind == "strays" or (fault.kind == "crashes" and run and run.fence)
        if stray and not fault.scripted and ("triton.jit" in code or (imported and lab.options.device == "cpu")):
            fault = replace(fault, scripted=True, interpreted=True, guarded=False, seconds=None)
    if task.source and candidate.source:
        sources = {REFERENCE: task.source, CANDIDATE: candidate.source}
    if isinstance(shown, str):
        limits.append(f"no input is stored{' and there is no script' if sources else ''}: {shown}")
    if sources and fault and not fault.scripted:
        limits.append("there is no script: the stray access leaves no trace that torch can see")
    if not sources:
        limits.append(_NO_FILES)
    if beside := sorted({name for source in sources.values() for name in _neighbours(source)}):
        limits.append(f"copy in {', '.join(beside)}, which the models import")
    names = [field.name for field in dataclasses.fields(Settings) if field.name != "entry"]
    record = Record(
        gate=finding.gate,
        severity="broken" if finding.severity == "broken" else "fragile",
        message=finding.message,
        input=finding.smallest or finding.input,
        versions={"kernelvet": __version__, "torch": str(torch.__version__)},
        settings=Settings(entry=candidate.entry, **{name: getattr(lab.options, name) for name in names}),
        contract=dict(vars(task.contract)),
        gates=finding.replay or finding.gate,
        files=bool(sources),
        limits=limits,
        run=run,
        fault=fault,
    )
    files = {name: source.code.encode(errors="replace") for name, source in sources.items()}
    if sources and run and fault and fault.scripted:
        files[SCRIPT] = script_for(run, fault).encode()
    return publish(folder, re.sub(r"[^\w-]", "_", finding.gate), {**files, **to_files(record)}), limits


def _neighbours(source: Source) -> list[str]:
    """The modules beside a file that it imports."""
    if source.path is None:
        return []
    places = (source.path.parent / name for module in _IMPORT.findall(source.code) for name in (f"{module}.py", module))
    return [place.name for place in places if (place if place.suffix else place / "__init__.py").is_file()]
