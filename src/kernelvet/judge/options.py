"""The settings of one check."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True)
class Options:
    device: str
    seed: int
    gates: tuple[str, ...]
    arch: int | None
    train: bool
    strict: bool
    fail_fast: bool
    allow_torch: bool
    timeout: float
    time_limit: float
    memory_limit: float  # GiB
    sandbox: bool = True
    sanitize: bool = False
    save: Path | None = None
    shrink: float = 0.0  # seconds
