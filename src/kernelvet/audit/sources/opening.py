"""Telling what kind of source a user has named."""

from __future__ import annotations

import os
import re
from collections.abc import Mapping
from pathlib import Path

from kernelvet.audit.sources.columns import open_table
from kernelvet.audit.sources.fields import FIELDS
from kernelvet.audit.sources.hub import hub_table
from kernelvet.audit.sources.kernelbench import KERNEL_FILE, open_runs
from kernelvet.audit.sources.pairs import REFERENCE, open_pairs
from kernelvet.audit.sources.presets import PRESETS
from kernelvet.audit.sources.source import Source
from kernelvet.audit.sources.tables import SAMPLE_FILE, file_table, sample_table
from kernelvet.audit.sources.tree import folders
from kernelvet.errors import UsageError

_KINDS = {  # A folder is of the first kind whose files it holds.
    "runs": KERNEL_FILE,
    "pairs": re.compile(re.escape(REFERENCE)),
    "samples": re.compile(re.escape(SAMPLE_FILE)),
    "parquet": re.compile(r".*\.parquet"),
    "jsonl": re.compile(r".*\.(?:jsonl|ndjson)(?:\.gz)?"),
}
_HUB_ID = re.compile(r"\w[\w-]*/\w[\w.-]*", re.ASCII)
_FILE_SUFFIXES = (".jsonl", ".ndjson", ".json", ".gz", ".parquet", ".csv", ".py")


def open_source(
    given: str,
    *,
    preset: str | None = None,
    columns: Mapping[str, str] | None = None,
    references: Path | None = None,
    entry: str | None = None,
) -> Source:
    """Open a folder, a table or a Hugging Face id. None of its code is run.

    Args:
        preset: One of `PRESETS`. By default it is told from the columns.
        columns: For some of an item's fields, the column that holds it.
        references: KernelBench's problems, for kernels that come without them.
        entry: Every candidate's class, whatever the source says.

    Raises:
        UsageError: The source or an argument is wrong as a whole. A single bad row becomes a `BadItem`.
    """
    preset = preset.strip().lower() if preset else None
    columns = {field.strip().lower(): column.strip() for field, column in (columns or {}).items()}
    if preset and preset not in PRESETS:
        raise UsageError(f"there is no preset {preset!r}; the presets are {', '.join(PRESETS)}")
    if unknown := [field for field in columns if field not in FIELDS]:
        raise UsageError(f"there is no field {unknown[0]!r} to map a column to; the fields are {', '.join(FIELDS)}")
    if entry is not None and not entry.isidentifier():
        raise UsageError(f"--entry {entry!r} is not the name of a class, such as ModelNew")

    path = Path(given)
    if os.path.isfile(given):
        table = file_table({"": path})
    elif os.path.isdir(given):
        kind = _kind(path)
        if kind in ("runs", "pairs") and (preset or columns):
            raise UsageError(f"{given} is a folder of Python files; presets and columns are for tables")
        if kind == "runs":
            return open_runs(path, references, entry)
        if kind == "pairs":
            if references:
                raise UsageError(f"{given} holds its own references; drop --references")
            return open_pairs(path, entry)
        table = sample_table(path) if kind == "samples" else file_table(_shards(path, kind))
    elif os.path.exists(given):
        raise UsageError(f"{given} is a pipe or a device; a source is read more than once, so save it to a file")
    elif _HUB_ID.fullmatch(given) and not given.lower().endswith(_FILE_SUFFIXES) and not os.path.isdir(path.parent):
        table = hub_table(given)
    else:
        raise UsageError(f"{given} does not exist; a source is a folder, a JSONL or Parquet file, or a Hugging Face id")
    return open_table(given, table, preset, columns, references, entry)


def _kind(root: Path) -> str:
    found: set[str] = set()
    for _, names in folders(root):
        found.update(kind for kind, file in _KINDS.items() if any(file.fullmatch(name.lower()) for name in names))
    if not found:
        raise UsageError(
            f"{root} holds no kernels: no {REFERENCE} with candidates beside it, no KernelBench run "
            f"(level_1_problem_1_sample_0_kernel.py), no {SAMPLE_FILE}, and no .parquet or .jsonl file"
        )
    return next(kind for kind in _KINDS if kind in found)


def _shards(root: Path, kind: str) -> dict[str, Path]:
    paths = (folder / name for folder, names in folders(root) for name in names if _KINDS[kind].fullmatch(name.lower()))
    return {f"{path.relative_to(root).as_posix()}/": path for path in paths}
