"""One check, as a worker is asked for it."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

from kernelvet.audit.item import Item

JUDGING = "kernelvet.service.judging"


@dataclass(frozen=True)
class Request(Item):
    options: dict[str, Any] = field(default_factory=dict)  # for `kernelvet.check`, over the service's settings
    deadline: float | None = None  # seconds after which the worker that took it is ended; waiting does not count
    reference_entry: str = "Model"  # the class that the reference defines
