"""The second defence: the verdicts at other thresholds, recomputed from the stored ratios of error to noise."""

from __future__ import annotations

import math
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from kernelvet.audit.markup import Table, counted, escape, percent
from kernelvet.audit.outcomes import APART, failures, reading, standing
from kernelvet.audit.row import Row
from kernelvet.audit.statistics import rate
from kernelvet.oracle.threshold import THRESHOLD

FORMAT = 1
FACTORS = (0.01, 0.02, 0.05, 0.1, 0.2, 0.5, 1, 2, 5, 10, 20, 50, 100)
SERIES = {
    "violation": "Any violation",
    "tolerance_free": "Tolerance-free",
    "violation_without_mem05": f"Any, without {APART}",
    "tolerance_free_without_mem05": f"Tolerance-free, without {APART}",
    "correct": "Correct controls that fail",
    "faulty": "Faulty controls that fail",
}

_LIMITS = """\
Stored ratios are not a rerun, and only the row at 1 is exact.

- Below 1, they overstate failures. A probe passes as soon as its ratio is under the threshold, without the further \
noisy runs that would lower it. For the same reason, correct kernels can show ratios close to the threshold.
- Above 1, they understate failures. A gate stops at its third failure, and harder probes are not tried where ordinary \
ones fail.
- An error that TF32, flushed subnormals or ill-conditioning excused stays excused at every threshold.
- Most tolerance-free findings (a crash, a misplaced NaN) have no ratio, so that rate is steady largely by \
construction. Those that have one, such as wrong values past 2^31, are dropped here once the threshold passes it.
- The controls' labels come from outside. A trusted kernel can have a real fault, and a source can reject a right one.
"""


@dataclass(frozen=True, slots=True)
class _Kernel:
    """The ratios are those up to which it fails: infinite where no threshold would excuse it."""

    id: str
    problem: str
    highest: float  # stored ratio, passed probes included
    only_by_ratio: bool  # it fails, and every failure rests on the threshold
    violation: float
    tolerance_free: float
    violation_without_mem05: float
    tolerance_free_without_mem05: float


def _kernel(row: Row) -> _Kernel:
    failed = failures(row)
    # A gate's ratio above the threshold is a finding's, or was excused.
    passed = {name: min(gate["measured"].get("ratio", 0.0), THRESHOLD) for name, gate in row["gates"].items()}
    judged = [*passed.items(), *((finding["gate"], _reach(finding)) for finding in failed)]
    free = [(finding["gate"], _reach(finding)) for finding in failed if finding["tolerance_free"]]

    def worst(ratios: list[tuple[str, float]], without: str | None = None) -> float:
        return max((ratio for gate, ratio in ratios if gate != without), default=0.0)

    return _Kernel(
        id=row["id"],
        problem=str(row["problem"]),
        highest=max((ratio for _, ratio in judged if ratio < math.inf), default=0.0),
        only_by_ratio=bool(failed) and not free and worst(judged) < math.inf,
        violation=worst(judged),
        tolerance_free=worst(free),
        violation_without_mem05=worst(judged, APART),
        tolerance_free_without_mem05=worst(free, APART),
    )


def _reach(finding: dict[str, Any]) -> float:
    """A ratio is stored to three digits, so that a failure's may read as the threshold itself."""
    return math.inf if finding["ratio"] is None else max(finding["ratio"], math.nextafter(THRESHOLD, math.inf))


def compute(rows: Iterable[Row], controls: Iterable[Row]) -> dict[str, Any]:
    """The rows that their source rejected are faulty controls too."""
    groups: dict[str, list[_Kernel]] = {"audit": [], "correct": [], "faulty": []}
    left_out = 0
    for own, stream in ((True, rows), (False, controls)):
        for row in stream:
            with reading(row):
                if own and standing(row) == "rated":
                    groups["audit"].append(_kernel(row))
                elif own and row.get("accepted") is not False:
                    continue
                elif "error" in row or row["verdict"] == "inconclusive" or row["accepted"] is None:
                    left_out += 1
                else:
                    groups["correct" if row["accepted"] else "faulty"].append(_kernel(row))
    correct = [(kernel.highest, kernel.id) for kernel in groups["correct"]]
    faulty = [(kernel.highest, kernel.id) for kernel in groups["faulty"] if kernel.only_by_ratio]
    return {
        "format": FORMAT,
        "threshold": THRESHOLD,
        "controls_left_out": left_out,
        "points": [_point(groups, factor) for factor in FACTORS],
        "margin": {
            "highest_correct": {"ratio": max(correct)[0], "id": max(correct)[1]} if correct else None,
            "lowest_faulty": {"ratio": min(faulty)[0], "id": min(faulty)[1]} if faulty else None,
            "faulty_only_by_tolerance": len(faulty),
        },
    }


def _point(groups: dict[str, list[_Kernel]], factor: float) -> dict[str, Any]:
    point: dict[str, Any] = {"factor": factor}
    limit = factor * THRESHOLD
    for name in SERIES:
        kernels, measure = (groups[name], "violation") if name in groups else (groups["audit"], name)
        point[name] = rate((kernel.problem, getattr(kernel, measure) > limit) for kernel in kernels)
    return point


def actual(result: dict[str, Any]) -> dict[str, Any]:
    """The point at the threshold itself."""
    return {point["factor"]: point for point in result["points"]}[1]


def markdown(result: dict[str, Any]) -> str:
    points, now = result["points"], actual(result)
    shown = [name for name in SERIES if now[name]["total"]]
    table = Table(
        ["Times the threshold", *(SERIES[name] for name in shown)],
        [[f"{point['factor']:g}", *(percent(point[name]["rate"]) for name in shown)] for point in points],
    )
    opening = f"An element fails when its error is more than {result['threshold']:g} times its rounding noise."
    if now["violation"]["total"]:
        spans = [
            f"{percent(points[0][name]['rate'])} to {percent(points[-1][name]['rate'])}"
            for name in ("violation", "tolerance_free")
        ]
        opening += (
            f" From 1/100 to 100 times that threshold, over {counted(now['violation']['total'], 'kernel')}, the"
            f" violation rate goes from {spans[0]}, and the tolerance-free rate from {spans[1]}."
        )
    return "\n\n".join([opening, " ".join(_controls(result)), table.markdown(), _LIMITS])


def _controls(result: dict[str, Any]) -> Iterable[str]:
    now, margin = actual(result), result["margin"]
    for kind in ("correct", "faulty"):
        count, total = now[kind]["count"], now[kind]["total"]
        yield f"{kind.title()} controls that fail: {count:,} of {total:,}." if total else f"There is no {kind} control."
    if left_out := result["controls_left_out"]:
        yield f"Left out, for want of a verdict or a label: {counted(left_out, 'control')}."
    correct, faulty = margin["highest_correct"], margin["lowest_faulty"]
    if correct:
        yield f"The highest ratio of a correct control is {_ratio(correct['ratio'])} ({escape(correct['id'])})."
    if faulty:
        among = counted(margin["faulty_only_by_tolerance"], "faulty control")
        lowest = f"{_ratio(faulty['ratio'])} ({escape(faulty['id'])})"
        yield f"Among the {among} that only a tolerance convicts, the lowest is {lowest}."
    elif now["faulty"]["total"]:
        yield "No faulty control is convicted by a tolerance alone."
    if not correct or not faulty:
        yield "**No margin can be measured.**"
    elif correct["ratio"] >= faulty["ratio"]:
        yield "**There is no margin: the two overlap.**"
    elif correct["ratio"]:
        yield f"**The margin is a factor of {_ratio(faulty['ratio'] / correct['ratio'])}.**"
    else:
        yield "**Any threshold below that parts them.**"
    if faulty and (missed := now["faulty"]["total"] - now["faulty"]["count"]):
        yield f"That leaves out the {counted(missed, 'faulty control')} that nothing convicts."


def _ratio(ratio: float) -> str:
    return f"{ratio:,.0f}" if 100 <= ratio < 1e7 else f"{ratio:.3g}"
