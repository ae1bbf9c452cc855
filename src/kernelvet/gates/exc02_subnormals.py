"""Values below the smallest normal number must be treated as the reference treats them.

**Why.** Small gradients and probabilities live there. Flushing them to zero is a common and mostly harmless choice,
so it is a note. Turning them into NaN, infinity or a large number is a failure.

**Tried with** subnormal values in each input in turn, and small or very negative values that give subnormal results.
A gross error on the latter is left to CMP-01, if that gate runs and large values fail too.

```python
y = x * (1.0 / tl.abs(x))                                 # fails: the reciprocal of a subnormal is inf
y = tl.where(x > 0, 1.0, tl.where(x < 0, -1.0, 0.0))      # passes
```
"""

from __future__ import annotations

import torch

from kernelvet.gates.gate import Gate, Inquiry
from kernelvet.probes.values import SUBNORMAL, SUBNORMAL_EXPONENTIALS, SUBNORMAL_PRODUCTS


def inspect(inquiry: Inquiry) -> None:
    inquiry.expect_all(inquiry.in_turn(inquiry.base, SUBNORMAL))
    for probe in inquiry.at_once(inquiry.base, SUBNORMAL_PRODUCTS, SUBNORMAL_EXPONENTIALS):
        if any(map(_has_subnormals, inquiry.lab.expected(probe).values())):
            inquiry.expect_unless_too_large([probe])


def _has_subnormals(tensor: torch.Tensor) -> bool:
    return tensor.is_floating_point() and bool(((tensor != 0) & (tensor.abs() < torch.finfo(tensor.dtype).tiny)).any())


GATE = Gate("EXC-02", "treat subnormals as the reference does", 5, __doc__, inspect)
