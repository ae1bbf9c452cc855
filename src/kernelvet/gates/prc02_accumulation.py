"""Sums must be accumulated in fp32 or better, also when the input is fp16 or bf16.

**Why.** A 16-bit accumulator stops growing once the terms fall below its last bit: at 256 for ones in bf16. In fp16 it
also overflows at 65,504. Short random sums show neither. A matmul's or a convolution's products count too: rounded to
16 bits before they are added, they show where the weights cancel, though near the threshold and not under every seed.

**Tried with** long sums in each dtype that the candidate takes: a constant, a few large terms followed by many small
ones, one index throughout, and values whose partial sums or squares overflow fp16 though the result does not. Those
last are left to CMP-01 if large values fail in the task's own, wider dtype too. It applies when the reference sums.

```python
acc = tl.zeros([BLOCK], x_ptr.dtype.element_ty)    # fails
acc = tl.zeros([BLOCK], tl.float32)                # passes
```
"""

from __future__ import annotations

from dataclasses import replace

import torch

from kernelvet.gates.gate import Gate, Inquiry
from kernelvet.probes.values import INTEGER_PATTERNS, OVERFLOWING, SMALL_CONSTANT, STALLING, scaled


def inspect(inquiry: Inquiry) -> None:
    lab, base = inquiry.lab, inquiry.base
    if not lab.sizer.own.reduction:
        inquiry.skip("the reference sums nothing")
        return
    if not inquiry.serves(base):
        return
    place = inquiry.longest()
    for dtype in (*inquiry.other_dtypes(), None):
        if not inquiry.serves(replace(base, dtype=dtype)):
            continue
        plain = replace(place, dtype=dtype)
        if dtype is not None:
            inquiry.expect(plain)
        inquiry.expect_all(inquiry.at_once(plain, SMALL_CONSTANT, STALLING, INTEGER_PATTERNS[0]))
        if (dtype or lab.reference.inputs.dtype) == torch.float16:
            expect = inquiry.expect_all if dtype is None else inquiry.expect_unless_too_large
            expect(inquiry.in_turn(plain, OVERFLOWING))
            expect(inquiry.at_once(replace(base, dtype=dtype), scaled(100)))


GATE = Gate("PRC-02", "accumulate in fp32", 3, __doc__, inspect)
