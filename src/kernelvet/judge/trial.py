"""What one probe showed."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Literal

from kernelvet.oracle.compare import Comparison
from kernelvet.oracle.noise import Model
from kernelvet.probes.probe import Probe
from kernelvet.runner.execution import Execution


@dataclass(frozen=True)
class Trial:
    probe: Probe
    status: Literal[
        "judged",
        "refused",  # the candidate raised
        "crashed",
        "skipped",  # not tried, for `reason`
        "invalid",  # the reference does not take the probe, so it does not count
    ]
    reason: str = ""
    input: str = ""  # in words
    comparison: Comparison = field(default_factory=Comparison)
    power: bool = False  # a wrong output would have failed
    execution: Execution = field(default_factory=lambda: Execution("unjudged"))
    doubtful: bool = False  # skipped in a way that rules out a pass

    @property
    def right(self) -> bool:
        """Right, or wrong only as TF32 or flushed subnormals explain."""
        mismatch, model = self.comparison.mismatch, self.comparison.explained_by
        return self.status == "judged" and (mismatch is None or (model is not None and not is_imprecise(model)))

    @property
    def explained(self) -> bool:
        """Right, or no worse than imprecise."""
        return self.status == "judged" and (not self.comparison.mismatch or self.comparison.explained_by is not None)

    @property
    def usable(self) -> bool:
        """Close enough to right that harder values at this shape and dtype can teach something."""
        mismatch = self.comparison.mismatch
        return self.explained or (self.status == "judged" and mismatch is not None and not mismatch.gross)


def is_imprecise(model: Model) -> bool:
    return model.other_gelu or model.rounded_to is not None
