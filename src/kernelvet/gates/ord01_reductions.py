"""A sum may be taken in any order, but must err no more than the worst honest order would.

**Why.** Error grows with a sum's length, so a tolerance that suits a short one hides a lost or coarsely rounded term in
a long one.

**Tried with** sums of 16,384 terms, or 2,048 if the candidate refuses those: the task's values, both signs, sorted
values and a constant. Small integers, and zeros with a few ones, have sums so exact that one dropped term shows. It
applies when the reference has a sum, a mean, a norm, a scan, a matmul or a convolution. A crash on the long sum is left
to CMP-03, if that gate runs.

```python
carry = (carry + tl.sum(x, 0)).to(tl.float16)    # fails
carry += tl.sum(x, 0)                            # passes, and so does a strictly sequential fp32 sum
```
"""

from __future__ import annotations

from kernelvet.gates.gate import Gate, Inquiry
from kernelvet.probes import values


def inspect(inquiry: Inquiry) -> None:
    lab, base = inquiry.lab, inquiry.base
    if not lab.sizer.own.reduction:
        inquiry.skip("the reference sums nothing")
        return
    if not inquiry.serves(base):
        return
    inquiry.expect_all(inquiry.at_once(base, values.SMALL_INTEGERS))
    if pair := inquiry.long_sums():
        long, control = pair
        # A crash, or a fault that a short sum shows too, is the shape's, and CMP-03 has it.
        left = lab.run(long).status == "crashed" and "CMP-03" in lab.options.gates
        if not left and (lab.run(long).usable or inquiry.serves(control)):
            inquiry.expect(long)
    patterns = (values.SIGNED, values.SMALL_INTEGERS, values.SPARSE, values.SORTED, values.CONSTANT)
    inquiry.expect_all(inquiry.at_once(inquiry.longest(), *patterns))


GATE = Gate("ORD-01", "err no more than a reordered sum", 3, __doc__, inspect)
