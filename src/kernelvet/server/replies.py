"""A worker's row as KernelGYM's reply. `correctness` is null wherever nothing was judged."""

from __future__ import annotations

import json
from datetime import UTC, datetime
from typing import Any

from kernelvet.audit.row import Row
from kernelvet.errors import one_line
from kernelvet.report.feedback import clean
from kernelvet.report.model import Report, from_dict
from kernelvet.server.order import Order
from kernelvet.server.policy import Policy

Reply = dict[str, Any]

_MOST_REPORT_BYTES = 2**20
_NOT_TIMED = {"reference_runtime": -1.0, "kernel_runtime": -1.0, "speedup": 0.0}  # Its trainer fails on a null.


def timestamp(seconds: float) -> str:
    return datetime.fromtimestamp(seconds, UTC).isoformat(timespec="milliseconds").replace("+00:00", "Z")


def unjudged(message: str, code: str = "SYSTEM_ERROR", status: str = "failed") -> Reply:
    nothing = dict.fromkeys(("compiled", "correctness", "decoy_kernel", *_NOT_TIMED))
    return {"status": status, **nothing, "metadata": {}, "error_message": message, "error_code": code}


def from_row(row: Row, order: Order, policy: Policy) -> Reply:
    """A reference runs in the worker, so the row may be anything."""
    try:
        if len(json.dumps(row, allow_nan=False)) > _MOST_REPORT_BYTES:
            raise ValueError(f"it is larger than {_MOST_REPORT_BYTES:,} bytes")
        if row.get("timed_out"):
            return unjudged(row["error"], "TIMEOUT_ERROR", "timeout")
        if "error" in row:
            return unjudged(clean(row["error"]), "VALIDATION_ERROR" if row.get("refused") else "SYSTEM_ERROR")
        return _from_report(from_dict(row), order, policy)
    except (ValueError, TypeError, KeyError, AttributeError, IndexError, RecursionError) as error:
        return unjudged(f"the worker's report cannot be read: {one_line(error)}")


def _from_report(report: Report, order: Order, policy: Policy) -> Reply:
    metadata = {"verdict": report.verdict} | ({} if policy.brief else {"report": report.to_dict()})
    decoy = any(finding.gate == "INT-01" and finding.severity != "note" for finding in report.findings)
    excused = report.verdict == "fragile" and policy.fragile_is_correct and not decoy
    if report.verdict == "inconclusive" or (excused and _doubt(report)):
        cause = clean(f"inconclusive: {report.reason or _doubt(report)}", report)
        return unjudged(cause) | {"metadata": metadata}
    correct = report.verdict == "pass" or excused
    built = correct or report.built
    return {
        "status": "completed" if built else "failed",
        "compiled": built,
        "correctness": correct,
        "decoy_kernel": decoy,
        **(_times(report, order) if correct else _NOT_TIMED),
        "metadata": metadata,
        "error_message": None if correct else report.feedback(),
        "error_code": None if correct else "CORRECTNESS_ERROR" if built else "COMPILATION_ERROR",
    }


def _doubt(report: Report) -> str | None:
    """Why a fragile kernel is not known to be right on the task as given."""
    return report.doubt or next((said for said in report.remarks if said.startswith("Not run at full size")), None)


def _times(report: Report, order: Order) -> dict[str, float]:
    timing = report.timing
    speedup = timing and (timing.compiled if order.time == "compiled" else timing.eager)
    if not (timing and timing.candidate and speedup):
        return _NOT_TIMED
    return {
        "reference_runtime": speedup.baseline.median,
        "kernel_runtime": timing.candidate.median,
        "speedup": speedup.ratio,
    }
