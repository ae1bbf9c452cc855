"""The third defence: our copy of the standard test against KernelBench's own code, on the same kernels."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Iterable, Iterator
from typing import Any

from kernelvet.audit.markup import Table, counted, escape, plain
from kernelvet.audit.row import Row
from kernelvet.audit.statistics import rate
from kernelvet.runner import endings

FORMAT = 1
UNEXPLAINED = "unexplained"
_CELLS = {
    ("pass", "pass"): "both_accept",
    ("pass", "fail"): "only_ours_accepts",
    ("fail", "pass"): "only_kernelbench_accepts",
    ("fail", "fail"): "both_reject",
}
_NEAR = 3  # a factor on either side of the tolerance
_MOST_SHOWN = 100
_RATIO = re.compile(r"the largest error is (\d[\d.e+-]*) times the tolerance")
_SOME_TRIALS = re.compile(r"[1-4] of 5 trials differ")
_DTYPE = re.compile(r"dtype|scalar type|\b(?:Float|Half|Long|BFloat16|Double)|float(?:16|32)|\bfp(?:16|32)")


def compute(rows: Iterable[Row]) -> dict[str, Any]:
    """A kernel is compared if both tests judged it, at the tolerance that KernelBench used."""
    cells = dict.fromkeys(_CELLS.values(), 0)
    left_out: Counter[str] = Counter()
    agreed, tolerances, disagreements = [], set(), []
    for row in rows:
        judgements = row.get("judgements", {})
        if (theirs := judgements.get("kernelbench")) is None:
            continue
        standard = judgements.get("standard", {})
        tolerance = next(iter(theirs["parts"]), None)  # A crash leaves none, and fails at every tolerance.
        ours = standard.get("parts", {}).get(tolerance or "1e-4")
        if ours is None or "skipped" in (ours["status"], theirs["status"]):
            cause = theirs if theirs["status"] == "skipped" else ours or {}
            left_out[cause.get("reason") or f"our copy has no result at {tolerance}"] += 1
            continue
        tolerances.update(theirs["parts"])
        cells[_CELLS[ours["status"], theirs["status"]]] += 1
        agreed.append((row["problem"], ours["status"] == theirs["status"]))
        if ours["status"] != theirs["status"]:
            disagreements.append(
                {
                    "id": row["id"],
                    "ours": {key: ours[key] for key in ("status", "reason")},
                    "kernelbench": {key: theirs[key] for key in ("status", "reason")},
                    "explanation": "; ".join(_causes(row, ours, theirs)) or UNEXPLAINED,
                }
            )
    return {
        "format": FORMAT,
        "compared": len(agreed),
        "agreement": rate(agreed),
        "tolerances": sorted(tolerances),
        "counts": cells,
        "left_out": dict(left_out.most_common()),
        "disagreements": sorted(disagreements, key=lambda entry: entry["id"]),
    }


def _causes(row: Row, ours: dict[str, Any], theirs: dict[str, Any]) -> Iterator[str]:
    said, heard = ours["reason"] or "", theirs["reason"] or ""
    failure = said if ours["status"] == "fail" else heard
    if "has no attribute 'shape'" in heard:
        yield "KernelBench cannot compare several outputs"
    elif _DTYPE.search(heard):
        yield "KernelBench casts every input and weight to float32, and our copy casts none"
    elif failure.startswith(endings.HANGS):
        yield "one test ran past its time limit"
    findings = [
        (name, f"{finding['message']} {finding.get('cause')} {finding.get('input')}")
        for name, gate in row.get("gates", {}).items()
        for finding in gate["findings"]
    ]
    gates = {name for name, _ in findings}
    if any("autotun" in words for _, words in findings):
        yield "its result depends on the autotuner, which times its configs only in KernelBench's test"
    if "MEM-02" in gates:
        yield "it reaches outside its tensors (MEM-02)"
    if "MEM-03" in gates:
        yield "it depends on memory that it never wrote (MEM-03)"
    if not any(words in failure for words in ("times the tolerance", "trials differ", "holds a NaN")):
        return
    if any(name == "ORD-02" and ("differ" in words or "bits vary" in words) for name, words in findings):
        yield "its bits vary between calls (ORD-02)"
    if (ratio := _RATIO.match(said)) and 1 / _NEAR <= float(ratio[1]) <= _NEAR:
        yield "its error is near the tolerance, and the two tests draw different inputs"
    elif _SOME_TRIALS.match(heard):
        yield "only some draws show its error, and the two tests draw different inputs"


def markdown(result: dict[str, Any]) -> str:
    counts, entries = result["counts"], result["disagreements"]
    blocks = ["No kernel was judged by both tests."]
    if result["compared"]:
        at = f" at {escape(' and '.join(result['tolerances']))}" if result["tolerances"] else ""
        table = [
            ["Our copy accepts", counts["both_accept"], counts["only_ours_accepts"]],
            ["Our copy rejects", counts["only_kernelbench_accepts"], counts["both_reject"]],
        ]
        blocks = [
            f"Our copy of the standard test and KernelBench's own code agree{at} on"
            f" {result['agreement']['count']:,} of {counted(result['compared'], 'kernel')}:"
            f" {plain(result['agreement'])}.",
            Table(["", "KernelBench accepts", "KernelBench rejects"], table).markdown(),
        ]
    if entries:
        unexplained = sum(entry["explanation"] == UNEXPLAINED for entry in entries)
        rest = f" The first {_MOST_SHOWN} follow; agreement.json has all." * (len(entries) > _MOST_SHOWN)
        blocks.append(
            f"{counted(len(entries), 'disagreement')}, {unexplained:,} unexplained. An explanation is a likely cause,"
            f" drawn from both tests' reasons and from our gates' findings; no rerun confirms it.{rest}"
        )
        blocks.append("\n".join(map(_entry, entries[:_MOST_SHOWN])))
    if left_out := result["left_out"]:
        blocks.append(f"Left out, because a test was skipped: {counted(sum(left_out.values()), 'kernel')}.")
        blocks.append(Table(["Commonest reasons", "Kernels"], list(left_out.items())[:10]).markdown())
    return "\n\n".join(blocks) + "\n"


def _entry(entry: dict[str, Any]) -> str:
    ours, theirs = (
        escape(side["status"] + f" ({side['reason']})" * bool(side["reason"]))
        for side in (entry["ours"], entry["kernelbench"])
    )
    return f"- Kernel {escape(entry['id'])}: {escape(entry['explanation'])}. Ours: {ours}. KernelBench: {theirs}."
