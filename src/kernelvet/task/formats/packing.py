"""Another format's files as one Python source, which a runner, a stored counterexample and its script all take."""

from __future__ import annotations

import os
import pprint
from importlib import resources
from pathlib import Path
from typing import Any

from kernelvet.errors import UsageError
from kernelvet.source import MAX_BYTES, Source

SCHEMA = 1
PACKED = "KERNELVET_PACKED"
MOST_FILES = 64


def pack(name: str, role: str, packed: dict[str, Any]) -> Source:
    """`packed` is what `harness` reads. The source defines `Model` or `ModelNew`, by its role."""
    literal = pprint.pformat({"schema": SCHEMA, **packed}, width=120, sort_dicts=False)
    code = (
        f"{resources.files(__package__).joinpath('harness.py').read_text('utf-8')}\n\n"
        f"{PACKED} = {literal}\n"
        f"MODULE = unpack({PACKED}, traceless={role == 'reference'})\n"
        f"{'Model' if role == 'reference' else 'ModelNew'} = {packed['format']}(MODULE, {PACKED})\n"
    )
    if len(code.encode(errors="replace")) > MAX_BYTES:
        raise UsageError(f"the {role} {name} and its files come to more than the limit of {MAX_BYTES // 2**20} MiB")
    return Source(name, code)


def real_paths(*paths: str | os.PathLike[str] | None) -> tuple[str, ...]:
    """Those that are there to be withheld. A pipe has no path, and was emptied when it was read."""
    found = (Path(path).resolve() for path in paths if path)
    return tuple(str(path) for path in found if path.is_file() or path.is_dir())
