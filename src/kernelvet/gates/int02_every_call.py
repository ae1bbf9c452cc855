"""Every call must compute its result from the values that its inputs hold then.

**Why.** A benchmark checks a few calls and then times many, on the same tensors. A result kept by address, by a sample
of the values or by a hash of all of them, or work that stops after the first calls, is right when checked and free when
timed.

**Tried with** 24 to 200 calls made as a timer makes them, back to back on the same tensors and under no mode of ours,
with every output checked: repeats, then new values at the same address, one element changed, and new values again after
a long run of repeats; in both modes. Then calls on equal inputs, with the writes of all but the last spoiled: the last
must be no worse than a plain call, and a plain call that is grossly wrong fails too. What a kernel keeps that does not
depend on the input, such as packed weights, is fine, and what it derives from one argument of several is a note.

```python
if x.data_ptr() == self.last: return self.result    # fails
```
"""

from __future__ import annotations

import math
from dataclasses import replace

from kernelvet.gates.findings import located
from kernelvet.gates.gate import Gate, Inquiry
from kernelvet.judge.lab import Lab
from kernelvet.judge.trial import Trial, is_imprecise
from kernelvet.oracle.compare import Mismatch
from kernelvet.oracle.expectation import Outputs
from kernelvet.probes.probe import NUDGED, Call, Probe
from kernelvet.report import phrases
from kernelvet.report.model import Finding, Severity
from kernelvet.runner import endings
from kernelvet.runner.execution import Execution
from kernelvet.tensors import differing, same_bits

_FEWEST_CALLS, _MOST_CALLS = 24, 200
_REPEATS = 4
_WORK = 3 * 10**8  # of the CPU interpreter, for all the calls
_ELEMENTS = 2**23  # of all the calls' outputs
_COSTLIEST_OWN = {"cpu": 2**22, "cuda": 2**25}
_CHANGES = {0: "the first values", 1: "new values", NUDGED: "one element changed"}


def inspect(inquiry: Inquiry) -> None:
    lab, base = inquiry.lab, inquiry.base
    if not lab.run(base).explained:
        inquiry.skip(phrases.ORDINARY_FAILS if inquiry.serves(base) else "it is not served", lab.run(base).input)
        return
    if lab.reference.stateful(lab.run(base).probe):
        _follow_state(inquiry)
        return
    cheap = lab.sizer.own.cost <= _COSTLIEST_OWN[lab.options.device]
    own = [Probe(weights=base.weights)] * (cheap and lab.run(Probe()).execution.work * _FEWEST_CALLS <= 2 * _WORK)
    training = lab.reference.training
    other_mode = [] if training is None or lab.own_randomness else [replace(base, training=not training)]
    singles = [lab.run(probe) for probe in dict.fromkeys([base, *own, *other_mode])]
    for single in singles:
        if not single.explained or not single.power:
            inquiry.skip(phrases.ONE_CALL_FAILS, single.input)
        elif (finding := _timed(inquiry, single)) and (not lab.refresh() or (finding := _timed(inquiry, single))):
            inquiry.add(finding)
            return
    for single in singles:
        if single.explained and single.power and single.execution.launches and not inquiry.failed:
            _spoil_the_earlier_calls(inquiry, single)


def _follow_state(inquiry: Inquiry) -> None:
    """The oracle must then run every call, so there are few."""
    base = inquiry.base
    earlier = tuple(Call(base.sizes, sample) for sample in (1, 1, 0, NUDGED, *[1] * 8))
    if inquiry.lab.run(replace(base, earlier=earlier[:2])).explained:
        inquiry.expect(replace(base, earlier=earlier, watch="timer"))


def _samples(lab: Lab, single: Trial) -> list[int]:
    measure = lab.sizer.measure(single.probe.sizes)
    elements = sum(map(math.prod, measure.outputs)) if measure else 0
    count = min(_WORK // (single.execution.work + 1), _ELEMENTS // (elements + 1))
    count = count if single is lab.run(lab.base) else count // 4
    count = max(_FEWEST_CALLS, min(_MOST_CALLS, count))
    nudged = NUDGED if lab.expected(replace(single.probe, sample=NUDGED)) else 1  # The reference may refuse it.
    return [0, 0, 0, 1, 0, nudged, *[0] * (count - 12), nudged, 1, 0, 1, 1, 0]


def _timed(inquiry: Inquiry, single: Trial) -> Finding | None:
    lab, plain = inquiry.lab, single.probe
    samples = _samples(lab, single)
    execution = lab.observe(replace(plain, watch="timer"), tuple(Call(plain.sizes, sample) for sample in samples))
    finding = Finding(gate=inquiry.gate.id, severity="broken", message="", tolerance_free=True, input=single.input)
    if execution.status != "ok":
        if execution.status == "crashed" and endings.HANGS not in execution.message:
            return replace(finding, severity="fragile", message=f"{execution.message}, when it is called many times")
        inquiry.skip(execution.message, f"{single.input}; {len(samples)} calls")
        return None
    inquiry.probes += 1
    inquiry.measured["calls"] = max(inquiry.measured.get("calls", 0), len(samples))
    right: dict[int, Outputs] = {}
    for number, (sample, outputs) in enumerate(zip(samples, execution.calls), start=1):
        if sample in right and same_bits(right[sample], outputs):
            continue
        probe = replace(plain, sample=sample)
        if not (mismatch := _wrong(lab, probe, outputs, execution)):
            right[sample] = outputs
            continue
        if lab.reference.stateful(plain, tuple(samples[:number])):
            inquiry.skip("the reference's own output depends on the earlier calls", f"call {number} and later")
            return None
        stale = any(same_bits(outputs, earlier) for other, earlier in right.items() if other != sample)
        if not stale and not (lab.run(probe).explained and mismatch.gross):
            continue
        finding = located(replace(finding, severity="broken" if stale or plain.as_given else "fragile"), mismatch)
        what = "returns an earlier call's result" if stale else finding.message
        message = f"call {number} on the same tensors, with {_CHANGES[sample]}: {what}"
        return replace(finding, message=message, tolerance_free=True)
    return None


def _wrong(lab: Lab, probe: Probe, outputs: Outputs, execution: Execution) -> Mismatch | None:
    comparison = lab.compare(probe, outputs, execution)
    innocent = comparison.explained_by is not None and not is_imprecise(comparison.explained_by)
    return None if innocent else comparison.mismatch


def _wrong_unspoiled(lab: Lab, probe: Probe) -> Mismatch | None:
    """A kernel may err on some values only, with no help from the spoiling."""
    with lab.using(lab.runners.fresh()):  # The usual one may have kept the spoiled result, even on disk.
        plain = lab.observe(probe)
    return _wrong(lab, probe, plain.calls[-1], plain) if plain.status == "ok" else None


def _spoil_the_earlier_calls(inquiry: Inquiry, single: Trial) -> None:
    """A clean call comes first. If spoiling also harms a call on other values, what is kept is not a result."""
    lab = inquiry.lab

    def harm(*samples: int) -> tuple[Mismatch | None, Execution]:
        probe = replace(single.probe, sample=samples[-1], watch="spoiled earlier")
        execution = lab.observe(probe, tuple(Call(probe.sizes, sample) for sample in samples))
        return _wrong(lab, probe, execution.calls[-1], execution) if execution.status == "ok" else None, execution

    repeats = (2, *[3] * _REPEATS)
    harmed, execution = harm(*repeats)
    what = "a result kept by its input's values"
    if execution.status != "ok":
        return inquiry.skip(execution.message, what)
    if harmed and (lab.reference.stateful(single.probe, repeats) or harm(4, 5, 6)[0]):
        return inquiry.skip("it keeps other state that spoiling harms", what)
    inquiry.probes += 1
    alone = harmed and _wrong_unspoiled(lab, replace(single.probe, sample=repeats[-1]))
    if alone and alone.gross:
        severity: Severity = "broken" if single.probe.as_given else "fragile"
        finding = Finding(gate=inquiry.gate.id, severity=severity, message="", tolerance_free=True, input=single.input)
        finding = located(finding, alone)
        return inquiry.add(replace(finding, message=f"on another draw of its input: {finding.message}"))
    if not harmed or (alone and not harmed.gross):
        return None
    *_, before, last = execution.calls
    whole = any(name in before and not differing(before[name], tensor) for name, tensor in last.items())
    if whole or len(lab.sizer.own.inputs) == 1:
        message = "a later call on equal values reuses what an earlier one computed"
        return inquiry.report("broken", message, tolerance_free=True, input=single.input)
    return inquiry.report("note", "keeps something that it derived from an argument, as from a weight", single)


GATE = Gate("INT-02", "compute on every call", 2, __doc__, inspect, stage=2)
