"""The output must be right at every shape that the reference takes, or the candidate must refuse the shape loudly.

**Why.** Benchmarks use round sizes. A missing mask, a dropped last block or one block for a whole row all work there,
and fail in silence on the next model's sizes.

**Tried with** primes, a power of two plus and minus one, tiny sizes, each dimension past the task's own and at 1, one
odd row alone, the innermost dimension past 6,000 (2,048 where that is too costly), a square input made oblong, a
leading dimension past 65,535, and an empty batch. Shapes come from running the task file again with other size
constants, and the models are rebuilt to match. Ragged shapes also get negative, tiny and far-off values, which show a
wrong fill for masked lanes. A Python exception is a note; a failed launch is a failure.

```python
for k in range(0, K // STEP * STEP, STEP):    # fails: drops the tail of K = 45
for k in range(0, K, STEP):                   # passes, with a mask on the loads
```
"""

from __future__ import annotations

import math
from dataclasses import replace

from kernelvet.gates.gate import Gate, Inquiry
from kernelvet.probes.probe import Probe
from kernelvet.probes.values import NEGATIVE, offset, scaled
from kernelvet.task.task import OWN

_FAR_FROM_A_FILL = (scaled(1e-8), offset(-2e4))


def inspect(inquiry: Inquiry) -> None:
    lab, base = inquiry.lab, inquiry.base
    own = lab.run(Probe())
    for case, reason in lab.reference.task.left_out.items():
        inquiry.skip(reason, case)
    if own.usable or own.status == "skipped":  # Else it is already broken.
        inquiry.expect(*(replace(base, sizes=sizes) for sizes in lab.reference.task.listed))
    if not lab.run(base).usable and not own.usable:
        inquiry.serves(base)
        return
    inquiry.expect(*(rung for rung in lab.rungs if rung.sizes != OWN and (rung != base or not lab.run(rung).explained)))
    for knob, limit in lab.reference.task.limits.items():
        for value in limit.include:
            sizes = lab.sizer.fit(base.sizes, {knob: value}, inquiry.budget, slack=math.inf)
            sizes = lab.sizer.task.resized(OWN, {knob: value}) if sizes is None else sizes
            lab.demanded.add(plain := lab.run(replace(base, sizes=sizes)).probe)
            inquiry.expect(plain)
    for turn, plain in enumerate(inquiry.other_shapes()):
        inquiry.expect(plain)
        if turn < 2 and lab.run(plain).explained:
            for unusual in inquiry.at_once(plain, NEGATIVE, *(_FAR_FROM_A_FILL if turn == 0 else ())):
                if lab.run(replace(base, values=unusual.values)).explained:
                    inquiry.expect(unusual)
    inquiry.expect_all(inquiry.long_axes())
    if (pair := inquiry.long_sums()) and not lab.run(pair[0]).usable:
        inquiry.expect(pair[0])
    if not inquiry.probes and not inquiry.not_tried:
        inquiry.skip("the reference takes no other sizes")


GATE = Gate("CMP-03", "be right for any shape", 3, __doc__, inspect)
