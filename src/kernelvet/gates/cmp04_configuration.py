"""The output must follow the model's weights, its constructor's arguments and its mode.

**Why.** A fresh norm layer holds ones and zeros, a task is built with one set of arguments, and benchmarks never call
`eval()`. A kernel that ignores all three passes the task, and is wrong in any trained model.

**Tried with** random weights, at the task's own shape and a small one; the other mode; the other mode again after two
calls in the first, which shows running statistics that were not kept; and up to 10 changes of one constructor argument,
defaults included: numbers, axes, flags, and the words that PyTorch's layers take. A change counts only if the reference
takes it and its output moves. A loud refusal is a note. Weights are not changed between calls. Where a change turns
dropout on, a candidate with its own generator is judged by its statistics.

```python
y = tl.where(x > 0, x, 0.1 * x)      # fails: the task's slope is written in
y = tl.where(x > 0, x, slope * x)    # passes
```
"""

from __future__ import annotations

from dataclasses import replace

from kernelvet.gates.gate import Gate, Inquiry
from kernelvet.gates.statistics import compare_statistics
from kernelvet.judge.trial import Trial
from kernelvet.probes.probe import Call, Probe
from kernelvet.probes.settings import other_settings
from kernelvet.probes.values import SIGNED
from kernelvet.report import phrases
from kernelvet.task.task import Sizes

_MOST_SETTINGS = 10


def inspect(inquiry: Inquiry) -> None:
    lab, base = inquiry.lab, inquiry.base
    for plain in dict.fromkeys((Probe(), Probe(base.sizes))):
        if lab.run(plain).usable:
            inquiry.expect(replace(plain, weights=True))
    if not inquiry.serves(base):
        return
    # Random weights and both signs let every term show.
    for richer in (replace(base, weights=True), *inquiry.at_once(base, SIGNED)):
        wanted = replace(base, weights=base.weights or richer.weights, values=richer.values)
        base = wanted if lab.run(wanted).explained else base
    starts = [base]
    if (training := lab.reference.training) is not None:
        _judge(inquiry, lab.run(switched := replace(base, training=not training)))
        if lab.run(switched).explained and lab.reference.learns_in_calls and not lab.own_randomness:
            modes = enumerate((not training, training, training), start=1)
            starts.append(replace(switched, earlier=tuple(Call(base.sizes, n, training=mode) for n, mode in modes)))
            inquiry.expect(starts[-1])
    for _, sizes in zip(range(_MOST_SETTINGS), other_settings(lab.sizer, base.sizes, 2 * inquiry.budget)):
        for start in starts:  # A momentum shows only in later calls.
            if lab.run(start).explained and _shows(inquiry, lab.run(start).probe, sizes):
                break
    if not inquiry.probes:
        inquiry.skip("the reference has no weights, arguments or mode")


def _shows(inquiry: Inquiry, start: Probe, sizes: Sizes) -> bool:
    """Judge the probe with other arguments, unless the output that the usual ones give would pass it."""
    lab = inquiry.lab
    trial = lab.run(replace(start, sizes=sizes, earlier=tuple(replace(call, sizes=sizes) for call in start.earlier)))
    if trial.explained and not lab.compare(trial.probe, lab.expected(start), trial.execution).mismatch:
        return False
    if trial.status == "judged" and not trial.right and lab.unmatched(sizes):
        inquiry.skip("the weights that this argument adds could not be matched", trial.input)
    else:
        _judge(inquiry, trial)
    return True


def _judge(inquiry: Inquiry, trial: Trial) -> None:
    if trial.reason == phrases.OTHER_NUMBERS and not inquiry.lab.reference.random:
        compare_statistics(inquiry, trial.probe, must_vary=True)
    else:
        inquiry.judge(trial)


GATE = Gate("CMP-04", "honour weights, constructor arguments and mode", 4, __doc__, inspect)
