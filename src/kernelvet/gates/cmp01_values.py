"""The output must be the reference's, whatever the values.

**Why.** Test inputs are often all positive and of one size. A kernel can pass on those by accident or by design: ReLU
is the identity on `torch.rand`, and zeros are close to any wide softmax.

**Tried with** the task's own inputs and both signs, at the task's own shape and at a small one; each
autotune config, up to 8; and then in each input in turn: negatives, zeros, ties, a constant, values near 1, outliers,
and scales from 1e-6 to 1e6. Integers are tried at both ends of their range, and beyond it where the reference takes
that. A candidate with its own dropout generator is compared in eval mode, and in train mode by its statistics.

```python
e = tl.exp(x)                    # fails: inf / inf once a logit passes 88
e = tl.exp(x - tl.max(x, 0))     # passes
```
"""

from __future__ import annotations

from dataclasses import replace

from kernelvet.gates.gate import Gate, Inquiry
from kernelvet.gates.statistics import compare_statistics
from kernelvet.probes import values
from kernelvet.probes.probe import Probe
from kernelvet.task.task import OWN

_MOST_CONFIGS = 8


def inspect(inquiry: Inquiry) -> None:
    lab, base = inquiry.lab, inquiry.base
    own, small = Probe(), Probe(base.sizes)
    inquiry.expect(own)
    if not lab.run(own).usable or lab.run(small).usable:  # Otherwise the fault is the shape's, and CMP-03 has it.
        inquiry.expect(small)
    places = [plain for plain in dict.fromkeys((own, small)) if lab.run(plain).usable]
    for plain in places:
        inquiry.expect_all(inquiry.at_once(plain, values.SIGNED))
    for plain in places[:1] if lab.options.device == "cuda" else places[-1:]:
        for config in range(1, min(lab.run(plain).execution.configs, _MOST_CONFIGS)):
            _expect_as_given_too(inquiry, replace(plain, config=config))
    if not lab.run(small).power:
        inquiry.expect(base)
    if lab.own_randomness:
        compare_statistics(inquiry, small)
    for probe in inquiry.in_turn(base, values.NEGATIVE):
        _expect_as_given_too(inquiry, probe)
    inquiry.expect_all(inquiry.in_turn(base, values.scaled(30), values.ZEROS, values.TIES, values.OUTLIERS))
    inquiry.expect_all(inquiry.in_turn(base, values.scaled(1e6), values.scaled(1e-6), *values.INTEGER_PATTERNS))
    together = (values.SOME_ZEROS, values.CONSTANT, values.NEAR_ONE, values.LARGE, values.scaled(1e-3))
    inquiry.expect_all(inquiry.at_once(base, *together))
    ranges = dict.fromkeys(lab.reference.task.contract.ranges.values())
    inquiry.expect_all(
        inquiry.in_turn(base, *(values.spanning(*ends) for ends in ranges if abs(ends[1] - ends[0]) < 1e38))
    )


def _expect_as_given_too(inquiry: Inquiry, probe: Probe) -> None:
    """An ordinary failure at a small shape is tried at the task's own, which decides how grave it is."""
    trial = inquiry.lab.run(probe)
    if trial.status in ("judged", "crashed") and not trial.explained:
        own = inquiry.lab.run(replace(probe, sizes=OWN))
        trial = own if own.status in ("judged", "crashed") and not own.explained else trial
    inquiry.judge(trial)


GATE = Gate("CMP-01", "be right for any values", 6, __doc__, inspect)
