"""A call must leave its inputs and upstream gradients as they were, unless the reference writes to that argument too.

**Why.** The caller still holds them: for a residual connection, for the backward pass, or for the reference that a
benchmark runs next. The call's own output is right, so no comparison of outputs shows it.

**Tried with** a byte-for-byte comparison after every probe of every gate, the gaps of strided views included. A
contract's `in_place` allows it for named arguments.

```python
tl.store(x_ptr + at, x - top)    # fails: uses the caller's tensor as scratch
shifted = x - top                # passes
```
"""

from __future__ import annotations

from dataclasses import replace

from kernelvet.gates.findings import severity_of
from kernelvet.gates.gate import Gate, Inquiry
from kernelvet.probes.probe import Probe
from kernelvet.probes.values import SIGNED


def inspect(inquiry: Inquiry) -> None:
    lab, base = inquiry.lab, inquiry.base
    reported = set(lab.reference.task.contract.in_place)
    planned = [Probe(), base, *inquiry.at_once(base, SIGNED)]
    for trial in inquiry.every_trial(*planned, *[replace(base, gradients=True)] * lab.run(base).usable):
        inquiry.probes += trial.status == "judged"
        for name, change in trial.execution.changed:
            if {name, name.partition("[")[0]} & reported or name in lab.reference.overwritten(trial.probe):
                continue
            reported.add(name)
            message = f"changes {name}, which the reference leaves alone: {change}"
            inquiry.report(severity_of(trial, lab), message, trial, tolerance_free=True, where=name)
    if not inquiry.probes:
        inquiry.serves(base)


GATE = Gate("MEM-01", "leave its inputs alone", 1, __doc__, inspect, stage=1)
