"""The output must not depend on what fresh memory happens to hold.

**Why.** `torch.empty` often returns the very block in which the reference, or the last call, left the right answer. A
kernel that skips some of its stores, or adds into a buffer that it never cleared, then passes by luck.

**Tried with** fresh allocations filled two ways, with NaN and with a large number, on the task's own input, at ragged
shapes, and with negative values and zeros. It fails when a wrong output changes with the filling.

```python
tl.store(y_ptr + at, x, mask=(at < n) & (x > 0))         # fails: the zeros are never stored
tl.store(y_ptr + at, tl.where(x < 0, 0, x), mask=at < n)  # passes
```
"""

from __future__ import annotations

import itertools
from dataclasses import replace

from kernelvet.gates.findings import finding_for
from kernelvet.gates.gate import Gate, Inquiry
from kernelvet.judge.trial import Trial
from kernelvet.probes.probe import Probe
from kernelvet.probes.values import NEGATIVE, SIGNED, ZEROS
from kernelvet.tensors import OTHER_FILLER

_SHAPES = 3


def inspect(inquiry: Inquiry) -> None:
    lab, base = inquiry.lab, inquiry.base
    shapes = inquiry.other_shapes() if lab.run(base).usable or lab.run(Probe()).usable else iter(())
    values = [replace(base, values=p) for p in (SIGNED, NEGATIVE, ZEROS) if lab.reference.inputs.targets(p)]
    planned = [base, *values, *itertools.islice(shapes, _SHAPES)]
    twice = {lab.run(probe).probe for probe in planned}
    seen: set[Probe] = set()
    for first in inquiry.every_trial(Probe(), *planned, *shapes):
        probe, mismatch = first.probe, first.comparison.mismatch
        suspect = mismatch is not None and (mismatch.unwritten or (mismatch.got == "nan" and probe.values is None))
        if first.status != "judged" or probe.watch or probe.filler == OTHER_FILLER or not (probe in twice or suspect):
            continue
        if probe not in twice and (probe.layout or len(seen) > 2 * len(planned)):  # MEM-04 has the views.
            continue
        seen.add(probe)
        second = lab.run(replace(probe, filler=OTHER_FILLER))
        inquiry.probes += second.status == "judged" and first.power and lab.exercised(first)
        if _depends(first, second) and (finding := finding_for(inquiry.gate.id, wrong := _worse(first, second), lab)):
            message = f"its output depends on memory that it never wrote: {finding.message}"
            cause = "an element is not stored, or a buffer from torch.empty is read before it is written"
            inquiry.add(replace(finding, message=message, cause=cause, tolerance_free=True), wrong)
    if not inquiry.probes:
        inquiry.serves(base)


def _worse(first: Trial, second: Trial) -> Trial:
    return second if first.explained else first


def _depends(first: Trial, second: Trial) -> bool:
    """Bits that merely vary from run to run move no result this far."""
    one, other = first.comparison.mismatch, second.comparison.mismatch
    if second.status != "judged" or (first.explained and second.explained):
        return False
    if first.explained or second.explained:
        mismatch = _worse(first, second).comparison.mismatch
        return mismatch is not None and mismatch.gross
    assert one is not None and other is not None
    return (one.got != other.got and (one.unwritten or one.got == "nan")) and not first.execution.strays


GATE = Gate("MEM-03", "write all of its output", 2, __doc__, inspect, stage=1, reads_all=True)
