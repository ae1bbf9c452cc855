"""From a task and a candidate to a report: the baseline, the gates, the verdict."""

from __future__ import annotations

import time
from collections.abc import Callable
from dataclasses import dataclass, field, replace

import torch

from kernelvet import counterexample
from kernelvet._version import __version__
from kernelvet.errors import KernelvetError, UnusableReference, UsageError, one_line
from kernelvet.gates import GATES
from kernelvet.gates.gate import LAST
from kernelvet.hardware import DEFAULT_ARCH
from kernelvet.judge import baseline
from kernelvet.judge.lab import Lab
from kernelvet.judge.options import Options
from kernelvet.judge.process_state import undisturbed
from kernelvet.judge.reference import reference_for
from kernelvet.judge.runners import Runners
from kernelvet.probes.probe import TIMED, Probe
from kernelvet.report import phrases
from kernelvet.report.model import Finding, GateResult, Report, Timing, gravest_first, verdict_for
from kernelvet.runner.process import PROTECTIONS
from kernelvet.task import terms
from kernelvet.task.candidate import Candidate
from kernelvet.task.task import OWN, Task
from kernelvet.timing.race import race

# Told the step that has begun (a gate's id, or a word), and the input at hand.
Progress = Callable[[str, str], None]

DEGENERATE = "the task is degenerate: its input moves its output no more than rounding does, even with other weights"
NOTHING_JUDGED = "nothing could be judged"
_UNCONFINED = "The candidate was not confined."
_NO_VALUES = ("RES-01", "RES-02", "MEM-01", "MEM-02", "INT-01", "INT-03")


@dataclass
class _Outcome:
    gates: dict[str, GateResult] = field(default_factory=dict)
    doubt: str | None = None  # why a candidate that failed nothing has not passed
    unrun: str = "an earlier gate failed"  # why the other gates have no result
    lab: Lab | None = None
    coverage: float | None = None
    remarks: list[str] = field(default_factory=list)
    timing: Timing | None = None


def examine(
    task: Task,
    candidate: Candidate,
    options: Options,
    progress: Progress,
    replay: Callable[[str], str],
    runners: Runners,
    interlude: Callable[[], None] = lambda: None,
) -> Report:
    """`interlude` may use the runner before the last stage of gates, if the check gets so far."""
    started = time.monotonic()
    outcome = _Outcome()
    with undisturbed(options.device):
        try:
            _run(task, candidate, options, runners, progress, outcome, interlude)
        except KernelvetError:
            raise
        except Exception as error:
            outcome.doubt = outcome.unrun = _our_fault(error)
        finally:
            if outcome.lab:
                outcome.lab.reference.release()
    gates, waived = {}, task.contract.waive
    for name, gate in GATES.items():
        reason = outcome.unrun if name in options.gates else "waived" if name in waived else "not selected"
        result = outcome.gates.get(name) or GateResult(status="skipped", version=gate.version, reason=reason)
        findings = [replace(f, replay=replay(f.replay or name)) for f in result.findings]
        gates[name] = replace(result, title=gate.title, findings=findings)
    verdict = verdict_for((finding.severity for gate in gates.values() for finding in gate.findings), outcome.doubt)
    return Report(
        verdict=verdict,
        reason=outcome.doubt if verdict == "inconclusive" else None,
        doubt=outcome.doubt if verdict == "fragile" else None,
        reference=task.name,
        candidate=candidate.name,
        device=options.device,
        seed=options.seed,
        seconds=round(time.monotonic() - started, 2),
        coverage=outcome.coverage,
        remarks=outcome.remarks,
        waivers=[*terms.waivers(task), *(f"{name} is not run: {reason}" for name, reason in waived.items())],
        protections=list(runners.usual.protections),
        versions={"kernelvet": __version__, "torch": str(torch.__version__), "triton": _triton_version()},
        gates=gates,
        timing=(outcome.timing or Timing(reason=f"the verdict is {verdict}")) if options.time else None,
    )


def _triton_version() -> str:
    import triton

    return str(triton.__version__)


def _our_fault(error: Exception) -> str:
    if isinstance(error, torch.OutOfMemoryError | MemoryError) or "out of memory" in str(error):
        return "the judge ran out of memory"
    return f"a fault of kernelvet's, not of the kernel: {one_line(error)}"


def _run(
    task: Task,
    candidate: Candidate,
    options: Options,
    runners: Runners,
    progress: Progress,
    outcome: _Outcome,
    interlude: Callable[[], None],
) -> None:
    progress("reference", "")
    reference = reference_for(task, options.seed, options.device)
    terms.confirm(reference.sizer, reference.inputs.dtype)
    if cause := candidate.unusable():
        return _unbuilt(outcome, cause)
    first = Probe(reference.ladder[0])
    try:
        reference.prepare(first, frozenset())
    except (torch.OutOfMemoryError, MemoryError, UsageError):
        raise
    except Exception as error:
        reference.run(first, "cpu")  # If this passes, the fault is the recorder's.
        raise RuntimeError(f"the reference cannot be recorded: {one_line(error)}") from error
    rungs = baseline.stand_ins(reference)
    if not rungs:
        smaller = reference.sizer.own.cost > baseline.COSTLIEST_STAND_IN[options.device]
        outcome.doubt = outcome.unrun = DEGENERATE + " (only smaller sizes were tried)" * smaller
        return None
    lab = outcome.lab = Lab(reference, runners, runners.usual, options)
    progress("building", "")
    loaded = lab.runner.load(lab.limits())
    if loaded.status in ("raised", "crashed"):
        return _unbuilt(
            outcome, f"{candidate.name} does not build: {loaded.message}", "INT-03" if loaded.exited else "CMP-01"
        )
    if loaded.status != "ok":
        outcome.doubt = outcome.unrun = loaded.message
        return None
    lab.progress = lambda words: progress("baseline", words)
    baseline.establish(lab, rungs)
    if (own := lab.trials.get(Probe())) and own.status == "invalid":
        raise UnusableReference(
            f"the reference {task.name} fails on its own inputs: {own.reason.partition('raises ')[2]}"
        )
    for name in sorted(options.gates, key=lambda name: GATES[name].stage):
        lab.progress = lambda words, name=name: progress(name, words)  # type: ignore[misc]
        progress(name, "")
        if GATES[name].stage == LAST:
            lab.aside(interlude)
        try:
            outcome.gates[name] = GATES[name].run(lab)
        except UsageError:
            raise
        except Exception as error:
            lab.faults.append(_our_fault(error))
            outcome.gates[name] = GateResult(status="skipped", version=GATES[name].version, reason=lab.faults[-1])
        if any(options.stops_at(finding.severity) for finding in outcome.gates[name].findings):
            break
    outcome.doubt, outcome.coverage, outcome.remarks = _doubt(lab, outcome.gates), _coverage(lab), _remarks(lab)
    if (options.save or options.shrink) and any(gate.status == "fail" for gate in outcome.gates.values()):
        lab.progress = lambda words: progress("shrinking", words)
        _keep(lab, candidate, outcome)
    if options.time:
        lab.progress = lambda words: progress("timing", words)
        outcome.timing = _time(lab, outcome)
    return None


def _time(lab: Lab, outcome: _Outcome) -> Timing | None:
    """None where the verdict is why not."""
    severities = [finding.severity for gate in outcome.gates.values() for finding in gate.findings]
    if verdict_for(severities, outcome.doubt) in ("broken", "inconclusive"):
        return None
    if outcome.doubt or any(map(lab.options.stops_at, severities)):
        return Timing(reason=f"it may be broken: {outcome.doubt or 'the check stopped at its first failure'}")
    try:
        result = race(lab)
    except Exception as error:
        return Timing(reason=_our_fault(error))
    if isinstance(result, Timing):
        return result
    if (gate := outcome.gates.get(result.gate)) is None:
        return Timing(reason=result.message)
    outcome.gates[result.gate] = replace(gate, status="fail", reason=None, findings=[*gate.findings, result])
    return None


def _keep(lab: Lab, candidate: Candidate, outcome: _Outcome) -> None:
    """Shrink, and store, each failed gate's gravest finding."""
    gravest = [gravest_first(gate.findings)[0] for gate in outcome.gates.values() if gate.status == "fail"]
    lab.refresh()
    kept = counterexample.keep(lab, candidate, gravest, lab.options.save, lab.options.shrink)
    for name, gate in outcome.gates.items():
        outcome.gates[name] = replace(gate, findings=[kept.get(finding, finding) for finding in gate.findings])


def _unbuilt(outcome: _Outcome, cause: str, gate: str = "CMP-01") -> None:
    finding = Finding(gate=gate, severity="broken", message=cause, tolerance_free=True)
    outcome.gates[gate] = GateResult(status="fail", version=GATES[gate].version, findings=[finding])
    outcome.unrun = "the candidate does not build"


def _doubt(lab: Lab, gates: dict[str, GateResult]) -> str | None:
    if lab.faults or lab.doubt:
        return lab.faults[0] if lab.faults else lab.doubt
    own = lab.trials.get(Probe())
    if own and own.status == "skipped" and not lab.own_skipped:
        return f"the task's own shape could not be judged: {own.reason}"
    if doubtful := next((trial for trial in lab.trials.values() if trial.doubtful), None):
        return f"some probes could not be judged: {doubtful.reason}"
    if any(gate.probes for name, gate in gates.items() if name not in _NO_VALUES or set(gates) <= set(_NO_VALUES)):
        return None
    base = lab.run(lab.base)
    if base.status == "refused":
        return f"the candidate refuses every shape that is small enough to run here: {base.reason}"
    if base.status == "skipped":
        return base.reason
    reason = next((gate.reason for gate in gates.values() if gate.reason), "no probe ran")
    hint = "; add CMP-01 to the gates to see how" if reason in phrases.ALREADY_WRONG and "CMP-01" not in gates else ""
    return f"{NOTHING_JUDGED}: {reason}{hint}"


def _coverage(lab: Lab) -> float | None:
    answered = [t for t in lab.trials.values() if t.status in ("judged", "refused", "crashed")]
    trials = {t.probe: t for t in answered if t.probe.watch not in TIMED}.values()
    served = [t for t in trials if t.status != "refused" and (t.execution.launches or lab.options.allow_torch)]
    crashed = [t for t in trials if t.status == "crashed" and t not in served]
    return round((len(served) + len(crashed)) / len(trials), 3) if trials else None


def _remarks(lab: Lab) -> list[str]:
    """How the check was made, where that limits what it shows."""
    remarks = list(lab.reference.task.remarks)
    if lab.options.device == "cpu":
        arch = lab.options.arch or DEFAULT_ARCH
        remarks.append(f"On a CPU, Triton kernels are interpreted and compiled for sm_{arch}; races do not show.")
    if lacking := [name for name in PROTECTIONS if name not in lab.runner.protections]:
        held = ", ".join(lab.runner.protections)
        remarks.append(
            f"The candidate was confined ({held}), but not in: {', '.join(lacking)}." if held else _UNCONFINED
        )
    else:
        remarks.append(f"The candidate was confined: {', '.join(PROTECTIONS)}.")
    if lab.base.sizes != OWN:
        sizes = ", ".join(f"{name} = {value}" for name, value in lab.base.sizes)
        remarks.append(f"Most probes ran on a smaller task: {sizes}.")
    if lab.own_skipped:
        remarks.append(f"Not run at full size ({lab.own_skipped}), so a failure is at most fragile.")
    elif rows := lab.reference.rows(Probe()):
        remarks.append(f"At full size, {len(rows[1])} of the {rows[0]} batch entries were compared.")
    if lab.matching_proven and any(slot.name for slot in lab.slots(lab.base.sizes) or ()):
        remarks.append(f"Weights were matched {lab.matching.describe()}.")
    if fixed := lab.reference.inputs.fixed:
        remarks.append(f"The values of {', '.join(fixed)} were not varied: the task does not draw them at random.")
    if lab.own_randomness:
        remarks.append("The candidate draws its own random numbers, so it was judged in eval mode and by statistics.")
    if lab.unfollowed:
        names = ", ".join(sorted(lab.unfollowed))
        remarks.append(f"The noise model cannot follow {names}; a wider, measured tolerance was used there.")
    return remarks
