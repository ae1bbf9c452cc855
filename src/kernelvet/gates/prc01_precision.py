"""The result must have the reference's dtype, and be as precise as that dtype allows.

**Why.** Computing in fp16 and casting back is the commonest way to a false speedup, and a tolerance of 1e-2 cannot see
it. A kernel that assumes fp32 may also read 16-bit input as garbage, or return the wrong dtype.

**Tried with** the task's dtype, and with inputs and weights cast to each of fp32, fp16 and bf16. The report gives the
effective bits of each. A bf16 task also gets weights too small for fp16, which has more bits but less range. TF32 in a
matmul or convolution is a note, and so is a loud refusal of another dtype.

```python
y = kernel(x.half()).float()                    # fails: 11 bits where 24 were asked for
y = torch.empty(x.shape, device=x.device)       # fails: always float32
y = torch.empty_like(x)                         # passes
```
"""

from __future__ import annotations

import math
from dataclasses import replace

import torch

from kernelvet.gates.findings import severity_of
from kernelvet.gates.gate import Gate, Inquiry
from kernelvet.judge.trial import Trial
from kernelvet.probes.probe import Probe
from kernelvet.probes.values import SIGNED
from kernelvet.tensors import dtype_name

_BELOW_FLOAT16 = 2.0**-24


def inspect(inquiry: Inquiry) -> None:
    lab, base = inquiry.lab, inquiry.base
    for probe in (Probe(), base, *inquiry.at_once(base, SIGNED)):
        trial = lab.run(probe)
        if trial.usable:  # A gross error is not a matter of precision, and CMP-01 has it.
            _judge(inquiry, trial)
    if not inquiry.serves(base):
        return
    if lab.reference.inputs.dtype == torch.bfloat16 and lab.run(weighted := replace(base, weights=True)).right:
        inquiry.expect(replace(weighted, weight_scale=_BELOW_FLOAT16))
    for dtype in inquiry.other_dtypes():
        plain = replace(base, dtype=dtype)
        if lab.reference.task.contract.dtypes:
            lab.demanded.add(lab.run(plain).probe)
        _judge(inquiry, lab.run(plain))
        if lab.run(plain).right and lab.run(replace(base, values=SIGNED)).usable:
            inquiry.expect_all(inquiry.at_once(plain, SIGNED))


def _judge(inquiry: Inquiry, trial: Trial) -> None:
    lab, comparison = inquiry.lab, trial.comparison
    if trial.status == "judged" and math.isfinite(comparison.bits):
        dtype = trial.probe.dtype or lab.reference.inputs.dtype
        bits = inquiry.measured.setdefault("effective_bits", {})
        measured = round(min(max(comparison.bits, 0.0), 8.0 * dtype.itemsize), 1)
        bits[dtype_name(dtype)] = min(measured, bits.get(dtype_name(dtype), math.inf))
    inquiry.judge(trial)
    if (wrong := comparison.wrong_dtype) and all(f.expected != wrong.expected for f in inquiry.findings):
        inquiry.report(
            severity_of(trial, lab),
            f"returns {wrong.got} where the reference returns {wrong.expected}",
            tolerance_free=True,
            input=trial.input,
            where=wrong.output,
            got=wrong.got,
            expected=wrong.expected,
        )


GATE = Gate("PRC-01", "keep the precision and dtype asked for", 4, __doc__, inspect)
