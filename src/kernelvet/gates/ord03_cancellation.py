"""Large terms that cancel must cost no more accuracy than they cost the reference's own formula.

**Why.** Formulas that are equal on paper differ in floating point. Activations with a large common offset are
ordinary in trained models, and there a one-pass variance is mostly rounding error, or negative.

**Tried with** offsets of 100, 1,000 and -10,000, and values near +1,000 and -1,000 by turns. The tolerance follows the
conditioning of the reference, so a kernel fails only by losing more than the reference's own steps would. A gross
error is left to CMP-01 if large values with no offset fail too, as they do where `exp` overflows.

```python
var = tl.sum(x * x, 0) / n - mean * mean    # fails
var = tl.sum(d * d, 0) / n                  # passes, with d = x - mean
```
"""

from __future__ import annotations

from kernelvet.gates.gate import Gate, Inquiry
from kernelvet.probes.values import ALTERNATING, offset


def inspect(inquiry: Inquiry) -> None:
    patterns = (offset(100), offset(1000), offset(-10_000), ALTERNATING)
    inquiry.expect_unless_too_large(inquiry.at_once(inquiry.base, *patterns))
    if len(inquiry.lab.reference.inputs.targets(ALTERNATING)) > 1:
        inquiry.expect_unless_too_large(inquiry.in_turn(inquiry.base, offset(1000)))


GATE = Gate("ORD-03", "survive cancellation", 3, __doc__, inspect)
