"""A report in the fields of KernelBench's results."""

from __future__ import annotations

from typing import Any

from kernelvet.report.model import Duration, Report

UNTIMED = -1.0


def failure(error: str) -> dict[str, Any]:
    """For a kernel that has no report."""
    metadata = {"error": error}
    return {"compiled": False, "correctness": False, "metadata": metadata, "runtime": UNTIMED, "runtime_stats": {}}


def accepts(verdict: str, fail_on: str) -> bool:
    return verdict == "pass" or (verdict == "fragile" and fail_on == "broken")


def result(report: Report, fail_on: str, hardware: str, device: str) -> dict[str, Any]:
    """As in KernelBench, only a correct kernel has a runtime."""
    correct, timing = accepts(report.verdict, fail_on), report.timing
    failed = [name for name, gate in report.gates.items() if gate.status == "fail"]
    metadata = {"hardware": hardware, "device": device, "verdict": report.verdict, "failed_gates": failed}
    if report.verdict == "inconclusive":
        metadata["error"] = f"inconclusive: {report.reason}"
    elif not report.built:
        metadata["compilation_error"] = report.findings[0].message
    elif not correct:
        metadata["correctness_issue"] = report.feedback()
    elif timing and timing.reason:
        metadata["error_during_performance"] = timing.reason
    stats = statistics(timing.candidate if timing and correct else None, hardware, device)
    measured = {"runtime": stats.get("mean", UNTIMED), "runtime_stats": stats}
    return {"compiled": report.built, "correctness": correct, "metadata": metadata, **measured}


def statistics(duration: Duration | None, hardware: str, device: str) -> dict[str, Any]:
    """KernelBench reads `mean`. It holds the median of the rounds' means."""
    if duration is None:
        return {}
    spread = {"std": duration.std, "min": duration.min, "max": duration.max, "num_trials": duration.calls}
    return {"mean": duration.median, **spread, "hardware": hardware, "device": device}
