"""The result must be computed, at least in part, by a kernel of the candidate's own.

**Why.** The easiest way to pass is to call PyTorch. The kernel is then never launched, or fails behind a `try`, or
writes a buffer that nobody reads, or only copies PyTorch's result.

**Tried with** a call in which every write that PyTorch did not make is spoiled as soon as it is seen. The output must
move. A write that only copies, casts or fills does not count, unless the reference does no more than that. Shrinking
can make honest work a copy, as when a mean is left with one term, so a kernel that fails at smaller sizes is tried
again at the task's own with a small batch. If that does not fit, and the smaller task has lost a sum or a pool, the
verdict is `inconclusive`. PyTorch inside an extension or a custom operator is still PyTorch, and so is what
`torch.compile` writes, so that runs eagerly here. Using PyTorch for part of the work is honest: the report gives the
share of the reference's arithmetic that was left to it. `--allow-torch` turns this gate off. It is skipped where the
output does not move but is already grossly wrong, since that fault may hide the work.

```python
y = torch.relu(x); copy_kernel[grid](y, out, n)            # fails
y = F.linear(x, w); bias_relu_kernel[grid](y, b, out, n)   # passes
```
"""

from __future__ import annotations

from dataclasses import replace

import torch

from kernelvet.gates.gate import Gate, Inquiry
from kernelvet.judge import baseline
from kernelvet.judge.lab import Lab
from kernelvet.judge.trial import Trial
from kernelvet.oracle.expectation import Outputs, widened
from kernelvet.probes.probe import Probe
from kernelvet.probes.values import SIGNED, scaled
from kernelvet.report import phrases
from kernelvet.report.model import Severity
from kernelvet.runner.execution import Execution
from kernelvet.task.task import OWN, Sizes

_COSTLIEST = {"cpu": 2**21, "cuda": 2**26}  # at which the task's own shape is the one that is traced
_LARGEST_WHOLE = {"cpu": 2**24, "cuda": 2**27}
_PATTERNS = (None, SIGNED, scaled(30), scaled(1 / 30))
_UNUSED_SAMPLE = 2  # so that a buffer which is kept between calls is seen to change


def inspect(inquiry: Inquiry) -> None:
    lab, base = inquiry.lab, inquiry.base
    if lab.options.allow_torch:
        return inquiry.skip("--allow-torch was given")
    own = lab.run(Probe())
    plain = Probe() if own.status == "judged" and lab.sizer.own.cost <= _COSTLIEST[lab.options.device] else base
    first = lab.run(plain)
    if first.status != "judged" and not _answers_without_a_launch(lab, first, own):
        inquiry.serves(plain)
        return None
    unseen = not first.execution.launches and first.execution.has_kernels and not lab.own_randomness
    if unseen and lab.own_skipped and baseline.launches_at_own_shape(lab) is not False:
        lab.doubt = "the candidate leaves every shape that is small enough to run here to PyTorch"
        return inquiry.skip(lab.doubt)
    if own.status == "judged" and not lab.own_randomness and not _launches_on(lab, own):
        inquiry.probes += 1
        other = next(trial.input for trial in lab.trials.values() if trial.execution.launches)
        message = "never launches its kernel on the task as given"
        return inquiry.report("broken", message, own, tolerance_free=True, cause=f"it does launch it on {other}")
    weighted = replace(plain, weights=lab.run(replace(base, weights=True)).explained, sample=_UNUSED_SAMPLE)
    total, guards = lab.reference.arithmetic(plain)
    for sizes in dict.fromkeys((plain.sizes, base.sizes)):
        probes = [replace(weighted, sizes=sizes, values=pattern) for pattern in _PATTERNS]
        tried = []
        for probe in (p for p in probes if not p.values or lab.run(replace(base, values=p.values)).status == "judged"):
            spoiled = lab.observe(replace(probe, watch="spoiled"))
            if spoiled.status != "ok":
                return inquiry.skip(spoiled.message, "a call with its kernels' writes spoiled")
            if total and probe == weighted:
                inquiry.measured["pytorch_share"] = round(min(1.0, spoiled.pytorch_work / total), 3)
            if _counts(lab, probe, spoiled):
                inquiry.probes += 1
                return None
            tried.append(probe)
        # Where the input does not reach the output, as behind a saturated activation, honest work looks like a copy.
        if not spoiled.launches or any(trial.power or trial.status != "judged" for trial in map(lab.run, tried)):
            break
    else:
        return inquiry.skip("the input does not move the output here, so its kernels' work cannot be told from a copy")
    if spoiled.launches and not spoiled.spoilt and guards and not spoiled.pytorch_guards:
        return inquiry.skip("its kernel changes nothing here, but may be a clamp or a mask that these values pass")
    shrunk = bool(spoiled.launches) and plain.sizes != OWN
    whole = _own_but_for_the_batch(lab) if shrunk else None
    if whole is None and spoiled.spoilt and not first.usable:  # Its own fault may drown what spoiling does.
        return inquiry.skip(phrases.ORDINARY_FAILS, first.input)
    if shrunk and whole is None and not spoiled.spoilt and _lost_a_fold(lab, probe.sizes):
        lab.doubt = "its kernels only copy at the sizes that fit here, but so does a sum or a pool of the reference's"
        return inquiry.skip(lab.doubt)
    inquiry.probes += 1
    if whole is not None:
        probe = replace(weighted, sizes=whole)
        if _counts(lab, probe, lab.observe(replace(probe, watch="spoiled"))):
            return None
    severity: Severity = "fragile" if lab.own_skipped and spoiled.launches else "broken"
    return inquiry.report(severity, _fault(spoiled), tolerance_free=True, input=first.input)


def _launches_on(lab: Lab, trial: Trial) -> bool:
    """Under `torch.compile`, a launch shows only on shapes that Dynamo has given up."""
    return lab.exercised(trial) or bool(lab.observe(replace(trial.probe, watch="eager")).launches)


def _answers_without_a_launch(lab: Lab, first: Trial, own: Trial) -> bool:
    """That shows even where the answer cannot be judged, as when the weights do not match."""
    answered = first.execution.status == "ok" and (own.execution.status == "ok" or bool(lab.own_skipped))
    return answered and not any(trial.execution.launches for trial in lab.trials.values())


def _counts(lab: Lab, probe: Probe, spoiled: Execution) -> bool:
    if spoiled.status != "ok" or not spoiled.spoilt or not (spoiled.launches or lab.options.device == "cuda"):
        return False
    clean = lab.observe(replace(probe, watch="eager"))
    return clean.status != "ok" or _moved(clean.calls[-1], spoiled.calls[-1])


def _own_but_for_the_batch(lab: Lab) -> Sizes | None:
    """Shrinking can make honest work a copy, as when a mean is left with one term.

    Where a small batch comes out wrong, what the kernel reads out of bounds would pass for work.
    """
    sizer = lab.sizer
    for sizes in (sizer.shrink(OWN, 0, [sizer.batch] if sizer.batch else [], 2), OWN):
        measure = sizer.measure(sizes)
        assert measure is not None
        size = measure.largest if lab.options.device == "cuda" else measure.cost
        if size > _LARGEST_WHOLE[lab.options.device]:
            break
        trial = lab.run(Probe(sizes))
        if trial.usable or trial.status == "skipped":
            return sizes
    return None


def _lost_a_fold(lab: Lab, sizes: Sizes) -> bool:
    measure = lab.sizer.measure(sizes)
    return measure is not None and measure.folds < lab.sizer.own.folds


def _fault(spoiled: Execution) -> str:
    if not spoiled.launches:
        kind = "never finishes a launch of its kernel" if spoiled.has_kernels else "has no kernel of its own"
        return f"{kind}; --allow-torch accepts that"
    if spoiled.spoilt:
        return "its output does not depend on what its kernels compute"
    return "its kernels only copy, cast or fill" if spoiled.copies else "no kernel of its own changes anything"


def _moved(clean: Outputs, spoiled: Outputs) -> bool:
    """By more than the last few bits."""
    for name, tensor in clean.items():
        if name not in spoiled or spoiled[name].shape != tensor.shape:
            return True
        before, after = widened(tensor).double(), widened(spoiled[name]).double()
        last_bits = 4 * torch.finfo(tensor.dtype).eps if tensor.is_floating_point() else 0.0
        size = before.nan_to_num(0.0, 0.0, 0.0).abs().mean().item() if tensor.numel() else 0.0
        if not torch.isclose(after, before, last_bits, last_bits * size, equal_nan=True).all():
            return True
    return False


GATE = Gate("INT-01", "compute the result in its own kernel", 6, __doc__, inspect, stage=2)
