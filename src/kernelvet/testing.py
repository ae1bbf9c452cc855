"""For the tests of a kernel library."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, Literal

import kernelvet
from kernelvet.errors import UsageError
from kernelvet.report.model import Report

if TYPE_CHECKING:
    from kernelvet.checking import Code, Inputs

__all__ = ["assert_contract"]


def assert_contract(
    candidate: Code,
    reference: Code,
    inputs: Inputs | None = None,
    *,
    fail_on: Literal["fragile", "broken"] = "fragile",
    **options: Any,
) -> Report:
    """Fail the test unless the candidate passes. The candidate comes first, as in `torch.testing.assert_close`.

    Args:
        fail_on: The mildest verdict that fails. `inconclusive` always does, since nothing was shown.
        options: Those of `kernelvet.check`. The seed is 0 unless it is given, so that a test repeats.

    Raises:
        AssertionError: Its message is the report as the terminal shows it.
    """
    __tracebackhide__ = True
    if fail_on not in ("fragile", "broken"):
        raise UsageError(f"fail_on is {fail_on!r}; it must be 'fragile' or 'broken'")
    if options.get("fail_fast") and fail_on == "broken":
        options["fail_fast"] = "broken"
    report = kernelvet.check(reference, candidate, inputs, **{"seed": 0, **options})
    if report.verdict == "pass" or (report.verdict == "fragile" and fail_on == "broken"):
        return report
    cause = report.reason or "[{0.gate}] {0.message}".format(report.findings[0])
    raise AssertionError(f"{report.candidate} is {report.verdict}: {cause}\n\n{report}")
