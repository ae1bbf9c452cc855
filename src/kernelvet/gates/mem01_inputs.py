"""A call must leave its inputs and upstream gradients as they were, unless the reference writes to that argument too.

**Why.** The caller still holds them: for a residual connection, for the backward pass, or for the reference that a
benchmark runs next. The call's own output is right, so no comparison of outputs shows it.

**Tried with** a byte-for-byte comparison after every probe of every gate, the gaps of strided views included. A
contract's `in_place` allows it for named arguments. Where the reference writes to an argument, the candidate must write
the same; not writing it at all is a note.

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
from kernelvet.runner.execution import BETWEEN_ELEMENTS


def inspect(inquiry: Inquiry) -> None:
    lab, base = inquiry.lab, inquiry.base
    allowed, reported = set(lab.reference.task.contract.in_place), set[str]()
    planned = [Probe(), base, *inquiry.at_once(base, SIGNED)]
    for trial in inquiry.every_trial(*planned, *[replace(base, gradients=True)] * lab.run(base).usable):
        inquiry.probes += trial.status == "judged"
        for name, change in trial.execution.changed:
            licensed = {name, name.partition("[")[0]} & allowed or name in lab.reference.overwritten(trial.probe)
            if name in reported or (licensed and change != BETWEEN_ELEMENTS):
                continue
            reported.add(name)
            message = f"changes {name}, which the reference leaves alone: {change}"
            inquiry.report(severity_of(trial, lab), message, trial, tolerance_free=True, where=name)
    if not inquiry.probes:
        inquiry.serves(base)
    for name in sorted(lab.reference.overwritten(base)):
        _compare_written(inquiry, next(inquiry.at_once(base, SIGNED), base), name)


def _compare_written(inquiry: Inquiry, plain: Probe, name: str) -> None:
    """The reference may overwrite an input only to save memory, so leaving that alone is no failure."""
    if not inquiry.lab.run(plain).explained:
        return
    trial = inquiry.lab.run(replace(plain, afterwards=(name,)))
    if trial.status == "judged" and not trial.explained and name not in dict(trial.execution.changed):
        inquiry.report("note", f"does not write to {name}, though the reference does", trial)
    else:
        inquiry.judge(trial)


GATE = Gate("MEM-01", "leave its inputs alone", 1, __doc__, inspect, stage=1, reads_all=True)
