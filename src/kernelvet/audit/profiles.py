"""Judging a kernel by other people's rules."""

from __future__ import annotations

from typing import Any

from kernelvet.runner.process import Limits, Runner

VERSIONS = {"standard": 1, "paper": 1, "kernelbench": 1}


def judge(name: str, runner: Runner, reference: str, limits: Limits) -> dict[str, Any]:
    return {"version": VERSIONS[name], "status": "skipped", "reason": "not built", "tolerance_free": False, "parts": {}}
