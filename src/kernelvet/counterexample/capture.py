"""Everything that one failing trial was made of, as a record's run and fault."""

from __future__ import annotations

import math
from dataclasses import replace
from typing import Any

from kernelvet.counterexample.record import Fault, Gradients, Run, StoredCall
from kernelvet.counterexample.storage import weigh
from kernelvet.counterexample.symptom import Symptom
from kernelvet.counterexample.tolerance import tolerance
from kernelvet.judge.lab import Lab
from kernelvet.judge.reference import Prepared
from kernelvet.judge.trial import Trial
from kernelvet.probes.values import Pattern
from kernelvet.tensors import FILLER

_SECONDS_TO_START = 60.0
_SECONDS_TO_BUILD = 600.0
_FENCES: dict[str, Any] = {"start fence": "start", "end fence": "end"}


def capture(lab: Lab, trial: Trial, symptom: Symptom) -> tuple[Run, Fault]:
    """Raises Unstorable if the tensors are over the limit."""
    probe, reference = trial.probe, lab.reference
    sizes, plan = probe.calls[0].sizes, lab.plan(probe)
    if measure := lab.sizer.measure(probe.sizes):  # Before anything so large is made again.
        weigh(sum(map(math.prod, measure.inputs + measure.weights)) * (probe.dtype or reference.inputs.dtype).itemsize)
    prepared = reference.prepare(probe, plan.changed, frozenset(plan.names))
    values = reference.weights(sizes, plan.changed, probe.weight_scale)
    request = lab.request(probe, prepared.inputs, plan, prepared.rows)
    (args, kwargs), inputs, upstream = request["init"], list(prepared.inputs.values()), request["gradients"]
    run = Run(
        args=args,
        kwargs=kwargs,
        seed=request["seed"],
        weights={name: values[name] for name in sorted(reference.trainable(sizes))},
        cast=request["cast"] and list(request["cast"]),
        training=probe.training,
        names=request["names"],
        calls=[
            StoredCall(
                inputs=inputs[index],
                laid=request["inputs"][index] if probe.layout else None,
                seed=seed,
                sizes=dict(call.sizes),
                training=training,
            )
            for call, (index, seed, training) in zip(probe.calls, request["calls"])
        ],
        offsets=request["offsets"],
        filler=probe.filler,
        fence=_FENCES.get(probe.watch),
        gradients=upstream and Gradients(seed=upstream["seed"], weights=upstream["weights"]),
        config=probe.config,
        tune=probe.tune,
        values=_kind(probe.values),
        tf32=lab.model.tf32,
        other_gelu=lab.model.other_gelu,
        rounded_to=lab.model.rounded_to,
    )
    ours = {slot.index: values[slot.name] for slot in reference.slots(sizes) if slot.name in plan.changed}
    fault = _fault(lab, trial, symptom, prepared)
    if ours or plan.overrides:
        fault = replace(fault, slots={"reference": ours, "candidate": plan.overrides})
    return run, fault


def patience(lab: Lab, hangs: bool) -> float:
    """Seconds for which the script waits for the candidate."""
    return lab.options.timeout + (_SECONDS_TO_START if hangs else _SECONDS_TO_BUILD)


def _kind(pattern: Pattern | None) -> Any:
    if pattern is None or pattern.ordinary:
        return "ordinary" if pattern else "own"
    return "integer" if pattern.integer else "finite" if pattern.finite else "non-finite"


def _fault(lab: Lab, trial: Trial, symptom: Symptom, prepared: Prepared) -> Fault:
    probe, kind, mismatch = trial.probe, symptom.kind, trial.comparison.mismatch
    overruns = kind == "strays" and symptom.detail.startswith("writes")
    fault = Fault(
        kind=kind,
        output=symptom.output,
        message=trial.reason,
        seconds=patience(lab, symptom.slow) if kind == "crashes" else None,
        guarded=kind in ("non-finite", "strays") or probe.filler != FILLER or bool(trial.execution.strays),
        autotuned=trial.execution.configs > 1,
        changes=kind == "changes",
        overruns=overruns,
    )
    if kind == "varies":
        return replace(fault, repeats=probe.repeats)
    if kind in ("shape", "dtype", "raises", "crashes", "changes") or overruns:
        return replace(fault, scripted=symptom.detail != "between" and (overruns or not probe.watch))
    if mismatch is None or mismatch.kind == "structure" or trial.right:  # A stray read that changes no output.
        return replace(fault, scripted=False)
    return expecting(lab, trial, fault, prepared, mismatch.output)


def expecting(lab: Lab, trial: Trial, fault: Fault, prepared: Prepared, output: str) -> Fault:
    """The fault, with an output's right values."""
    innocent = prepared.expectation.has_products and trial.execution.tf32_possible and fault.kind != "imprecise"
    model = replace(lab.model, tf32=lab.model.tf32 or innocent)
    expected, allowed = tolerance(prepared, output, model)
    if (spread := prepared.expectation.spread.get(output)) is not None:
        allowed = allowed.masked_fill(prepared.expectation.unowed(output), math.inf)
    return replace(
        fault,
        output=output,
        expected=expected.contiguous(),
        allowed=allowed.contiguous(),
        spread=None if spread is None else spread.contiguous(),
        rows=prepared.rows[1] if prepared.rows else None,
        guarded=fault.guarded or not expected.is_floating_point(),
    )
