"""The gradient of every float input and every weight must be the reference's.

It applies when the output passes through a backward of the candidate's own, or with `--train`. Without `--train` a
wrong gradient is `fragile`, a backward that raises is a note, and one that is slow to compile is skipped.

**Why.** `loss.sum().backward()` sends a gradient of all ones, and fresh weights are ones too. Both hide a missing
factor, and training then drifts with no error to show for it.

**Tried with** a random upstream gradient, on the task's inputs, with both signs and random weights, at a ragged shape
and a long one, on large, small and far-off values, and on integers at and past the ends of their range. A weight that
the candidate keeps transposed or folded has no comparable gradient, and is left out.

```python
g = tl.load(grad_ptr)            # fails: every row gets the first row's upstream gradient
g = tl.load(grad_ptr + row)      # passes
```
"""

from __future__ import annotations

from dataclasses import replace

from kernelvet.gates.gate import Gate, Inquiry
from kernelvet.probes.shapes import ragged
from kernelvet.probes.values import INTEGER_PATTERNS, SIGNED, offset, scaled


def inspect(inquiry: Inquiry) -> None:
    lab, base = inquiry.lab, inquiry.base
    if not inquiry.serves(base):
        return
    first = lab.run(replace(base, gradients=True))
    if first.status == "invalid":
        inquiry.skip(first.reason or "the candidate defines no backward; --train demands one")
        return
    inquiry.judge(first)
    if first.status != "judged":
        return
    weights = lab.run(replace(base, weights=True)).usable
    for sizes in dict.fromkeys((base.sizes, ragged(lab.sizer, base.sizes))):
        plain = replace(base, sizes=sizes, weights=weights)
        signed = next(inquiry.at_once(plain, SIGNED), plain)
        if inquiry.serves(signed):
            inquiry.expect(replace(signed, gradients=True))
    uneven = replace(base, sizes=ragged(lab.sizer, base.sizes))
    values = [
        *inquiry.at_once(base, scaled(50), scaled(1e-3), *INTEGER_PATTERNS),
        *inquiry.at_once(uneven, offset(-2e4)),
    ]
    for forward in [*values, *inquiry.long_axes()]:
        if lab.run(forward).explained:
            inquiry.expect(replace(forward, gradients=True))


GATE = Gate("CMP-02", "have the right gradients", 2, __doc__, inspect)
