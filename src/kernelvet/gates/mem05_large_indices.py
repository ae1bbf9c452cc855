"""The output must be right when a tensor has more than 2^31 elements.

**Why.** Program ids, and integer arguments that fit, are 32-bit. `row * stride` then wraps at 4 GiB of 16-bit values,
which the logits of one long batch reach, and the kernel reads and writes before the start of its tensor.

**Tried with** seven batch entries repeated on the device until the largest tensor passes 2^31 elements, in a 16-bit
dtype if the candidate serves one. Entries at the start, the middle and the very end are compared. If that tensor is an
intermediate which a fused kernel would not store, a shorter sequence is tried too. This needs a GPU with 16 GiB free
(32 for float32). A check waits for that: two minutes in all while other checks' probes hold it, and otherwise five
seconds. Two probes can fail a kernel but not pass it: that batch where its entries depend on one another, as in a loss
or a batch norm, and only a crash or a NaN shows; and, on a CPU too, small views whose entries lie 2^31 elements apart.
A failure counts only if the reference itself passes, and a pass only if a launch was given such a tensor. Weights
and square inputs are never made huge.

```python
base = tl.program_id(0) * stride                 # fails
base = tl.program_id(0).to(tl.int64) * stride    # passes
```
"""

from __future__ import annotations

from dataclasses import replace

import torch

from kernelvet.gates.findings import finding_for
from kernelvet.gates.gate import LAST, Gate, Inquiry
from kernelvet.judge import huge
from kernelvet.judge.trial import Trial
from kernelvet.probes.layouts import APART
from kernelvet.probes.probe import Probe
from kernelvet.runner import endings
from kernelvet.runner.execution import Execution
from kernelvet.task.task import Sizes
from kernelvet.tensors import HALVES, INT32_END

_MOST_COST = 2**39  # in the units of `Measure.cost`: seconds, for a slow kernel
_WITH_ROOM = "cuda"
_TOO_LONG = "it would take too long"
_NO_BATCH = "the task has no free batch"
_REFERENCE_FAILS = "the reference is not right at this size either"

_Dtypes = tuple[torch.dtype | None, ...]


def inspect(inquiry: Inquiry) -> None:
    lab, base = inquiry.lab, inquiry.base
    if not inquiry.serves(base):
        return
    lab.recover()
    halves = [d for d in inquiry.other_dtypes() if d in HALVES and lab.reference.inputs.dtype.itemsize > 2]
    dtypes = (*halves[-1:], None) if lab.options.device == "cuda" else (None,)
    if obstacle := _long_batch(inquiry, dtypes):
        inquiry.skip(obstacle)
    if not inquiry.failed:
        _far_views(inquiry, dtypes)


def _long_batch(inquiry: Inquiry, dtypes: _Dtypes) -> str | None:
    """Returns why it cannot be tried."""
    lab, base, batch = inquiry.lab, inquiry.base, inquiry.lab.sizer.leading
    if lab.options.device != _WITH_ROOM:
        return "it needs a GPU"
    if batch is None or batch.names[0] in lab.reference.task.limits:
        return _NO_BATCH
    obstacle: str | None = _TOO_LONG
    for start in dict.fromkeys(((), base.sizes)):
        if (sizes := lab.sizer.change(start, batch.at(huge.PERIOD))) is None:
            continue
        if not (obstacle := _repeated(inquiry, sizes, dtypes)):
            if lab.reference.batched and not inquiry.failed and (fused := huge.fused(lab.sizer, sizes)):
                _repeated(inquiry, fused, dtypes)
            break
    return obstacle


def _repeated(inquiry: Inquiry, sizes: Sizes, dtypes: _Dtypes) -> str | None:
    lab = inquiry.lab
    total = huge.batch_size(lab.sizer, sizes)
    if total is None or lab.sizer.cost(sizes) * total / huge.PERIOD > _MOST_COST:
        return _TOO_LONG
    if not (lab.reference.batched or huge.stacked(lab.sizer, sizes)):
        return _NO_BATCH
    if not (short := _first_served(inquiry, replace(inquiry.base, sizes=sizes), dtypes)):
        return f"the candidate does not serve a batch of {huge.PERIOD}"
    words = f"{short.input}; repeated to a batch of {total:,}"
    if not lab.reference.batched:
        _without_an_answer(inquiry, replace(short.probe, watch="huge, summed"), words)
        return None
    trial = replace(lab.run(replace(short.probe, watch="huge")), input=words)
    if (mismatch := trial.comparison.mismatch) and mismatch.index:
        index = (huge.rows(lab.sizer, sizes, None)[1][mismatch.index[0] % huge.PERIOD], *mismatch.index[1:])
        trial = replace(trial, comparison=replace(trial.comparison, mismatch=replace(mismatch, index=index)))
    if trial.explained and 0 < trial.execution.largest_launched <= INT32_END:
        inquiry.skip("only a tensor that its kernels never see passes 2^31 elements", words)
    elif not _convict(inquiry, trial):
        inquiry.judge(trial)
    return None


def _without_an_answer(inquiry: Inquiry, probe: Probe, words: str) -> None:
    """The entries depend on one another, so the short batch's result says nothing. A fault or a NaN still does."""
    execution = inquiry.lab.observe(probe)
    if not (fault := _evident_fault(execution)):
        ran = execution.status == "ok"
        inquiry.skip(
            "its entries are not independent, so only a crash or a NaN would show" if ran else execution.message, words
        )
        return
    control = inquiry.lab.control_lab()
    if control is None or (own := control.observe(probe)).status != "ok" or _evident_fault(own):
        inquiry.skip(_REFERENCE_FAILS, words)
    else:
        inquiry.probes += 1
        trial = Trial(probe, "crashed" if execution.status == "crashed" else "judged", fault, words)
        inquiry.report("fragile", fault, trial, cause=_cause(fault), tolerance_free=True)


def _evident_fault(execution: Execution) -> str | None:
    if execution.status == "crashed" and endings.DRIVER_ERROR in execution.message:
        return execution.message
    spoilt = [name for call in execution.calls for name, total in call.items() if total.isnan().any()]
    return f"{spoilt[0]} holds NaN, where the reference's does not" if spoilt else None


def _cause(message: str) -> str:
    too_wide = "invalid argument" in message or "invalid configuration" in message
    if too_wide:
        return "the grid is too large, or its size is computed in 32 bits"
    return "an index or an offset is computed in 32 bits, or the grid does not cover that size"


def _far_views(inquiry: Inquiry, dtypes: _Dtypes) -> None:
    """A candidate that copies its views passes whatever its indices are, so only a failure counts."""
    lab, base = inquiry.lab, inquiry.base
    base = replace(base, training=False) if lab.reference.random else base  # A dropout mask is drawn in memory order.
    if not any(APART.chosen(lab.reference.make_inputs(base)[base.sizes, 0], None)):
        return
    if near := _first_served(inquiry, replace(base, layout=APART), dtypes):
        _convict(inquiry, lab.run(replace(near.probe, watch="far")))


def _first_served(inquiry: Inquiry, probe: Probe, dtypes: _Dtypes) -> Trial | None:
    trials = (inquiry.lab.run(replace(probe, dtype=dtype)) for dtype in dtypes)
    return next((trial for trial in trials if trial.explained and trial.power and inquiry.lab.exercised(trial)), None)


def _reference_copes(control: Trial, trial: Trial) -> bool:
    """A crash is the candidate's even if PyTorch rounds more coarsely at this size."""
    return control.usable if trial.status == "crashed" else control.explained


def _convict(inquiry: Inquiry, trial: Trial) -> bool:
    """Record a failure, or why it does not count. False if there is none."""
    lab = inquiry.lab
    finding = finding_for(inquiry.gate.id, trial, lab)
    if finding is None or trial.explained:
        return False
    if trial.status == "crashed" and endings.DRIVER_ERROR not in trial.reason:  # It was slow, or its host memory grew.
        inquiry.skip(trial.reason, trial.input)
    elif not _reference_copes(lab.control(trial.probe), trial):
        inquiry.skip(_REFERENCE_FAILS, trial.input)
    else:
        inquiry.probes += 1
        inquiry.add(replace(finding, cause=_cause(trial.reason), tolerance_free=True), trial)
    return True


GATE = Gate("MEM-05", "index past 2^31", 2, __doc__, inspect, stage=LAST)
