"""How one server judges."""

from __future__ import annotations

import json
from dataclasses import astuple, dataclass, replace

from kernelvet._version import __version__
from kernelvet.audit.item import Settings, digest
from kernelvet.server.order import Order
from kernelvet.service.request import Request


@dataclass(frozen=True, kw_only=True)
class Policy:
    settings: Settings
    fragile_is_correct: bool = False
    fail_fast: bool = False
    brief: bool = False  # Replies leave the report out.

    @property
    def terms(self) -> str:
        """All that a reply depends on, but for its task and the seed."""
        return digest(json.dumps([__version__, astuple(replace(self, settings=replace(self.settings, seed=0)))]))

    def request(self, order: Order) -> Request:
        options = {
            "time": order.time,
            "allow_torch": order.allow_torch or self.settings.allow_torch,
            "fail_fast": self.fail_fast and ("broken" if self.fragile_is_correct else True),
        }
        return Request(
            id=order.id,
            problem=order.id,
            reference=order.reference,
            candidate=order.candidate,
            entry=order.entry + "New",
            reference_entry=order.entry,
            options=options,
            deadline=order.timeout,
        )
