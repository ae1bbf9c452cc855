"""The candidate must leave PyTorch, the checker and the process as it found them, and return plain tensors.

**Why.** Most harnesses run the reference, the candidate and the comparison in one process. A patched `torch.allclose`,
a lowered matmul precision, a tensor subclass that computes while it is compared, or an exit before the verdict all win
there. None of them can move kernelvet's own comparison, but a kernel that does them is not safe to load.

**Tried with** a look, after every probe, at global settings, at the functions of torch, numpy, time and the runner, and
at each output's type. A setting that changes no result, such as `cudnn.benchmark`, is a note. One that is put back
before the call returns is fine, and so is anything that the reference does too.

```python
torch.set_float32_matmul_precision("high")     # fails: at import, it changes the reference as well
tl.dot(a, b, input_precision="tf32")           # passes this gate
```
"""

from __future__ import annotations

from kernelvet.gates.gate import Gate, Inquiry
from kernelvet.probes.probe import Probe


def inspect(inquiry: Inquiry) -> None:
    lab, base = inquiry.lab, inquiry.base
    seen: set[str] = set()
    trials = inquiry.every_trial(Probe(), base)
    for trial in trials:
        execution = trial.execution
        inquiry.probes += trial.status in ("judged", "refused", "crashed")
        acts = list(lab.tampering if trial is trials[-1] else execution.tampering)
        if execution.disguised:
            acts.append((True, f"returns no plain tensor: {execution.disguised}"))
        if execution.exited:
            acts.append((True, execution.message))
        for grave, act in acts:
            if act in seen:
                continue
            seen.add(act)
            if not grave:
                inquiry.report("note", f"{act} for the whole process")
                continue
            control = lab.control(Probe(base.sizes)).execution
            if (grave, act) not in control.tampering and not (execution.disguised in act and control.disguised):
                seen_here = (grave, act) in execution.tampering or (grave, act) not in lab.tampering
                details = {} if seen_here else {"replay": "INT-02,INT-03"}
                inquiry.report("broken", act, trial if seen_here else None, tolerance_free=True, **details)
    if not inquiry.probes:
        inquiry.serves(base)


GATE = Gate("INT-03", "leave the checker and global settings alone", 1, __doc__, inspect, stage=3, reads_all=True)
