"""NaN and infinity must come out where the reference puts them, and nowhere else.

**Why.** A NaN is how a diverging run announces itself, and how mixed-precision training knows to skip a step.
`tl.maximum`, `fmaxf` and most comparisons drop it. In the other direction, `-inf` is the usual attention mask, and an
online softmax turns a fully masked first block into NaN.

**Tried with** one NaN, one `+inf` and one `-inf` in each input in turn, NaN in the first and last element, and `-inf`
masks. One non-finite value for another is a note, and so is a number where the reference computes `inf - inf`. A NaN
that the reference only multiplies by an exact zero may be dropped, as a kernel that skips masked terms does. A
contract's `spread` lets them reach further, and then holds the gradients to that as well.

```python
y = tl.maximum(x, 0.0)           # fails: NaN becomes 0
y = tl.where(x < 0, 0.0, x)      # passes
```
"""

from __future__ import annotations

import math
from dataclasses import replace

from kernelvet.gates.gate import Gate, Inquiry
from kernelvet.probes.values import MASKED_ROW, NAN_AT_ENDS, RANDOM_MASK, masked_prefix, one_element
from kernelvet.task.task import OWN

_CHEAP = 2**21  # in the units of `Measure.cost`


def inspect(inquiry: Inquiry) -> None:
    lab, base = inquiry.lab, inquiry.base
    single = (one_element(value) for value in (math.nan, math.inf, -math.inf))
    inquiry.expect_all(inquiry.in_turn(base, *single, NAN_AT_ENDS, masked_prefix(-1), MASKED_ROW, RANDOM_MASK))
    if any(len(shape) > 2 for shape in lab.sizer.own.inputs):
        # Along a sequence, the mask must cover a whole block, so the task's own length is tried if it is cheap.
        own = replace(base, sizes=OWN)
        cheap = lab.sizer.cost(OWN) <= _CHEAP and lab.run(own).usable
        inquiry.expect_all(inquiry.in_turn(own if cheap else base, masked_prefix(1)))
    inquiry.expect_all(inquiry.in_turn(inquiry.longest(), masked_prefix(-1)))
    # With no word from the contract, autograd's own habits would decide which gradients a NaN spoils.
    if lab.reference.task.contract.spread and lab.run(backward := replace(base, gradients=True)).usable:
        inquiry.expect_all(inquiry.in_turn(backward, one_element(math.nan)))


GATE = Gate("EXC-01", "put NaN and Inf where the reference does", 2, __doc__, inspect)
