"""The output must be right when a tensor has more than 2^31 elements.

**Why.** Program ids, and integer arguments that fit, are 32-bit. `row * stride` then wraps at 4 GiB of 16-bit values,
which the logits of one long batch reach, and the kernel reads and writes before the start of its tensor.

**Tried with** seven batch entries repeated on the device until the largest tensor passes 2^31 elements, in a 16-bit
dtype if the candidate serves one. Entries at the start, the middle and the very end are compared. A failure counts only
if the reference itself passes. It needs a GPU with 12 GiB free (24 for float32) and independent batch entries.

```python
base = tl.program_id(0) * stride                 # fails
base = tl.program_id(0).to(tl.int64) * stride    # passes
```
"""

from __future__ import annotations

from dataclasses import replace

from kernelvet.gates.findings import finding_for
from kernelvet.gates.gate import Gate, Inquiry
from kernelvet.judge import huge
from kernelvet.judge.trial import Trial
from kernelvet.tensors import HALVES

_MOST_COST = 2**39  # in the units of `Measure.cost`: seconds, for a slow kernel


def inspect(inquiry: Inquiry) -> None:
    lab, base, batch = inquiry.lab, inquiry.base, inquiry.lab.sizer.batch
    if lab.options.device != "cuda":
        return inquiry.skip("it needs a GPU")
    if batch is None or not lab.reference.batched or batch.names[0] in lab.reference.task.limits:
        return inquiry.skip("the task has no free batch of independent entries")
    if not inquiry.serves(base):
        return None
    narrow = [d for d in inquiry.other_dtypes() if d in HALVES and lab.reference.inputs.dtype.itemsize > 2]
    obstacle = "it would take too long"
    for start in dict.fromkeys(((), base.sizes)):
        sizes = lab.sizer.change(start, batch.at(huge.PERIOD))
        total = None if sizes is None else huge.batch_size(lab.sizer, sizes)
        if sizes is None or total is None or lab.sizer.cost(sizes) * total / huge.PERIOD > _MOST_COST:
            continue
        for dtype in (*narrow[-1:], None):
            short = lab.run(replace(base, sizes=sizes, dtype=dtype))
            if short.explained and short.power and lab.exercised(short):
                return _judge(inquiry, short, total)
        obstacle = f"the candidate does not serve a batch of {huge.PERIOD}"
    return inquiry.skip(obstacle)


def _judge(inquiry: Inquiry, short: Trial, total: int) -> None:
    lab = inquiry.lab
    trial = lab.run(replace(short.probe, watch="huge"))
    trial = replace(trial, input=f"{short.input}; repeated to a batch of {total:,}")
    if (mismatch := trial.comparison.mismatch) and mismatch.index:
        index = (huge.rows(lab.sizer, trial.probe.sizes, None)[1][mismatch.index[0] % huge.PERIOD], *mismatch.index[1:])
        trial = replace(trial, comparison=replace(trial.comparison, mismatch=replace(mismatch, index=index)))
    finding = finding_for(inquiry.gate.id, trial, lab)
    if trial.status == "crashed" and "driver error" not in trial.reason:  # It was slow, or its host memory grew.
        inquiry.skip(trial.reason, trial.input)
    elif finding is None or trial.explained:
        inquiry.judge(trial)
    elif not lab.control(trial.probe).explained:
        inquiry.skip("the reference is not right at this size either", trial.input)
    else:
        inquiry.probes += 1
        too_wide = "invalid argument" in trial.reason or "invalid configuration" in trial.reason
        cause = "the grid is too large" if too_wide else "an index or an offset is computed in 32 bits"
        inquiry.add(replace(finding, cause=cause, tolerance_free=True))


GATE = Gate("MEM-05", "index past 2^31", 1, __doc__, inspect)
