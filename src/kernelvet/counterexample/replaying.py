"""Running a stored counterexample again, with its own candidate or with another."""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Literal

import torch

from kernelvet import checking
from kernelvet.counterexample import storage
from kernelvet.counterexample.record import CANDIDATE, REFERENCE, Fault, Record, Run
from kernelvet.counterexample.stored_reference import StoredReference
from kernelvet.counterexample.symptom import ALWAYS_WRONG, Symptom, symptoms
from kernelvet.counterexample.words import outcome
from kernelvet.errors import UsageError
from kernelvet.gates import GATES
from kernelvet.gates.findings import finding_for
from kernelvet.judge import baseline
from kernelvet.judge.lab import Lab
from kernelvet.judge.options import Options
from kernelvet.judge.reference import undisturbed
from kernelvet.judge.trial import Trial
from kernelvet.oracle.noise import Model
from kernelvet.runner.execution import IN_PYTORCH
from kernelvet.runner.process import Runner
from kernelvet.task.candidate import Candidate
from kernelvet.task.kernelbench import KernelBenchTask
from kernelvet.task.source import read_source

Result = Literal["fails", "passes", "inconclusive"]


@dataclass(frozen=True)
class Replayed:
    path: str
    gate: str
    result: Result
    message: str
    input: str | None  # as it was stored
    device: str


def replay(
    path: Path, other: Path | None = None, device: str = "auto", progress: Callable[[str], None] = lambda text: None
) -> list[Replayed]:
    """One counterexample, or each one in a folder. Raises UsageError before any runs, if one cannot be read."""
    folders = storage.find(path)
    for folder in folders:
        _verify(folder, other)
    replayed = []
    for folder in folders:
        progress(folder.name)
        record = storage.read(folder)
        found_on = record.settings.device
        here = checking._device("cpu" if device.lower() == "auto" and found_on == "cpu" else device)
        result, message = _run(folder, record, other or folder / CANDIDATE, here)
        # A CPU does not show every fault, so a pass there counts only if it shows this one.
        unproven = result == "passes" and here == "cpu" and found_on == "cuda"
        if unproven and (other is None or _run(folder, record, folder / CANDIDATE, here)[0] != "fails"):
            result, message = "inconclusive", "the fault was found on a GPU, and does not show on a CPU"
        replayed.append(Replayed(str(folder), record.gate, result, message, record.input, here))
    return replayed


def _verify(folder: Path, other: Path | None) -> None:
    record = storage.read(folder)
    if record.run is None and record.gate not in GATES:
        raise UsageError(f"{folder} needs the gate {record.gate!r:.40}, which this kernelvet does not have")
    if record.files:
        read_source(folder / REFERENCE, "reference", "Model")
        read_source(other or folder / CANDIDATE, "candidate", record.settings.entry)


def _run(folder: Path, record: Record, candidate: Path, device: str) -> tuple[Result, str]:
    if not record.files:
        return "inconclusive", "it was saved from callables, which are not stored"
    if record.run is None or record.fault is None:
        return _run_gate(folder, record, candidate, device)
    settings: dict[str, Any] = {**dataclasses.asdict(record.settings), "device": device}
    source = read_source(candidate, "candidate", entry := settings.pop("entry"))
    subject = Candidate(source.name, source, entry)
    if cause := subject.unusable():
        return "fails", cause
    options = Options(gates=(), fail_fast=False, **settings)
    with checking._judging, undisturbed(device), contextlib.closing(Runner(subject, device, options.arch)) as runner:
        task = KernelBenchTask(read_source(folder / REFERENCE, "reference", "Model"))
        reference = StoredReference(task, record.run, options.seed, device)
        lab = Lab(reference, runner, False, options)
        loaded = runner.load(lab.limits(building=True))
        if loaded.status in ("raised", "crashed"):
            return "fails", f"{subject.name} does not build: {loaded.message}"
        if loaded.status != "ok":
            return "inconclusive", loaded.message
        try:
            return _judge(lab, _trial(lab, reference, record.run, record.fault), record.gate, record.run, record.fault)
        except (torch.OutOfMemoryError, MemoryError):
            return "inconclusive", "the judge ran out of memory"


def _run_gate(folder: Path, record: Record, candidate: Path, device: str) -> tuple[Result, str]:
    settings = dataclasses.asdict(record.settings)
    settings.update(device=device, arch=record.settings.arch and f"sm_{record.settings.arch}")
    report = checking.check(folder / REFERENCE, candidate, gates=record.gate, fail_fast=True, **settings)
    if report.verdict in ("fragile", "broken"):
        return "fails", report.findings[0].message
    gate = report.gates[record.gate]
    if report.verdict == "inconclusive" or gate.status == "skipped":
        return "inconclusive", report.reason or gate.reason or ""
    return "passes", "the whole gate was run again"


def _trial(lab: Lab, reference: StoredReference, run: Run, fault: Fault) -> Trial:
    probe = reference.probe
    if lab.options.device == "cuda" and (run.fence or fault.kind == "strays"):
        probe = replace(probe, watch="start fence" if run.fence == "start" else "end fence")
    lab.base = replace(lab.base, sizes=probe.sizes)
    lab.model = model = Model(tf32=run.tf32, other_gelu=run.other_gelu, rounded_to=run.rounded_to)
    trial = lab.run(probe)
    if trial.right or trial.status not in ("judged", "skipped") or not reference.slots(probe.calls[0].sizes):
        return trial
    # The candidate may keep its weights in another order. Ordinary probes settle that, as they do in a check.
    lab.trials.clear()
    if rungs := baseline.stand_ins(reference):
        baseline.establish(lab, rungs)
        if probe.weights:
            lab.run(replace(lab.base, weights=True))
    lab.model, lab.own_skipped = model, None
    return lab.run(probe)


def _judge(lab: Lab, trial: Trial, gate: str, run: Run, fault: Fault) -> tuple[Result, str]:
    if trial.status in ("skipped", "invalid") or trial.reason == IN_PYTORCH:
        return "inconclusive", trial.reason or "the candidate defines no backward"
    own = [symptom for symptom in symptoms(trial) if _is_stored(symptom, run, fault)]
    if trial.status == "refused" and not own:
        # Refusing loudly is allowed, except on the task as given and for some values only.
        if finding := finding_for(gate, trial, lab):
            return "fails", finding.message
        return "passes", f"it now refuses the input loudly: {trial.reason}"
    if found := own or [symptom for symptom in symptoms(trial) if symptom.kind in ALWAYS_WRONG]:
        return "fails", outcome(trial, found[0])
    return "passes", "the candidate's result is the reference's"


def _is_stored(symptom: Symptom, run: Run, fault: Fault) -> bool:
    if symptom.kind == "changes":  # Another argument may be one that the reference changes too.
        return fault.changes and symptom.output == fault.output
    return symptom.kind == fault.kind or (symptom.kind == "strays" and run.fence is not None)
