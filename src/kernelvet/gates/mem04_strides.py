"""The output must be the same for any view of the same values, or the candidate must refuse the view loudly.

**Why.** Test inputs are fresh and contiguous. A model passes transposes, halves of a fused projection, channels-last
activations and expanded masks, and a kernel that indexes them as flat arrays reads the wrong elements in silence.

**Tried with** each input in turn transposed and sliced; all of them stepped, channels-last, and one element off
alignment; an input with no structure expanded along its first axis; and views in a 16-bit dtype, at a ragged shape,
with a long reduction, and through the backward, whose upstream gradient is stepped too. The gaps of a view hold NaN.
Weights keep their layout.

```python
kernel[grid](x, y, x.numel())                 # fails: x may be x2[:, :n]
kernel[grid](x.contiguous(), y, x.numel())    # passes, if y is contiguous too
```
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

from kernelvet.gates.gate import Gate, Inquiry
from kernelvet.probes import layouts
from kernelvet.probes.inputs import looks_unstructured
from kernelvet.probes.layouts import Layout
from kernelvet.probes.probe import Probe
from kernelvet.report import phrases
from kernelvet.tensors import tensors_in

_MOST_INPUTS_IN_TURN = 4


def inspect(inquiry: Inquiry) -> None:
    lab, base = inquiry.lab, inquiry.base
    if lab.reference.random:  # A dropout mask is drawn in memory order.
        base = replace(base, training=False)
    if not inquiry.serves(base):
        return
    if not lab.run(base).explained:  # Every view would repeat that error, and be blamed for it.
        inquiry.skip(phrases.ORDINARY_FAILS, lab.run(base).input)
        return
    inquiry.expect_all(_views(inquiry, base, layouts.TRANSPOSED, layouts.SLICED, in_turn=True))
    inquiry.expect_all(_views(inquiry, base, layouts.STEPPED, in_turn=True))
    inquiry.expect_all(_views(inquiry, base, layouts.CHANNELS_LAST, layouts.SPACED, layouts.MISALIGNED))
    # Overlapping elements cannot be written, so an expanded input is no valid one for a model that works in place.
    if not lab.writes_inputs(base):
        tensors = tensors_in(lab.reference.make_inputs(base)[base.sizes, 0])
        for index, tensor in enumerate(tensors[:_MOST_INPUTS_IN_TURN]):
            if layouts.EXPANDED.takes(tensor) and looks_unstructured(tensor):
                inquiry.expect(replace(base, layout=layouts.EXPANDED, laid=index))
    dtypes = [replace(base, dtype=dtype) for dtype in inquiry.other_dtypes()]
    crossed = [*[probe for probe in dtypes if lab.run(probe).explained][:1], next(inquiry.other_shapes(), base)]
    crossed += [inquiry.longest(), replace(base, gradients=True)]
    for plain in dict.fromkeys(replace(probe, training=base.training) for probe in crossed):
        if plain != base and lab.run(plain).right:
            inquiry.expect_all(_views(inquiry, plain, layouts.TRANSPOSED, layouts.SLICED))


def _views(inquiry: Inquiry, plain: Probe, *wanted: Layout, in_turn: bool = False) -> Iterator[Probe]:
    arguments = inquiry.lab.reference.make_inputs(plain)[plain.sizes, 0]
    for layout in wanted:
        takers = [index for index, chosen in enumerate(layout.chosen(arguments, None)) if chosen]
        if in_turn and len(takers) > 1:
            yield from (replace(plain, layout=layout, laid=index) for index in takers[:_MOST_INPUTS_IN_TURN])
        if takers and not (in_turn and 1 < len(takers) <= _MOST_INPUTS_IN_TURN):
            yield replace(plain, layout=layout)


GATE = Gate("MEM-04", "honour strides and offsets", 1, __doc__, inspect)
