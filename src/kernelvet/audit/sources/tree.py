"""Walking a folder in the same order every time."""

from __future__ import annotations

import os
from collections.abc import Iterator
from pathlib import Path

from kernelvet.errors import UsageError


def folders(root: Path, above: tuple[Path, ...] = ()) -> Iterator[tuple[Path, list[str]]]:
    """Each folder with its files' names. Hidden names, audits' own folders and links that loop are left out."""
    real = root.resolve()
    if any(folder.is_relative_to(real) for folder in above):
        return
    files, children = [], []
    try:
        with os.scandir(root) as entries:
            for entry in entries:
                if entry.name.startswith((".", "__pycache__", "__MACOSX")):
                    continue
                if os.path.isdir(entry):
                    children.append(entry.name)
                elif os.path.isfile(entry) or not os.path.exists(entry):  # a broken link is a bad row; a pipe is none
                    files.append(entry.name)
    except OSError as error:
        raise UsageError(f"the folder {root} cannot be read: {error.strerror}") from None
    if "audit.json" in files:
        if above:
            return
        files = [name for name in files if not name.startswith("results.jsonl")]
    yield root, sorted(files)
    for name in sorted(children):
        yield from folders(root / name, (*above, real))


def named(names: list[str], wanted: str) -> str | None:
    """The name among `names`, in any letter case."""
    return wanted if wanted in names else next((name for name in names if name.lower() == wanted), None)
