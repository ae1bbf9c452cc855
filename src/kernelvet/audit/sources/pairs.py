"""Folders that each hold a `reference.py` and one or more candidates."""

from __future__ import annotations

import re
from collections.abc import Iterator
from pathlib import Path

from kernelvet.audit.item import BadItem, Item
from kernelvet.audit.sources.fields import ENTRY, BadRow, file_text, make_item
from kernelvet.audit.sources.source import Source
from kernelvet.audit.sources.tree import folders, named
from kernelvet.errors import UsageError

REFERENCE = "reference.py"


def open_pairs(given: Path, entry: str | None) -> Source:
    root, entry = given.resolve(), entry or ENTRY

    def read() -> Iterator[Item | BadItem]:
        for name, reference, candidate in _pairs(root, entry):
            if not (reference and candidate):
                yield BadItem(name, f"its folder has no {_candidates(entry) if reference else REFERENCE}")
                continue
            try:
                texts = {"reference": file_text(reference, "reference"), "candidate": file_text(candidate, "candidate")}
                yield make_item(name, texts | {"entry": entry}, (str(reference), str(candidate)))
            except BadRow as error:
                yield BadItem(name, str(error))

    if not any(reference and candidate for _, reference, candidate in _pairs(root, entry)):
        raise UsageError(f"no {REFERENCE} in {given} has a {_candidates(entry)} beside it")
    return Source(read, sum(1 for _ in _pairs(root, entry)))


def _candidates(entry: str) -> str:
    return f"candidate*.py or file that defines {entry}"


def _pairs(root: Path, entry: str) -> Iterator[tuple[str, Path | None, Path | None]]:
    for folder, names in folders(root):
        where = folder.relative_to(root)
        found = named(names, REFERENCE)
        reference = folder / found if found else None
        others = [folder / name for name in names if name.lower().endswith(".py") and name != found]
        candidates = [path for path in others if path.name.lower().startswith("candidate") or _defines(path, entry)]
        if reference and not candidates:
            yield where.as_posix(), reference, None
        for path in candidates:
            the_one = where.name and path.name.lower() == "candidate.py"
            yield (where if the_one else where / path.stem).as_posix(), reference, path


def _defines(path: Path, entry: str) -> bool:
    """Tells a candidate from a helper module without parsing it: a candidate with a syntax error is still one."""
    try:
        code = file_text(path, "candidate")
    except BadRow:
        return True  # to be recorded as a bad row
    return bool(re.search(rf"\b(?:class|def)\s+{entry}\b|^{entry}\s*=", code, re.MULTILINE))
