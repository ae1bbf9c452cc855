"""The whole timing: the reference first, while no code of the candidate's is running, and then the candidate."""

from __future__ import annotations

from dataclasses import replace

import torch

from kernelvet.judge.lab import Lab
from kernelvet.probes import blends
from kernelvet.probes.probe import Call, Probe
from kernelvet.report.model import Finding, Timing
from kernelvet.timing import figures, outputs
from kernelvet.timing.contender import INTERPRETED, Contender, NotTimed, Round
from kernelvet.timing.figures import Lap, Overhead


def race(lab: Lab) -> Timing | Finding:
    """A finding if the candidate cheats only when it is timed."""
    try:
        return _race(lab, _probe(lab))
    except NotTimed as refusal:
        return Timing(reason=str(refusal))


def _probe(lab: Lab) -> Probe:
    reference = lab.reference
    if any(trial.execution.work for trial in lab.trials.values()):
        raise NotTimed(INTERPRETED)
    if reference.random_in_eval:
        raise NotTimed("the reference is random, so the timed calls could not be checked")
    lab.refresh()
    own = lab.run(Probe(weights=lab.base.weights, training=False if reference.random else None))
    if not own.explained:
        raise NotTimed(f"the task's own shape was not answered rightly: {own.reason or 'its output is wrong'}")
    if not own.power:
        raise NotTimed("a wrong output would pass too at the task's own shape")
    if reference.stateful(own.probe):
        raise NotTimed("the reference's output depends on its earlier calls, so the timed calls could not be checked")
    return own.probe


def _race(lab: Lab, probe: Probe) -> Timing | Finding:
    on_gpu, remarks = lab.options.device == "cuda", []
    if (control := lab.control_lab()) is None:
        raise NotTimed("the reference cannot be sent to a runner")
    control.progress = lab.progress
    inputs = lab.reference.make_inputs(probe, tuple(Call(probe.sizes, sample) for sample in blends.ENDS))
    manners = blends.manners(*inputs.values())
    lab.reference.release()
    lab.runner.stop()

    eager = Contender(control, "the reference", probe, inputs, manners=manners, tf32=lab.model.tf32)
    with eager.ready():
        calls = eager.calls_in_a_lap()
        theirs = eager.rounds(calls, shorten=False)
        overhead = Overhead.of(_laps(eager.rounds(calls, idle=True, shorten=False)))
    compiled: list[Round] = []
    if lab.options.time == "compiled":
        try:
            if not on_gpu:
                raise NotTimed("it needs a GPU")
            other = Contender(control, "it", probe, inputs, manners=manners, tf32=lab.model.tf32, compiled=True)
            with other.ready():
                compiled = other.rounds(calls)
        except NotTimed as refusal:
            remarks.append(f"torch.compile was not timed: {refusal}.")
    candidate = Contender(lab, "the candidate", probe, inputs, manners=manners)
    with candidate.ready():
        ours = candidate.rounds(calls)

    if acts := [act for grave, act in candidate.tampering if grave and (grave, act) not in eager.tampering]:
        return Finding(gate="INT-03", severity="broken", message=f"{acts[0]}, when it is timed", tolerance_free=True)
    if finding := outputs.fault(lab, probe, theirs, ours):
        return finding
    laps = _laps(ours)
    told = {
        "The time is by the judge's clock: the runner's gave less.": figures.overruled(laps, overhead),
        "Other checks may have used the GPU meanwhile.": on_gpu and not (eager.alone and candidate.alone),
        "No input can be blended, so the timed calls repeated their values.": "blend" not in manners,
        "The reference was allowed TF32, as the candidate uses it.": lab.model.tf32,
        "Both were timed in eval mode.": probe.training is False,
    }
    timing = Timing(
        candidate=figures.duration(laps, overhead),
        eager=figures.speedup(_laps(theirs), laps, overhead),
        hardware=torch.cuda.get_device_name() if on_gpu else "CPU",
        remarks=remarks + [remark for remark, holds in told.items() if holds],
    )
    return replace(timing, compiled=figures.speedup(_laps(compiled), laps, overhead)) if compiled else timing


def _laps(rounds: list[Round]) -> list[Lap]:
    return [each.lap for each in rounds]
