"""How a trial fails, in terms that do not depend on its shape or values."""

from __future__ import annotations

import re
from dataclasses import dataclass, field
from typing import Literal

from kernelvet.judge.trial import Trial
from kernelvet.oracle.threshold import THRESHOLD
from kernelvet.runner import endings
from kernelvet.tensors import same_bits

Kind = Literal["value", "imprecise", "non-finite", "shape", "dtype", "raises", "crashes", "changes", "strays", "varies"]

# The other kinds are failures only to the gates that look for them.
ALWAYS_WRONG = ("value", "imprecise", "non-finite", "shape", "raises", "crashes")

_NON_FINITE = ("nan", "inf", "-inf")
_CLEAR = 4 * THRESHOLD


@dataclass(frozen=True)
class Symptom:
    kind: Kind
    output: str = ""
    detail: str = ""
    gross: bool = field(default=False, compare=False)
    ratio: float = field(default=0.0, compare=False)

    @property
    def slow(self) -> bool:
        """Whether showing it takes the runner to one of its limits."""
        return self.kind == "crashes" and self.detail.startswith((endings.HANGS, endings.PAST_A_LIMIT))

    def shows_in(self, trial: Trial) -> bool:
        """The same symptom, and no nearer to rounding noise than it has to be."""
        return any(
            other == self and other.gross >= self.gross and other.ratio >= min(self.ratio, _CLEAR)
            for other in symptoms(trial)
        )


def symptoms(trial: Trial) -> list[Symptom]:
    strays = [Symptom("strays", detail=without_numbers(stray)) for stray in trial.execution.strays]
    if trial.status in ("refused", "crashed"):
        kind: Kind = "raises" if trial.status == "refused" else "crashes"
        return [Symptom(kind, detail=without_numbers(trial.reason)), *strays]
    found = []
    mismatch, model = trial.comparison.mismatch, trial.comparison.explained_by
    if trial.status == "judged" and mismatch and not trial.right:
        if mismatch.kind == "structure":
            found.append(Symptom("shape", mismatch.output))
        elif model:
            found.append(Symptom("imprecise", mismatch.output, str(model.rounded_to), ratio=mismatch.ratio))
        elif mismatch.kind == "non-finite":
            detail = "lost" if mismatch.expected in _NON_FINITE else "unwritten" if mismatch.unwritten else mismatch.got
            found.append(Symptom("non-finite", mismatch.output, detail))
        else:
            found.append(Symptom("value", mismatch.output, gross=mismatch.gross, ratio=mismatch.ratio))
    if wrong := trial.comparison.wrong_dtype:
        found.append(Symptom("dtype", wrong.output, wrong.got))
    found += [Symptom("changes", name, "between" * ("between" in what)) for name, what in trial.execution.changed]
    return found + strays + _variation(trial)


def _variation(trial: Trial) -> list[Symptom]:
    calls = trial.execution.calls
    repeated = [calls[number] for number in trial.probe.repeats] if len(calls) == len(trial.probe.calls) else []
    return [Symptom("varies")] if any(not same_bits(repeated[0], call) for call in repeated[1:]) else []


def without_numbers(message: str) -> str:
    """Sizes and addresses change with the input. The line that raised does not."""
    return re.sub(r"(?<!line )(?<![\w,])-?\d(?:[\w.]|,\d)*", "#", message)
