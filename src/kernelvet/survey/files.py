"""From the paths that were given to the files to survey."""

from __future__ import annotations

import os
import re
from collections.abc import Iterable, Iterator

from kernelvet.errors import UsageError


def task_files(paths: Iterable[str]) -> dict[str, bool]:
    """Each file once, and whether it was named rather than found in a folder."""
    files: dict[str, bool] = {}
    spelling: dict[str, str] = {}
    for path in paths:
        named = not os.path.isdir(path)
        found = [path] if named else sorted(_python_files(path), key=_by_number)
        if not found:
            raise UsageError(f"the folder {path} holds no .py file")
        for file in found:
            first = spelling.setdefault(os.path.realpath(file), file)
            files[first] = named or files.get(first, False)
    return files


def _python_files(folder: str) -> Iterator[str]:
    unreadable: list[OSError] = []
    for parent, folders, names in os.walk(folder, onerror=unreadable.append):
        folders[:] = [name for name in folders if not name.startswith(".")]
        yield from (os.path.join(parent, n) for n in names if n.lower().endswith(".py") and not n.startswith("."))
    yield from (error.filename for error in unreadable)  # Each gets its own error when it is read.


def _by_number(path: str) -> list[str | int]:
    """`9.py` comes before `10.py`."""
    return [int(part) if index % 2 else part for index, part in enumerate(re.split(r"([0-9]+)", path))]
