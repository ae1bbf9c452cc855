"""The settings of one check."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path
from typing import Literal


@dataclass(frozen=True)
class Options:
    device: str
    seed: int
    gates: tuple[str, ...]
    arch: int | None
    train: bool
    strict: bool
    fail_fast: bool | Literal["broken"]
    allow_torch: bool
    timeout: float
    time_limit: float
    memory_limit: float  # GiB
    sandbox: bool = True
    sanitize: bool = False
    save: Path | None = None
    shrink: float = 0.0  # seconds
    time: bool | Literal["compiled"] = False

    def stops_at(self, severity: str) -> bool:
        """Whether a finding of this severity ends the check."""
        return severity == "broken" if self.fail_fast == "broken" else bool(self.fail_fast) and severity != "note"
