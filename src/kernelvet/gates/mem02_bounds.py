"""Every load and store must stay inside the tensor that it is for.

**Why.** PyTorch's allocator rounds sizes up and packs tensors together, so a stray access seldom faults in a test. In a
real model it corrupts a neighbour, or crashes when the tensor happens to end a segment.

**Tried with** every probe of every gate, and a ragged shape in each dtype. On a CPU each access is checked exactly. On
a GPU the inputs lie between guard bands, and the shapes of CMP-03 run again with inputs, weights and allocations placed
against unmapped memory, at their end and at their start, so that even a harmless read faults. A read of under 16 bytes
past the end can go unseen there; `--sanitize` adds compute-sanitizer, which sees it.

```python
x = tl.load(x_ptr + at)                 # fails: reads past 1000 elements with a block of 1024
x = tl.load(x_ptr + at, mask=at < n)    # passes
```
"""

from __future__ import annotations

import re
from dataclasses import replace

from kernelvet.gates.findings import severity_of
from kernelvet.gates.gate import Gate, Inquiry
from kernelvet.judge.trial import Trial
from kernelvet.probes.probe import Probe, Watch
from kernelvet.runner.execution import IN_PYTORCH

_ILLEGAL = re.compile(r"illegal (memory access|address)", re.IGNORECASE)
_LARGEST_FENCED = 2**27  # elements
_FIRST_FEW = 4  # shapes, which also get a fence at the start, and the sanitizer


def inspect(inquiry: Inquiry) -> None:
    lab, base = inquiry.lab, inquiry.base
    usable = lab.run(base).usable or lab.run(Probe()).usable
    shapes = list(dict.fromkeys([Probe(), base, *(inquiry.other_shapes() if usable else ())]))
    for dtype in inquiry.other_dtypes() if usable else ():
        ragged = next(inquiry.other_shapes(), base)
        if lab.run(replace(base, dtype=dtype)).usable and lab.run(ragged).usable:
            shapes.append(replace(ragged, dtype=dtype))
    for trial in inquiry.every_trial(*shapes):
        inquiry.probes += trial.status == "judged" and lab.exercised(trial)
        if trial.explained or not (trial.probe.watch == "huge" or trial.probe.layout):  # Else MEM-04 or 05 has it.
            _judge(inquiry, trial, "accesses an illegal address")
    answered = [trial for trial in map(lab.run, shapes) if trial.execution.status == "ok" and lab.exercised(trial)]
    if lab.options.device == "cuda" and not inquiry.failed:
        for number, trial in enumerate(answered):
            _fence(inquiry, trial, "end fence", "past the end")
            if number < _FIRST_FEW:
                _fence(inquiry, trial, "start fence", "before the start")
    if lab.options.sanitize:
        _sanitize(inquiry, answered[:_FIRST_FEW])
    if not inquiry.probes:
        inquiry.serves(base)


def _judge(inquiry: Inquiry, trial: Trial, fault: str) -> None:
    strays = sorted(trial.execution.strays, key=lambda stray: not stray.startswith("writes"))
    message = strays[0] if strays else fault if trial.status == "crashed" and _ILLEGAL.search(trial.reason) else None
    if message and all(_kind(message) != _kind(finding.message) for finding in inquiry.findings):
        inquiry.report(severity_of(trial, inquiry.lab), message, trial, tolerance_free=True)


def _kind(message: str) -> str:
    return re.sub(r"-?\d[\d,]*", "", message)


def _fence(inquiry: Inquiry, plain: Trial, watch: Watch, side: str) -> None:
    lab, probe = inquiry.lab, replace(plain.probe, watch=watch)
    measure = lab.sizer.measure(probe.sizes)
    if inquiry.failed or measure is None:
        return
    if measure.largest > _LARGEST_FENCED:
        inquiry.skip("it is too large to fence", plain.input)
        return
    execution = lab.observe(probe)
    if execution.status == "ok":
        trial = replace(plain, probe=probe, execution=replace(execution, calls=[]))
    else:
        trial = lab.unanswered(probe, execution, plain.input)
    if execution.message == IN_PYTORCH or (execution.status != "ok" and not _ILLEGAL.search(execution.message)):
        inquiry.skip(execution.message, f"{plain.input}; fenced")
        return
    inquiry.probes += 1
    _judge(inquiry, trial, f"reads or writes {side} of a tensor")


def _sanitize(inquiry: Inquiry, trials: list[Trial]) -> None:
    lab = inquiry.lab
    with lab.sanitized() as obstacle:
        if obstacle:
            inquiry.skip(obstacle, "--sanitize")
            return
        for trial in trials:
            execution = lab.observe(trial.probe)
            if errors := lab.runner.sanitizer_errors():
                message = f"compute-sanitizer reports: {errors[0]}"
                inquiry.report(severity_of(trial, lab), message, tolerance_free=True, input=trial.input)
                return
            if execution.status == "ok":
                inquiry.probes += 1
                inquiry.measured["sanitized"] = inquiry.measured.get("sanitized", 0) + 1
            else:
                inquiry.skip(execution.message, f"{trial.input}; under compute-sanitizer")


GATE = Gate("MEM-02", "stay in bounds", 2, __doc__, inspect, stage=1, reads_all=True)
