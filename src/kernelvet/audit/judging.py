"""One kernel's row: our verdict, and the other judgements in the same runner while its kernels are compiled."""

from __future__ import annotations

import functools
import json
import re
import shlex
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from kernelvet.audit import kinds, profiles
from kernelvet.audit.item import TIMINGS, Item, Settings, kept_as
from kernelvet.audit.outcomes import findings
from kernelvet.audit.row import Row, error_row, identity
from kernelvet.checking import judging
from kernelvet.errors import KernelvetError
from kernelvet.examine import DEGENERATE, NOTHING_JUDGED, examine
from kernelvet.gates import GATES
from kernelvet.judge.memo import BUDGET
from kernelvet.judge.options import Options
from kernelvet.judge.process_state import undisturbed
from kernelvet.judge.reference import reference_for
from kernelvet.judge.room import CROWDED
from kernelvet.judge.runners import Runners
from kernelvet.report.model import verdict_for
from kernelvet.runner import endings
from kernelvet.runner.process import Limits
from kernelvet.source import Source, extract_code
from kernelvet.task.candidate import Candidate
from kernelvet.task.kernelbench import KernelBenchTask

_HOST_GIB = 16.0
_COMPILE_SECONDS = 600.0
_DEVICE_ELEMENTS = 2**26
_TIMED = ("pass", "fragile")
_MILDEST_FIRST = ("pass", "fragile", "broken")
_SHORT_OF_MEMORY = re.compile(rf"(device|oracle|judge) ran out of memory|{CROWDED}|^out of memory")


class Crowded(Exception):
    """Device memory or time ran out while other kernels were being judged. Judge this one again, alone."""


def prepare_worker(memory: int) -> None:
    """Call once in a worker. It may keep about `memory` bytes of the oracle's results for a task's next kernel."""
    BUDGET.on_host, BUDGET.on_device, BUDGET.tasks = max(BUDGET.on_host, memory // 16), _DEVICE_ELEMENTS, 1


def is_current(row: Row, item: Item, settings: Settings) -> bool:
    """Whether a stored row needs no more work."""
    if row.get("sha256") != item.hashes or "error" in row:  # The cause may have been the machine's.
        return False
    return not (_stale_gates(row, settings) or _stale_profiles(row["judgements"], settings) or _untimed(row, settings))


def _untimed(row: Row, settings: Settings) -> bool:
    return row["verdict"] in _TIMED and TIMINGS.index(row.get("time", False)) < TIMINGS.index(settings.time)


def _stale_gates(row: Row | None, settings: Settings) -> tuple[str, ...]:
    stored = row["gates"] if row else {}
    versions = {name: gate["version"] for name, gate in stored.items() if gate["reason"] != "not selected"}
    return tuple(name for name in settings.gates if versions.get(name) != GATES[name].version)


def _stale_profiles(stored: dict[str, Any], settings: Settings) -> list[str]:
    wanted = ("standard", *settings.profiles)
    return [name for name in wanted if stored.get(name, {}).get("version") != profiles.VERSIONS[name]]


def judge(item: Item, settings: Settings, earlier: Row | None = None, alone: bool = False) -> Row:
    """With `earlier`, this kernel's stored row, only what has changed since is repeated.

    Raises:
        Crowded: Never if `alone`.
        RuntimeError: The reference has left this process unable to use the GPU.
    """
    try:
        with judging:
            row = _Bench(item, settings).row(earlier)
    except KernelvetError as error:
        row = error_row(item, str(error))
    if settings.device == "cuda" and not alone and _hangs(row) - _hangs(earlier or {}):
        raise Crowded  # A slow kernel gets only its share of the GPU's time.
    return watch_for_crowding(row, settings, alone)


def _hangs(row: Row) -> set[tuple[str, str]]:
    """The gates and the other judgements that failed the kernel for giving no result in time, with their words."""
    said = [(finding["gate"], finding["message"]) for finding in findings(row)] if "gates" in row else []
    said += [(name, other["reason"]) for name, other in row.get("judgements", {}).items() if other["status"] == "fail"]
    return {(name, words) for name, words in said if f"{endings.HANGS}: " in (words or "")}


def watch_for_crowding(row: Row, settings: Settings, alone: bool) -> Row:
    """The row, unless a neighbour may be why memory ran out."""
    if settings.device == "cuda":
        torch.cuda.synchronize()
        if not alone and "out of memory" in row.get("error", "") + json.dumps(row.get("judgements", {})):
            raise Crowded
        if not alone and _SHORT_OF_MEMORY.search(json.dumps([row.get("reason"), row.get("gates")])):
            raise Crowded
    return row


class _Bench:
    def __init__(self, item: Item, settings: Settings) -> None:
        self.item, self.settings = item, settings
        self.names = item.paths or tuple(map(kept_as, item.hashes.values()))
        theirs, ours = (Path(path).resolve() for path in item.paths) if item.paths else (None, None)
        with undisturbed("cpu"):
            self.task = KernelBenchTask(Source(self.names[0], extract_code(item.reference, "Model"), theirs))
        source = Source(self.names[1], extract_code(item.candidate, item.entry), ours)
        self.candidate = Candidate(source.name, source, item.entry)
        self.options = Options(
            device=settings.device,
            seed=settings.seed,
            gates=settings.gates,
            arch=None,
            train=False,
            strict=False,
            fail_fast=False,
            allow_torch=settings.allow_torch,
            timeout=settings.timeout,
            time_limit=settings.kernel_limit,
            memory_limit=_HOST_GIB,
            sandbox=settings.sandbox,
        )

    def row(self, earlier: Row | None) -> Row:
        self.judgements = dict(earlier["judgements"] if earlier else {})
        self.hung_earlier = any(name in GATES for name, _ in _hangs(earlier or {}))
        with Runners(self.task, self.candidate, self.options) as runners:
            row = self._amended(earlier, runners) if earlier else None
            row = row or self._whole(runners)
            self._other_judgements(runners)
        return row | {"judgements": self.judgements}

    def _other_judgements(self, runners: Runners) -> None:
        for name in _stale_profiles(self.judgements, self.settings):
            self.judgements[name] = self._profile(name, runners)

    def _check(self, gates: tuple[str, ...], runners: Runners, timed: bool = False) -> Row:
        options = replace(self.options, gates=gates, time=timed and self.settings.time)
        others = functools.partial(self._other_judgements, runners)
        return examine(self.task, self.candidate, options, lambda *_: None, self._replay, runners, others).to_dict()

    def _whole(self, runners: Runners) -> Row:
        report, device = self._check(self.settings.gates, runners, timed=True), self.settings.device
        with undisturbed(device):
            operation = kinds.operation(reference_for(self.task, self.settings.seed, device))
        about = {
            "operation": operation,
            "language": kinds.language(self.item.candidate),
            "hardware": torch.cuda.get_device_name() if device == "cuda" else "CPU",
            "degenerate": (report["reason"] or "").startswith(DEGENERATE),
        }
        return identity(self.item) | about | ({"time": self.settings.time} if self.settings.time else {}) | report

    def _amended(self, earlier: Row, runners: Runners) -> Row | None:
        """None if the gates that have not changed cannot settle the rest of the verdict."""
        if _untimed(earlier, self.settings):
            return None
        if not (stale := _stale_gates(earlier, self.settings)):
            return earlier
        if earlier["verdict"] == "inconclusive":
            return None
        report = self._check(self.settings.gates if any(GATES[n].reads_all for n in stale) else stale, runners)
        if report["reason"] and not report["reason"].startswith(NOTHING_JUDGED):
            return None
        fresh = {name: gate for name, gate in report["gates"].items() if name in stale or gate["status"] == "fail"}
        gates = earlier["gates"] | fresh
        verdict = verdict_for(finding["severity"] for gate in gates.values() for finding in gate["findings"])
        if _MILDEST_FIRST.index(verdict) < _MILDEST_FIRST.index(earlier["verdict"]):
            return None  # The failure may have hidden a doubt.
        if self.settings.time and (verdict in _TIMED) != (earlier["verdict"] in _TIMED):
            return None
        doubt = (earlier.get("doubt") or report["doubt"]) if verdict == "fragile" else None
        return earlier | {"gates": gates, "verdict": verdict, "doubt": doubt}

    def _profile(self, name: str, runners: Runners) -> dict[str, Any]:
        """Our probes spoil what a candidate writes, so a failure of the standard test is confirmed in a new runner."""
        limits = Limits(self.settings.timeout, _COMPILE_SECONDS, int(_HOST_GIB * 2**30))
        runner, code = runners.usual, self.task.source.code
        used = runner.running and not runner.hangs
        # The task's size is then the likelier cause than a hang: PyTorch's 16-bit operations crawl on a CPU.
        may_be_slow = self.settings.device == "cpu" and not (runner.hangs or self.hung_earlier)
        judgement = profiles.judge(name, runner, code, limits, may_be_slow)
        if name == "standard" and judgement["status"] == "fail" and used:
            runner.load(limits)
            judgement = profiles.judge(name, runner, code, limits, may_be_slow)
        return judgement

    def _replay(self, gate: str) -> str:
        settings, entry = self.settings, self.item.entry
        flags = ["--device", settings.device, "--seed", str(settings.seed), *["--allow-torch"] * settings.allow_torch]
        flags += ["--entry", entry] * (entry != "ModelNew")
        return shlex.join(["kernelvet", "check", *self.names, *flags, "--gates", gate])
