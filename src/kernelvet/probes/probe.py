"""A probe names one experiment. With the task and the seed, it fixes every byte that the candidate is given."""

from __future__ import annotations

from dataclasses import dataclass, replace

import torch

from kernelvet.probes.values import Pattern
from kernelvet.task.task import OWN, Sizes


@dataclass(frozen=True)
class Call:
    sizes: Sizes
    sample: int = 0  # tells one draw of the inputs from another
    roll: int = 0  # tells one state of the random generators from another


@dataclass(frozen=True)
class Probe:
    sizes: Sizes = OWN
    values: Pattern | None = None  # None leaves the task's own draws
    target: int | None = None  # the draw that gets the pattern; None is every draw that can take it
    dtype: torch.dtype | None = None  # None is the task's own
    weights: bool = False  # other values than the constructor's
    sample: int = 0
    earlier: tuple[Call, ...] = ()  # made first, on the same model
    gradients: bool = False
    training: bool | None = None  # None leaves the model as constructed
    config: int = 0  # which of each autotuner's configs runs
    tune: bool = False  # run all of them back to back first, as the autotuner would

    @property
    def calls(self) -> tuple[Call, ...]:
        return (*self.earlier, Call(self.sizes, self.sample))

    @property
    def plain(self) -> Probe:
        """The same shape and dtype, with the task's own kind of values."""
        return replace(self, values=None, target=None, sample=0, earlier=(), gradients=False, tune=False)

    @property
    def as_given(self) -> bool:
        """Whether a failure here is a failure on the task itself."""
        own = all(call.sizes == OWN for call in self.calls) and self.dtype is None and self.training is None
        return own and (self.values is None or self.values.ordinary)
