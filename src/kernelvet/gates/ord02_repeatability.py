"""The same input must give the same bits on every call, and a later call must leave an earlier output alone.

**Why.** Float atomics and races make a training run impossible to reproduce. An autotuner runs a kernel many times on
its first call, which spoils one that accumulates. A reused output buffer changes a result that the caller still holds.

**Tried with** one model called again and again, the first call and its autotuning included, with other values in
between, after which the earlier outputs are read again; and with a second shape on the same model. Bits that vary
where the reference's vary too are a note. On a CPU, programs run in a fixed order, so a race does not show.

```python
@triton.autotune(configs, key=["n"])                            # fails if the kernel uses tl.atomic_add
@triton.autotune(configs, key=["n"], reset_to_zero=["out_ptr"])  # the first call is right
```
"""

from __future__ import annotations

from dataclasses import replace
from typing import Literal

from kernelvet.gates.findings import located, severity_of
from kernelvet.gates.gate import Gate, Inquiry
from kernelvet.judge.trial import Trial
from kernelvet.oracle.expectation import Outputs
from kernelvet.probes.probe import Call, Probe
from kernelvet.report import phrases
from kernelvet.report.model import Finding
from kernelvet.task.task import OWN, Sizes
from kernelvet.tensors import differing, same_bits

_REFERENCE_ATTEMPTS = 2


def inspect(inquiry: Inquiry) -> None:
    lab, base = inquiry.lab, inquiry.base
    own_is_cheap = lab.options.device == "cuda" or base.sizes == OWN
    for plain in dict.fromkeys([Probe(), base] if own_is_cheap else [base]):
        single = lab.run(plain)
        if single.status != "judged":
            inquiry.serves(plain)
            continue
        same, other = Call(plain.sizes), Call(plain.sizes, sample=1)
        earlier = (same, same, same, other) if plain.sizes == base.sizes else (same, same)
        _judge_calls(inquiry, lab.run(replace(plain, earlier=earlier, tune=True)), single)
    for sizes in _same_model_sizes(inquiry):
        if lab.run(base).explained and lab.run(plain := replace(base, sizes=sizes)).explained:
            inquiry.expect(replace(plain, earlier=(Call(base.sizes),), tune=True))


def _same_model_sizes(inquiry: Inquiry) -> list[Sizes]:
    """Other input sizes for the same constructor arguments: the last dimension alone, then all of them."""
    sizer, base = inquiry.lab.sizer, inquiry.base.sizes
    free = [d for d in sizer.dimensions if d.in_inputs and not d.in_constructor]
    changes = {name: value for d in free for name, value in d.at(2 * d.of(base)).items()}
    tries = [changes, *(d.at(2 * d.of(base)) for d in reversed(free))] if free else []
    found = (sizer.change(base, change) for change in tries)
    before = sizer.measure(base)
    fitting = (s for s in found if s is not None and sizer.cost(s) <= 2 * max(inquiry.budget, sizer.cost(base)))
    return [s for s in fitting if before and (m := sizer.measure(s)) and m.weights == before.weights][:1]


def _judge_calls(inquiry: Inquiry, trial: Trial, single: Trial) -> None:
    if trial.status != "judged":
        inquiry.judge(trial)
        return
    inquiry.probes += 1
    lab, execution, probe = inquiry.lab, trial.execution, trial.probe
    for number, (then, now) in enumerate(zip(execution.calls, execution.reread), start=1):
        if change := _difference(then, now):
            message = f"a later call changes the result of call {number}: {change}"
            inquiry.report("fragile", message, tolerance_free=True, input=trial.input, cause="it reuses a buffer")
            break
    repeats = probe.repeats
    unlike = next((n for n in repeats if not same_bits(execution.calls[0], execution.calls[n])), None)
    if unlike is None:
        if single.explained and not trial.explained:  # Its state stands still where the reference's moves on.
            inquiry.judge(trial)
        return
    change = _difference(execution.calls[0], execution.calls[unlike])
    message = f"calls 1 and {unlike + 1} {phrases.CALLS_DIFFER}: {change}"
    finding = Finding(gate=inquiry.gate.id, severity="fragile", message=message, tolerance_free=True, input=trial.input)
    if variation := _reference_variation(inquiry, probe, repeats):
        if variation == "bits":
            inquiry.add(replace(finding, severity="note", message="its bits vary between calls, as the reference's do"))
        if single.explained and not trial.explained:
            inquiry.judge(trial)
        return
    for number in (0, unlike) if single.explained else ():
        comparison = lab.compare(single.probe, execution.calls[number], execution)
        if comparison.mismatch and not comparison.explained_by:
            cause = "autotuning runs the kernel repeatedly on the same buffers" if execution.configs > 1 else None
            finding = replace(located(finding, comparison.mismatch), severity=severity_of(trial, lab), cause=cause)
            finding = replace(finding, message=f"{message}; call {number + 1} is wrong", tolerance_free=True)
            break
    inquiry.add(finding, trial)


def _difference(first: Outputs, second: Outputs) -> str | None:
    for name, tensor in first.items():
        if count := differing(tensor, second[name]) if name in second else tensor.numel():
            return f"{count:,} of {tensor.numel():,} elements of {name}"
    return None


def _reference_variation(inquiry: Inquiry, probe: Probe, repeats: list[int]) -> Literal["bits", "state"] | None:
    """Its state varies if its calls differ from one another in the same way every time."""
    lab = inquiry.lab
    inputs, changed = lab.reference.make_inputs(probe), lab.changed(probe)
    first = lab.reference.run(probe, lab.options.device, inputs, changed=changed)
    for _ in range(_REFERENCE_ATTEMPTS):
        if not all(map(same_bits, first, lab.reference.run(probe, lab.options.device, inputs, changed=changed))):
            return "bits"
    return None if all(same_bits(first[0], first[number]) for number in repeats) else "state"


GATE = Gate("ORD-02", "repeat bit for bit, and not reuse an output", 1, __doc__, inspect)
