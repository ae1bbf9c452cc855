"""The settings of one check."""

from __future__ import annotations

from dataclasses import dataclass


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
