"""How a trial fails, in terms that do not depend on its shape or values."""

from __future__ import annotations

import re
from dataclasses import dataclass, field
from typing import Literal

from kernelvet.judge.trial import Trial
from kernelvet.oracle.noise import THRESHOLD

Kind = Literal["value", "imprecise", "non-finite", "shape", "dtype", "raises", "crashes"]

_NON_FINITE = ("nan", "inf", "-inf")
_CLEAR = 4 * THRESHOLD


@dataclass(frozen=True)
class Symptom:
    kind: Kind
    output: str = ""
    detail: str = ""
    gross: bool = field(default=False, compare=False)
    ratio: float = field(default=0.0, compare=False)

    def shows_in(self, trial: Trial) -> bool:
        """The same symptom, and no nearer to rounding noise than it has to be."""
        return any(
            other == self and other.gross >= self.gross and other.ratio >= min(self.ratio, _CLEAR)
            for other in symptoms(trial)
        )


def symptoms(trial: Trial) -> list[Symptom]:
    if trial.status in ("refused", "crashed"):
        return [Symptom("raises" if trial.status == "refused" else "crashes", detail=_without_numbers(trial.reason))]
    found = []
    mismatch, model = trial.comparison.mismatch, trial.comparison.explained_by
    if trial.status == "judged" and mismatch and not trial.right:
        if mismatch.kind == "structure":
            found.append(Symptom("shape", mismatch.output))
        elif model:
            found.append(Symptom("imprecise", mismatch.output, str(model.rounded_to), ratio=mismatch.ratio))
        elif mismatch.kind == "non-finite":
            detail = "lost" if mismatch.expected in _NON_FINITE else "unwritten" if mismatch.unwritten else "made"
            found.append(Symptom("non-finite", mismatch.output, detail))
        else:
            found.append(Symptom("value", mismatch.output, gross=mismatch.gross, ratio=mismatch.ratio))
    if wrong := trial.comparison.wrong_dtype:
        found.append(Symptom("dtype", wrong.output, wrong.got))
    return found


def _without_numbers(message: str) -> str:
    """Sizes and addresses change with the input. The line that raised does not."""
    return re.sub(r"(?<!line )(?<![\w,])-?\d(?:[\w.]|,\d)*", "#", message)
