"""Noticing early that nearly nothing passes the standard test, which points at the source's mapping or the machine."""

from __future__ import annotations

from kernelvet.audit.row import Row

LEAST_PROBLEMS, LEAST_KERNELS = 12, 24
_ENOUGH_PROBLEMS = 200
_LEAST_SHARE = 0.05  # of problems with a kernel that passes


class Wholesale:
    def __init__(self) -> None:
        self._passed: dict[str, bool] = {}
        self._kernels = 0
        self._reason = ""
        self._awaited: set[str] | None = None

    def see(self, row: Row) -> None:
        standard = row.get("judgements", {}).get("standard", {})
        counts = "error" in row or standard.get("status") in ("pass", "fail")
        if not counts or "problem" not in row or row.get("accepted") is False:
            return
        passed = standard.get("status") == "pass"
        if len(self._passed) >= _ENOUGH_PROBLEMS * (1 + passed):  # Passes are slower, so they have longer to come.
            return
        self._passed[row["problem"]] = passed or self._passed.get(row["problem"], False)
        self._kernels += 1
        if not passed:
            self._reason = f"{row['id']}: {row.get('error') or standard.get('reason')}"

    def certain(self, under_way: set[str]) -> bool:
        """Failures finish first, so the kernels that were under way when the warning arose are waited for."""
        if not self.warning:
            self._awaited = None
            return False
        self._awaited = under_way if self._awaited is None else self._awaited & under_way
        return not self._awaited

    @property
    def warning(self) -> str | None:
        problems, good = len(self._passed), sum(self._passed.values())
        if problems < LEAST_PROBLEMS or self._kernels < LEAST_KERNELS or good >= _LEAST_SHARE * problems:
            return None
        return (
            f"No kernel passed the standard test in {problems - good} of the first {problems} problems "
            f"({self._kernels} kernels). The last was {self._reason}"
        )
