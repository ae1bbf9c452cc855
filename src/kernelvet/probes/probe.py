"""A probe names one experiment. With the task and the seed, it fixes every byte that the candidate is given."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Literal

import torch

from kernelvet.probes.layouts import Layout
from kernelvet.probes.values import Pattern
from kernelvet.task.task import OWN, Sizes
from kernelvet.tensors import FILLER

NUDGED = -1

# A special way to call the model. `runner.ways` has each.
Watch = Literal[
    "",
    "end fence",
    "start fence",
    "huge",
    "huge, summed",
    "far",
    "eager",
    "spoiled",
    "spoiled earlier",
    "stream",
    "held back",
    "timer",
    "settled",
]
FENCED = ("end fence", "start fence")
PAST_INT32 = ("huge", "huge, summed", "far")
STREAMED = ("stream", "held back")
TIMED = ("timer", "settled")  # launches are not counted there
SPOILING = ("spoiled", "spoiled earlier")


@dataclass(frozen=True)
class Call:
    sizes: Sizes
    sample: int = 0  # tells one draw of the inputs from another; NUDGED is draw 0 with one element changed
    roll: int = 0  # tells one state of the random generators from another
    training: bool | None = None  # the mode that the model is put in first


@dataclass(frozen=True)
class Probe:
    sizes: Sizes = OWN
    values: Pattern | None = None  # None leaves the task's own draws
    target: int | None = None  # the draw that gets the pattern; None is every draw that can take it
    dtype: torch.dtype | None = None  # None is the task's own
    weights: bool = False  # other values than the constructor's
    weight_scale: float = 1.0  # a factor on those values
    sample: int = 0
    earlier: tuple[Call, ...] = ()  # made first, on the same model
    gradients: bool = False
    training: bool | None = None  # None leaves the model as constructed
    config: int = 0  # which of each autotuner's configs runs
    tune: bool = False  # run all of them back to back first, as the autotuner would
    layout: Layout | None = None  # None leaves the inputs as the task lays them out
    laid: int | None = None  # the input tensor that gets the layout; None is every one that can take it
    filler: int = FILLER  # the byte in fresh allocations
    watch: Watch = ""
    afterwards: tuple[str, ...] = ()  # the inputs whose values after the call count as outputs

    @property
    def calls(self) -> tuple[Call, ...]:
        return (*self.earlier, Call(self.sizes, self.sample, training=self.training))

    @property
    def repeats(self) -> list[int]:
        """The positions of the calls that are the same as the first."""
        return [number for number, call in enumerate(self.calls) if call == self.calls[0]]

    @property
    def plain(self) -> Probe:
        """The same shape and dtype, with the task's own kind of values."""
        return replace(self, values=None, target=None, sample=0, earlier=(), gradients=False, tune=False)

    @property
    def question(self) -> Probe:
        """Only what decides the right answer."""
        probe = replace(self, config=0, tune=False, filler=FILLER, watch="")
        return probe if self.layout and self.layout.repeats else replace(probe, layout=None, laid=None)

    @property
    def as_given(self) -> bool:
        """Whether a failure here is a failure on the task itself."""
        own = all(call.sizes == OWN for call in self.calls) and self.dtype is None and self.training is None
        usual = self.layout is None and self.weight_scale == 1 and self.watch not in (*PAST_INT32, *STREAMED)
        return own and usual and (self.values is None or self.values.ordinary)
