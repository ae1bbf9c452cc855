"""The rules, by subject. Each module's `check` yields faults that are certain if the code in question ever runs."""

from __future__ import annotations

from typing import NamedTuple

from kernelvet.ptx.syntax import Instruction


class Fault(NamedTuple):
    rule: str
    at: Instruction
    message: str
