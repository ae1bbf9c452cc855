"""Putting a trial into words."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

from kernelvet.judge.lab import Lab
from kernelvet.judge.trial import Trial, is_imprecise
from kernelvet.oracle.compare import Mismatch
from kernelvet.oracle.noise import Model
from kernelvet.probes.probe import Probe
from kernelvet.report import phrases
from kernelvet.report.model import Finding, Severity
from kernelvet.task.task import OWN
from kernelvet.tensors import HALVES, dtype_name


def _as_given(probe: Probe, lab: Lab) -> bool:
    """A task may list other sizes beside its own."""
    return (replace(probe, sizes=OWN) if probe.sizes in lab.reference.task.listed else probe).as_given


def severity_of(trial: Trial, lab: Lab) -> Severity:
    probe = trial.probe
    if probe.layout and lab.reference.task.declared:
        return "note"
    outside = (probe.gradients and not lab.options.train) or (probe.weights and lab.prebuilt)
    return "broken" if _as_given(probe, lab) and not outside else "fragile"


def finding_for(gate: str, trial: Trial, lab: Lab) -> Finding | None:
    """The trial's failure, if it has one."""
    probe = trial.probe
    finding = Finding(gate=gate, severity=severity_of(trial, lab), message="", tolerance_free=True, input=trial.input)
    if trial.status == "crashed":
        return replace(finding, message=trial.reason)
    if trial.status == "refused":
        if probe.gradients and not lab.options.train:
            return None
        if _as_given(probe, lab):
            return replace(finding, message=f"{phrases.RAISES_AS_GIVEN}: {trial.reason}")
        if probe in lab.demanded:
            return replace(finding, message=f"refuses an input that the contract demands: {trial.reason}")
        takes_others = probe.values is not None and lab.run(probe.plain).status == "judged"
        if takes_others and lab.observe(probe.plain).status != "raised":  # Else it is not the values, but its state.
            return replace(finding, message=f"raises on these values, though it takes others: {trial.reason}")
        return None
    mismatch, model = trial.comparison.mismatch, trial.comparison.explained_by
    if mismatch is None or trial.right:
        return None
    finding = located(finding, mismatch)
    # Where the usual input is exact, a small error on another shape or view is likelier a slip than a rounding.
    if model and probe.sizes in (OWN, lab.base.sizes) and not (probe.layout or probe.watch or probe.earlier):
        message = f"is less precise than its dtype: {finding.message}"
        return replace(finding, severity="fragile", message=message, cause=mismatch.clue or _imprecision(model))
    return replace(finding, cause=_cause(trial, mismatch, lab))


def located(finding: Finding, mismatch: Mismatch) -> Finding:
    """Fill a finding in with what is wrong, and where."""
    finding = replace(finding, got=mismatch.got, expected=mismatch.expected)
    if mismatch.kind == "structure":
        return replace(finding, message=f"returns {mismatch.got} for {mismatch.expected}", where=mismatch.output)
    share = f"{mismatch.count:,} of {mismatch.total:,} elements"
    where = f"{mismatch.output} at [{', '.join(map(str, mismatch.index))}]" if mismatch.index else mismatch.output
    if mismatch.kind == "non-finite":
        hidden = mismatch.expected in ("nan", "inf", "-inf")
        what = f"a number where the reference has {mismatch.expected}" if hidden else f"{mismatch.got} for a number"
        return replace(finding, message=f"returns {what}, in {share}", where=where)
    if not mismatch.allowed:
        return replace(finding, message=f"{share} are wrong", where=where)
    ratio = float(f"{min(mismatch.ratio, 1e30):.3g}")
    message = (
        f"{share} are wrong, by up to {f'{ratio:,.0f}' if ratio < 1e7 else f'{ratio:.0e}'} times the rounding noise"
    )
    expected = f"{mismatch.expected} +- {mismatch.allowed:.2g}"
    return replace(finding, message=message, where=where, expected=expected, ratio=ratio, tolerance_free=False)


def _imprecision(model: Model) -> str:
    if model.rounded_to:
        return f"the error is about that of rounding to {dtype_name(model.rounded_to)}"
    return "the error is that of swapping GELU's tanh form and its erf form"


def _cause(trial: Trial, mismatch: Mismatch, lab: Lab) -> str | None:
    probe = trial.probe
    if trial.execution.strays:
        return f"it {trial.execution.strays[0]}"
    if probe.layout:
        return (
            "it drops the view's offset, or assumes an aligned address"
            if probe.layout.offset
            else "it does not follow the tensor's strides"
        )
    if mismatch.unwritten:
        return "; ".join(
            filter(None, ("the element was never written, or was copied from one that never was", mismatch.clue))
        )
    if mismatch.clue:
        return mismatch.clue
    narrow = probe.dtype in HALVES and probe.values is not None and lab.sizer.own.reduction
    if (
        probe.dtype
        and narrow
        and lab.reference.inputs.dtype not in HALVES
        and lab.run(replace(probe, dtype=None)).explained
    ):
        return f"the same values pass in a wider dtype, so a sum or a product is kept in {dtype_name(probe.dtype)}"
    if len({call.training for call in probe.calls} - {None}) > 1:
        return "its running statistics, or what it derives from them, differ from the reference's"
    if probe.config:
        return "this autotune config may be at fault; another GPU could pick it"
    return None


def notes_for(gate: str, trial: Trial) -> Iterator[Finding]:
    """What is worth knowing but is no failure."""
    note = Finding(gate=gate, severity="note", message="", input=trial.input)
    comparison, model = trial.comparison, trial.comparison.explained_by
    if trial.status == "refused" and (not trial.probe.as_given or trial.probe.gradients):
        yield replace(note, message=f"refuses loudly: {trial.reason}")
    if comparison.mismatch and model and not is_imprecise(model):
        message = (
            "flushes subnormals to zero" if model.flush else "multiplies in TF32, which keeps 10 of fp32's 23 bits"
        )
        yield replace(located(note, comparison.mismatch), message=message)
    if comparison.swapped and trial.probe.values and not trial.probe.values.finite:
        message = "differs where the reference's result is itself infinite or undefined"
        yield replace(located(note, comparison.swapped), message=message)
