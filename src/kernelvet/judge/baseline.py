"""The first probes. They settle how weights match, the sizes that most probes use, and the candidate's precision."""

from __future__ import annotations

from dataclasses import replace

from kernelvet.judge.lab import OWN_WORK, Lab
from kernelvet.judge.reference import SMALL, Reference
from kernelvet.judge.trial import Trial
from kernelvet.probes.probe import Probe
from kernelvet.probes.values import SIGNED
from kernelvet.task import weights
from kernelvet.task.task import OWN, Sizes

# Costs, in the units of `Measure.cost`.
COSTLIEST_STAND_IN = {"cpu": 2**24, "cuda": 2**28}
_COSTLIEST_ON_A_CPU = 3 * 2**22
_COSTLIEST_SAMPLED_ON_A_CPU = 2**29
_LARGEST_ON_A_CPU = 2**26  # elements
_COMFORTABLE_WORK = 15 * 10**7
_TOO_LARGE = "the task's own shape is too large to run on a CPU"


def stand_ins(reference: Reference) -> list[Sizes]:
    """The sizes that may serve for most probes, cheapest first. Empty if the task is degenerate.

    Shrinking can make a sound task degenerate, as when a softmax is left with one column.
    """
    limit = COSTLIEST_STAND_IN[reference.device]
    first, *others = reference.ladder
    rungs = [first, *(sizes for sizes in others if reference.sizer.cost(sizes) <= limit)]
    while rungs and not reference.informative(rungs[0]):
        rungs.pop(0)
    return rungs


def establish(lab: Lab, rungs: list[Sizes]) -> None:
    trial = _first_run(lab, rungs[0])
    if lab.options.device == "cpu":
        trial = _lighter(lab, trial)
        _weigh_own_shape(lab, trial)
    chosen = trial
    if not trial.explained and lab.runner.hangs < 2:
        chosen = _climb(lab, rungs[1:], trial)
    if chosen.status == "judged" and _handed_over(lab, chosen):
        chosen = _served(lab, rungs[1:]) or chosen
    lab.base = Probe(chosen.probe.sizes)
    if lab.own_skipped and chosen.status in ("refused", "crashed"):
        _try_own_shape_unjudged(lab)
    if chosen.explained and not chosen.power:
        # A deep network at its initial weights barely passes its input on.
        weighted = lab.run(replace(lab.base, weights=True))
        lab.base = replace(lab.base, weights=weighted.explained and weighted.power)
    for probe in (lab.base, replace(lab.base, values=SIGNED)):
        if chosen.usable and (model := lab.run(probe).comparison.explained_by):
            lab.model = replace(lab.model, tf32=model.tf32) if model.flush else model


def _first_run(lab: Lab, sizes: Sizes) -> Trial:
    """Run the plain probe under each guess at the weights until one passes."""
    probe = Probe(sizes)
    lab.rungs.append(probe)
    if lab.matching_proven or (candidate := lab.slots(sizes)) is None:
        return lab.run(probe)
    guesses = weights.matchings(lab.reference.slots(sizes), candidate, lab.prebuilt)
    attempts = []
    for lab.matching in guesses:
        trial = lab.run(probe)
        if trial.explained:
            lab.matching_proven = trial.power
            return trial
        attempts.append((lab.matching, {key: lab.trials.pop(key) for key in list(lab.trials) if key.sizes == sizes}))
        if trial.status in ("refused", "crashed"):
            break
    # Keep the first guess that needs no proof, so that a wrong kernel is still convicted.
    lab.matching, trials = next((a for a in attempts if a[1][probe].status != "skipped"), attempts[0])
    lab.trials.update(trials)
    return lab.run(probe)


def _lighter(lab: Lab, trial: Trial) -> Trial:
    """Some kernels take far more work to interpret than the task's size suggests."""
    sizer, sizes = lab.sizer, trial.probe.sizes
    comfortable = not trial.execution.too_slow and trial.execution.work <= _COMFORTABLE_WORK
    if comfortable or sizer.task.contract.full_size:
        return trial
    factor = 16 if trial.execution.too_slow else trial.execution.work / _COMFORTABLE_WORK
    for floor in (8, 4):
        sizes = sizer.shrink(sizes, min(SMALL, sizer.cost(trial.probe.sizes)) / factor, sizer.dimensions, floor)
    if sizes == trial.probe.sizes or not lab.reference.informative(sizes):
        return trial
    lighter = _first_run(lab, sizes)
    return lighter if lighter.explained or not trial.explained else trial


def _weigh_own_shape(lab: Lab, trial: Trial) -> None:
    own = lab.sizer.own
    if Probe() in lab.rungs:
        return
    rows = lab.reference.rows(Probe())
    limit = min(_COSTLIEST_SAMPLED_ON_A_CPU, _COSTLIEST_ON_A_CPU * (rows[0] / len(rows[1]) if rows else 1))
    work = trial.execution.work * own.cost / lab.sizer.cost(trial.probe.sizes)  # Small launches overstate it.
    if own.cost > limit or own.largest > _LARGEST_ON_A_CPU or work > 16 * OWN_WORK:
        lab.own_skipped = _TOO_LARGE
    elif (first := lab.run(Probe())).execution.too_slow:
        lab.own_skipped = _TOO_LARGE
        del lab.trials[first.probe]


def _climb(lab: Lab, rungs: list[Sizes], first: Trial) -> Trial:
    """The candidate fails the smallest stand-in. Find one that it gets right, so that gates find new faults."""
    own = lab.run(Probe())
    if own.status in ("judged", "crashed") and not own.usable:
        return first
    if unmatched := own.status == "skipped" and not lab.matching_proven and not lab.own_skipped:
        del lab.trials[own.probe]  # It was tried under one guess at the weights only.
    tried = [first]
    for sizes in rungs:
        tried.append(_first_run(lab, sizes))
        if tried[-1].explained:
            return tried[-1]
    if unmatched and OWN not in rungs:
        _first_run(lab, OWN)
    usable = [trial for trial in tried if trial.usable] or [trial for trial in tried if trial.status == "judged"]
    return (usable or tried)[0]


def _handed_over(lab: Lab, trial: Trial) -> bool:
    return trial.execution.has_kernels and not (trial.execution.launches or lab.options.allow_torch)


def _served(lab: Lab, rungs: list[Sizes]) -> Trial | None:
    """The candidate leaves the smallest stand-in to PyTorch. Gates must meet its kernel, so find one that it serves."""
    for sizes in dict.fromkeys([*rungs, OWN]):
        trial = _first_run(lab, sizes)
        if trial.status == "judged" and not _handed_over(lab, trial):
            return trial
    return None


def launches_at_own_shape(lab: Lab) -> bool | None:
    """For a shape that is too large to judge on a CPU. None if it is too large even to start."""
    trial = _start_own_shape(lab)
    return None if trial is None else bool(trial.execution.launches or trial.execution.too_slow)


def _try_own_shape_unjudged(lab: Lab) -> None:
    """A kernel that does not compile fails before the work starts, so this much can be learnt at any size."""
    if (trial := _start_own_shape(lab)) and trial.status in ("refused", "crashed"):
        lab.trials[trial.probe] = trial


def _start_own_shape(lab: Lab) -> Trial | None:
    own, probe = lab.sizer.own, Probe()
    if own.largest > 4 * _LARGEST_ON_A_CPU or own.cost > 8 * _COSTLIEST_SAMPLED_ON_A_CPU or lab.slots(OWN) is None:
        return None
    inputs = lab.reference.make_inputs(probe)
    execution = lab.execute(probe, inputs, rows=(own.outputs[0][0], [0]) if own.outputs and own.outputs[0] else None)
    return lab.unanswered(probe, execution, lab.describe(probe, inputs[OWN, 0]))
