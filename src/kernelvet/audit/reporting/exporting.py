"""KernelBench's eval_results.json, for each of its runs that an audit holds."""

from __future__ import annotations

import json
import re
from collections import Counter, defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from kernelvet.audit.row import Row
from kernelvet.audit.sources.kernelbench import KERNEL_FILE
from kernelvet.errors import UsageError
from kernelvet.report import kernelbench as fields
from kernelvet.report.model import from_dict

FOLDER = "kernelbench"


class Export:
    def __init__(self, fail_on: str) -> None:
        self._fail_on = fail_on
        self._runs: dict[tuple[str, int], dict[tuple[int, int], tuple[dict[str, Any], Any]]] = defaultdict(dict)
        self._timed = False  # by the audit

    def add(self, row: Row) -> None:
        run, _, name = row["id"].rpartition("/")
        if not (match := KERNEL_FILE.fullmatch(f"{name}_kernel.py")):
            return
        level, problem, sample = map(int, match.groups()[1:])
        if "error" in row:
            result = fields.failure(row["error"])
        else:
            report = from_dict(row)
            result = fields.result(report, self._fail_on, row["hardware"], row["device"])
            self._timed |= bool(report.timing and report.timing.candidate)
        self._runs[run, level][problem, sample] = result, row.get("recorded", {}).get("runtime")

    def files(self) -> Iterator[tuple[Path, str]]:
        """The format names no level, so a run with several gets a folder for each."""
        levels, taken = Counter(run for run, _ in self._runs), set()
        for (run, level), kernels in self._runs.items():
            name = run + f"_level_{level}" * (levels[run] > 1)
            parts = (re.sub(r"^\.*$|[^\w .,+=@-]", "_", part)[:200] for part in name.split("/"))  # An id is any text.
            if (path := Path(FOLDER, *parts, "eval_results.json")) in taken:
                raise UsageError(f"two runs would both be written to {path}; rename one, and audit again")
            taken.add(path)
            results = defaultdict(list)
            for (problem, sample), (result, runtime) in sorted(kernels.items()):
                results[str(problem)].append({"sample_id": sample, **self._with_runtime(result, runtime)})
            yield path, json.dumps(results, indent=4) + "\n"

    def _with_runtime(self, result: dict[str, Any], recorded: float | None) -> dict[str, Any]:
        """An audit that timed nothing passes the source's times on."""
        if self._timed or not recorded or not result["correctness"]:
            return result
        metadata = result["metadata"] | {"timed_by": "source"}
        return result | {"metadata": metadata, "runtime": recorded, "runtime_stats": {"mean": recorded}}
