"""KernelBench's problem files, and the `runs/` folder that its scripts write."""

from __future__ import annotations

import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from kernelvet.audit.item import BadItem, Item
from kernelvet.audit.sources.fields import BadRow, file_text, make_item
from kernelvet.audit.sources.source import Source
from kernelvet.audit.sources.tree import folders, named
from kernelvet.errors import UsageError, one_line

KERNEL_FILE = re.compile(r"(level_(\d+)_problem_(\d+)_sample_(\d+))_kernel\.py", re.IGNORECASE)

_LEVEL = re.compile(r"level_?(\d+)", re.IGNORECASE)
PROBLEM_FILE = re.compile(r"(\d+)_.*\.py", re.IGNORECASE)


def problem_name(level: int, number: int) -> str:
    return f"l{level}_p{number}"


class Problems:
    """From a checkout, from its `KernelBench` folder, or from one level's folder."""

    def __init__(self, folder: Path | None) -> None:
        if folder is None:
            raise UsageError(
                "these kernels come without their references: pass --references with the KernelBench checkout "
                "that they were written for"
            )
        self.folder = folder
        self.files: dict[tuple[int, int], Path] = {}
        for place in (folder.resolve(), *sorted(folder.glob("*")), *sorted(folder.glob("KernelBench/*"))):
            if level := _LEVEL.fullmatch(place.name):
                for path in sorted(place.glob("*")):
                    if number := PROBLEM_FILE.fullmatch(path.name):
                        self.files.setdefault((int(level[1]), int(number[1])), path)
        if not self.files:
            fault = "holds no problem files" if folder.exists() else "does not exist"
            raise UsageError(
                f"--references {folder} {fault}; it takes a KernelBench checkout, with files such as level1/19_ReLU.py"
            )

    def fields(self, level: int, number: int) -> dict[str, Any]:
        if (level, number) not in self.files:
            raise BadRow(f"{self.folder} has no problem {number} of level {level}")
        return {"problem": problem_name(level, number), "reference": file_text(self.files[level, number], "reference")}


def open_runs(given: Path, references: Path | None, entry: str | None) -> Source:
    root, problems = given.resolve(), Problems(references)

    def read() -> Iterator[Item | BadItem]:
        for name, path, problem, judged in _kernels(root):
            try:
                fields = {"candidate": file_text(path, "candidate"), "entry": entry, **judged}
                yield make_item(name, fields | problems.fields(*problem))
            except BadRow as error:
                yield BadItem(name, str(error))

    if not any(problem in problems.files for _, _, problem, _ in _kernels(root)):
        raise UsageError(f"--references {references} has none of the problems in {given}; is it another level?")
    return Source(read, sum(1 for _ in _kernels(root)))


def _kernels(root: Path) -> Iterator[tuple[str, Path, tuple[int, int], dict[str, Any]]]:
    for folder, names in folders(root):
        kernels = [match for name in names if (match := KERNEL_FILE.fullmatch(name))]
        results = named(names, "eval_results.json")
        # Its keys name no level, so it says nothing certain about a run with several.
        one_level = len({int(match[2]) for match in kernels}) == 1
        verdicts = _verdicts(folder / results) if results and one_level else {}
        run = root.name if folder == root else folder.relative_to(root).as_posix()
        for match in sorted(kernels, key=lambda match: [int(number) for number in match.groups()[1:]]):
            level, number, sample = map(int, match.groups()[1:])
            yield f"{run}/{match[1]}", folder / match[0], (level, number), verdicts.get((number, sample), {})


def _verdicts(path: Path) -> dict[tuple[int, int], dict[str, Any]]:
    """A problem has a list of samples or, in KernelBench's first release, just one."""
    try:
        return {
            (int(number), int(sample.get("sample_id", 0))): {
                "accepted": sample["correctness"],
                "runtime": sample.get("runtime"),
            }
            for number, samples in json.loads(path.read_bytes()).items()
            for sample in (samples if isinstance(samples, list) else [samples])
        }
    except (OSError, ValueError, LookupError, TypeError, AttributeError, RecursionError) as error:
        raise UsageError(
            f"{path} cannot be read as KernelBench's results ({one_line(error)}); mend it, or move it away"
        ) from None
