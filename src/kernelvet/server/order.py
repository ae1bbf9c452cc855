"""An accepted task. Its fields are stored, so a change to them is a new `store.FORMAT`."""

from __future__ import annotations

import json
from dataclasses import dataclass
from typing import Literal

from kernelvet.audit.item import digest


@dataclass(frozen=True, kw_only=True)
class Order:
    id: str
    reference: str
    candidate: str
    entry: str  # the reference's class; the candidate's adds "New"
    time: bool | Literal["compiled"]
    allow_torch: bool
    timeout: float

    @property
    def fingerprint(self) -> str:
        """The same for orders that ask the same question."""
        return digest(json.dumps([self.reference, self.candidate, self.entry, self.time, self.allow_torch]))
