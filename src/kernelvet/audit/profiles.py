"""Judging a kernel by other people's rules."""

from __future__ import annotations

import functools
import weakref
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from kernelvet.audit.row import PAPER_GATES
from kernelvet.runner import endings
from kernelvet.runner.execution import Execution
from kernelvet.runner.process import Limits, Runner

VERSIONS = {"standard": 3, "paper": 2, "kernelbench": 1}

_Parts = dict[str, tuple[str, str]]  # each part's end and reason, as the runner names them

_FAILED = ("fail", "broken")
_WORK_A_SECOND = 10**9 // 6  # of the limit, so that the CPU interpreter gives up long before it seems to hang
_PROBES_WORTH = {"standard": 2, "paper": 2, "kernelbench": 5}  # KernelBench draws its inputs on the host.
_unloadable: weakref.WeakKeyDictionary[Runner, Execution] = weakref.WeakKeyDictionary()


def judge(name: str, runner: Runner, reference: str, limits: Limits, may_be_slow: bool = False) -> dict[str, Any]:
    """With `may_be_slow`, running out of time is no failure."""
    ask = functools.partial(_ask, runner, limits=limits, may_be_slow=may_be_slow)
    request = {"do": "profile", "name": name, "reference": reference, "budget": int(limits.seconds * _WORK_A_SECOND)}
    if name == "paper":
        parts, status, reason = _paper(ask, request)
    else:
        execution = ask(request | {"tune": True})
        whole = _ending(execution)
        if name == "kernelbench" and whole[1].startswith((endings.PAST_A_LIMIT, "asks for more memory")):
            whole = "skipped", f"KernelBench's test {whole[1]}"
        parts = {part: (end, why) for part, end, why in execution.outcomes}
        if name == "standard":
            parts = {part: parts.get(part, whole) for part in ("1e-2", "1e-4")}
        status, reason = next(iter(parts.values()), whole)
    return {
        "version": VERSIONS[name],
        **_stored(status, "" if status == "pass" else reason),
        "tolerance_free": status == "broken",
        "parts": {part: _stored(*outcome) for part, outcome in parts.items()},
    }


def _stored(end: str, why: str) -> dict[str, str | None]:
    return {"status": "fail" if end in _FAILED else "pass" if end == "pass" else "skipped", "reason": why or None}


def _ask(runner: Runner, request: dict[str, Any], limits: Limits, may_be_slow: bool) -> Execution:
    """A candidate that does not load has crashed, and is not built again to learn that twice."""
    if runner not in _unloadable and not runner.running and (loaded := runner.load(limits)).status != "ok":
        at_fault = loaded.status in ("raised", "crashed")
        _unloadable[runner] = Execution("crashed", f"does not build: {loaded.message}") if at_fault else loaded
    if runner in _unloadable:
        return _unloadable[runner]
    seconds = limits.seconds * (1 if runner.hangs else _PROBES_WORTH[request["name"]])
    execution = runner.ask(request, replace(limits, seconds=seconds), limits)
    if execution.message == endings.REFERENCE_FAULT:
        runner.load(limits)  # The device is of no more use to that process.
    if may_be_slow and execution.message.startswith(endings.HANGS):
        runner.hangs -= 1
        return Execution("unjudged", f"too slow for a CPU: no result within {seconds:g} s", too_slow=True)
    return execution


def _ending(execution: Execution) -> tuple[str, str]:
    """Of a request that gave no outcome. The tests catch the candidate's exceptions, so any other is ours."""
    if execution.status == "crashed":
        return "broken", execution.message
    if execution.status == "unjudged":
        return "skipped", execution.message
    return "skipped", f"a fault of kernelvet's, not of the kernel: {execution.message or 'no outcome'}"


def _paper(ask: Callable[[dict[str, Any]], Execution], request: dict[str, Any]) -> tuple[_Parts, str, str]:
    parts: _Parts = {}
    unrun, doubts = "", []
    for part in ("native", *PAPER_GATES):
        if unrun:
            parts[part] = "skipped", unrun
            continue
        execution = ask(request | {"part": part})
        parts[part] = _ending(execution)
        parts |= {name: (end, why) for name, end, why in execution.outcomes if name in (part, "aliasing")}
        end, why = parts[part]
        if end == "skipped" and (part == "native" or not (execution.outcomes or why == endings.REFERENCE_FAULT)):
            doubts.append(why)
        if execution.status == "crashed" or execution.too_slow or (part == "native" and end != "pass"):
            unrun = why if end == "skipped" else f"not run after the failure of {part}"
    parts.setdefault("aliasing", ("skipped", unrun) if unrun else ("pass", ""))
    failed = [part for part, (end, _) in parts.items() if end in _FAILED]
    if not failed:
        return parts, "skipped" if doubts else "pass", "; ".join(dict.fromkeys(doubts))
    status = "broken" if any(parts[part][0] == "broken" for part in failed) else "fail"
    reason = f"fails {', '.join(failed)} ({parts[failed[0]][1]})"
    return parts, status, reason + "".join(f"; not all was judged: {why}" for why in dict.fromkeys(doubts))
