"""`fast_p`: the share of kernels that are correct and more than p times as fast, before the contract and after it.

A broken kernel is never timed here, so "before" exists only by the source's own clock. Clocks are never mixed.
"""

from __future__ import annotations

import json
import math
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from kernelvet.audit.outcomes import APART, failures, standing
from kernelvet.audit.row import Row
from kernelvet.audit.sources.kernelbench import PROBLEM_FILE, problem_name
from kernelvet.audit.statistics import rate
from kernelvet.errors import UsageError, one_line
from kernelvet.source import read_text

THRESHOLDS = (0.0, 0.5, 0.8, 1.0, 1.5, 2.0)  # KernelBench's
STAGES = ("before", "not_broken", "without_mem05", "pass")  # A kernel at one is at those before it too.
CLOCKS = ("source", "eager", "compiled")


@dataclass(frozen=True, slots=True)
class _Kernel:
    problem: str
    stage: int
    rejected: bool
    speedups: tuple[float | None, ...]  # by each clock


class Speeds:
    def __init__(self, baseline: Path | None) -> None:
        self._baseline = {} if baseline is None else read_baseline(baseline)
        self._named = baseline
        self._kernels: list[_Kernel] = []
        self._runtimes = 0  # that the source recorded and the baseline has no match for

    def add(self, row: Row) -> None:
        """Rejected kernels count, as they do in KernelBench's figure."""
        if standing(row) not in ("rated", "rejected"):
            return
        recorded, timing = row.get("recorded", {}), row.get("timing") or {}
        runtime, baseline = recorded.get("runtime"), self._baseline.get(row["problem"])
        theirs = baseline / runtime if runtime and baseline else recorded.get("speedup")
        self._runtimes += bool(runtime and not theirs)
        ours = (timing[clock]["ratio"] if timing.get(clock) else None for clock in CLOCKS[1:])
        speedups = tuple(speedup and float(speedup) for speedup in (theirs, *ours))
        self._kernels.append(_Kernel(sys.intern(row["problem"]), _stage(row), row["accepted"] is False, speedups))

    def summary(self) -> dict[str, Any]:
        timed = [index for index in range(len(CLOCKS)) if any(kernel.speedups[index] for kernel in self._kernels)]
        if self._named and 0 not in timed:
            raise UsageError(f"--baseline {self._named} matches no kernel for which the source recorded a runtime")
        return {"clocks": {CLOCKS[index]: self._by_clock(index) for index in timed}, "lack_baseline": self._runtimes}

    def _by_clock(self, clock: int) -> dict[str, Any]:
        theirs, stages = CLOCKS[clock] == "source", {}
        for stage in range(0 if theirs else 1, len(STAGES)):
            kernels = [
                (one.problem, one.stage >= stage and not (theirs and one.rejected), one.speedups[clock])
                for one in self._kernels
            ]
            stages[STAGES[stage]] = {
                "untimed": sum(correct and not speedup for _, correct, speedup in kernels),
                "fast_p": {
                    str(p): rate((problem, correct and (speedup or 0) > p) for problem, correct, speedup in kernels)
                    for p in THRESHOLDS
                },
            }
        return stages


def _stage(row: Row) -> int:
    if row["verdict"] in ("broken", "inconclusive"):
        return 0
    failed = {finding["gate"] for finding in failures(row)}
    return 1 if failed - {APART} else 2 if failed else 3


def read_baseline(path: Path) -> dict[str, float]:
    """Each problem's milliseconds. KernelBench leaves null for a reference that it could not time."""
    try:
        means = {
            problem_name(int(level.lower().removeprefix("level")), int(number[1])): float(times["mean"])
            for level, problems in json.loads(read_text(path, "baseline")).items()
            for name, times in problems.items()
            if times and (number := PROBLEM_FILE.fullmatch(name))
        }
    except (ValueError, LookupError, TypeError, AttributeError, RecursionError) as error:
        raise UsageError(
            f"{path} is not a baseline of KernelBench's ({one_line(error)}); they are in its results/timing folder"
        ) from None
    return {problem: mean for problem, mean in means.items() if 0 < mean < math.inf}
