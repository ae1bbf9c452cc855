"""Running a stored counterexample again, with its own candidate or with another."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Literal

from kernelvet import checking
from kernelvet.contract import Contract
from kernelvet.counterexample import storage
from kernelvet.counterexample.record import CANDIDATE, REFERENCE, Fault, Record, Run
from kernelvet.counterexample.stored_reference import StoredReference
from kernelvet.counterexample.symptom import ALWAYS_WRONG, Symptom, symptoms, without_numbers
from kernelvet.counterexample.words import outcome
from kernelvet.errors import UsageError
from kernelvet.gates import GATES
from kernelvet.gates.findings import finding_for
from kernelvet.judge import baseline
from kernelvet.judge.lab import Lab
from kernelvet.judge.options import Options
from kernelvet.judge.process_state import undisturbed
from kernelvet.judge.runners import Runners
from kernelvet.judge.trial import Trial
from kernelvet.oracle.noise import Model
from kernelvet.runner.execution import IN_PYTORCH
from kernelvet.source import read_source
from kernelvet.task import terms
from kernelvet.task.candidate import Candidate
from kernelvet.task.formats.loading import load_packed
from kernelvet.task.kernelbench import KernelBenchTask
from kernelvet.task.task import Task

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
    path: Path,
    other: Path | None = None,
    device: str = "auto",
    sandbox: bool = True,
    progress: Callable[[str], None] = lambda text: None,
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
        here = checking.choose_device("cpu" if device.lower() == "auto" and found_on == "cpu" else device)
        settings = {**dataclasses.asdict(record.settings), "device": here, "sandbox": sandbox}
        result, message = _run(folder, record, other or folder / CANDIDATE, settings)
        # A CPU does not show every fault, so a pass there counts only if it shows this one.
        unproven = result == "passes" and here == "cpu" and found_on == "cuda"
        if unproven and (other is None or _run(folder, record, folder / CANDIDATE, settings)[0] != "fails"):
            result, message = "inconclusive", "the fault was found on a GPU, and does not show on a CPU"
        replayed.append(Replayed(str(folder), record.gate, result, message, record.input, here))
    return replayed


def _verify(folder: Path, other: Path | None) -> None:
    record = storage.read(folder)
    if _needs_gate(record) and (unknown := {record.gate, *record.gates.split(",")} - GATES.keys()):
        raise UsageError(f"{folder} needs the gate {min(unknown)!r:.40}, which this kernelvet does not have")
    if record.files:
        read_source(folder / REFERENCE, "reference", "Model")
        read_source(other or folder / CANDIDATE, "candidate", record.settings.entry)


def _needs_gate(record: Record) -> bool:
    """Only the gate calls a model in the special ways, and knows whether the reference's bits vary too."""
    run, fault = record.run, record.fault
    return run is None or fault is None or bool(fault.repeats or run.repeat or run.far or run.busy_stream)


def _contract(record: Record) -> Contract:
    known = {field.name for field in dataclasses.fields(Contract)}
    return Contract(**{name: value for name, value in record.contract.items() if name in known})


def _run(folder: Path, record: Record, candidate: Path, settings: dict[str, Any]) -> tuple[Result, str]:
    if not record.files:
        return "inconclusive", "it was saved from callables, which are not stored"
    if record.run is None or record.fault is None or _needs_gate(record):
        return _run_gate(folder, record, candidate, settings)
    options = Options(gates=(), fail_fast=False, **{name: v for name, v in settings.items() if name != "entry"})
    with checking.judging, undisturbed(options.device):
        task, subject = _load(folder / REFERENCE, candidate, record.settings.entry, options.device)
        if cause := subject.unusable():
            return "fails", cause
        terms.bind(task, _contract(record))
        reference = StoredReference(task, record.run, options.seed, options.device)
        with Runners(task, subject, options) as runners:
            lab = Lab(reference, runners, runners.usual, options)
            loaded = lab.runner.load(lab.limits())
            if loaded.status in ("raised", "crashed"):
                return "fails", f"{subject.name} does not build: {loaded.message}"
            if loaded.status != "ok":
                return "inconclusive", loaded.message
            return _judge(lab, _trial(lab, reference, record.run, record.fault), record, record.run, record.fault)


def _load(reference: Path, candidate: Path, entry: str, device: str) -> tuple[Task, Candidate]:
    if packed := load_packed(reference, candidate, None, device):
        return packed
    source = read_source(candidate, "candidate", entry)
    return KernelBenchTask(read_source(reference, "reference", "Model")), Candidate(source.name, source, entry)


def _run_gate(folder: Path, record: Record, candidate: Path, settings: dict[str, Any]) -> tuple[Result, str]:
    arch = record.settings.arch
    settings = {**settings, "arch": arch and f"sm_{arch}", "contract": _contract(record), "gates": record.gates}
    report = checking.check(folder / REFERENCE, candidate, **settings)
    gate, unbuilt = report.gates[record.gate], report.verdict == "broken" and report.coverage is None
    if gate.status == "fail" or unbuilt:
        return "fails", next(finding.message for finding in report.findings if unbuilt or finding.gate == record.gate)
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


def _judge(lab: Lab, trial: Trial, record: Record, run: Run, fault: Fault) -> tuple[Result, str]:
    if trial.status in ("skipped", "invalid") or trial.reason == IN_PYTORCH:
        return "inconclusive", trial.reason or "the candidate defines no backward"
    if trial.status == "refused":
        return _judge_refusal(lab, trial, record, fault)
    found = symptoms(trial)
    found = [s for s in found if _is_stored(s, run, fault)] or [s for s in found if s.kind in ALWAYS_WRONG]
    return ("fails", outcome(trial, found[0])) if found else ("passes", "the candidate's result is the reference's")


def _judge_refusal(lab: Lab, trial: Trial, record: Record, fault: Fault) -> tuple[Result, str]:
    """Refusing loudly mends a fault, unless the input is one that must be served."""
    then, now = (without_numbers(message.partition(" (line ")[0]) for message in (fault.message, trial.reason))
    if fault.kind == "raises" and then == now:
        return "fails", f"raises {trial.reason}"
    if finding := finding_for(record.gate, trial, lab):
        return "fails", finding.message
    if fault.kind == "raises" or record.severity == "broken" or _contract(record) != Contract():
        return "inconclusive", f"it refuses the stored input, so only a whole check can tell: {trial.reason}"
    return "passes", f"it now refuses the input loudly: {trial.reason}"


def _is_stored(symptom: Symptom, run: Run, fault: Fault) -> bool:
    if symptom.kind == "changes":  # Another argument may be one that the reference changes too.
        return fault.changes and symptom.output == fault.output
    return symptom.kind == fault.kind or (symptom.kind == "strays" and run.fence is not None)
