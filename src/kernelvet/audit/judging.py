"""One kernel's row: our verdict, and the other judgements in the same runner while its kernels are compiled."""

from __future__ import annotations

import functools
import shlex
from pathlib import Path
from typing import Any

import torch

from kernelvet import checking
from kernelvet.audit import profiles
from kernelvet.audit.item import Item, Settings, kept_as
from kernelvet.audit.row import Row, error_row, identity
from kernelvet.errors import KernelvetError
from kernelvet.examine import examine
from kernelvet.gates import GATES
from kernelvet.judge.memo import BUDGET
from kernelvet.judge.options import Options
from kernelvet.judge.reference import undisturbed
from kernelvet.judge.runners import Runners
from kernelvet.runner.process import Limits
from kernelvet.task.candidate import Candidate
from kernelvet.task.kernelbench import KernelBenchTask
from kernelvet.task.source import Source, extract_code

_HOST_GIB = 16.0
_COMPILE_SECONDS = 600.0


class Crowded(Exception):
    """Device memory ran out while other kernels were being judged. Judge this one again, alone."""


def prepare_worker(memory: int) -> None:
    """Call once in a worker. It may keep about `memory` bytes of the oracle's results for a task's next kernel."""
    BUDGET.on_host, BUDGET.on_device, BUDGET.tasks = max(BUDGET.on_host, memory // 16), 2**26, 1


def is_current(row: Row, item: Item, settings: Settings) -> bool:
    """Whether a stored row needs no more work."""
    if row.get("sha256") != item.hashes:
        return False
    return "error" in row or not (_stale_gates(row, settings) or _stale_profiles(row, settings))


def _stale_gates(row: Row, settings: Settings) -> list[str]:
    stored = row["gates"]
    return [
        name
        for name in settings.gates
        if name not in stored
        or stored[name]["version"] != GATES[name].version
        or stored[name]["reason"] == "not selected"
    ]


def _stale_profiles(row: Row, settings: Settings) -> list[str]:
    stored = row["judgements"]
    wanted = ("standard", *settings.profiles)
    return [name for name in wanted if stored.get(name, {}).get("version") != profiles.VERSIONS[name]]


def judge(item: Item, settings: Settings, earlier: Row | None = None, alone: bool = False) -> Row:
    """With `earlier`, this kernel's stored row, only what has changed since is repeated.

    Raises:
        Crowded: Never if `alone`.
    """
    hashes = item.hashes
    names = item.paths or (kept_as(hashes["reference"]), kept_as(hashes["candidate"]))
    paths = [Path(path).resolve() for path in item.paths] if item.paths else [None, None]
    options = Options(
        settings.device,
        settings.seed,
        settings.gates,
        None,
        False,
        False,
        False,
        settings.allow_torch,
        settings.timeout,
        settings.kernel_limit,
        _HOST_GIB,
        settings.sandbox,
    )
    candidate = Candidate(names[1], Source(names[1], extract_code(item.candidate, item.entry), paths[1]), item.entry)
    flags = ["--device", settings.device, "--seed", str(settings.seed), *["--allow-torch"] * settings.allow_torch]
    flags += ["--entry", item.entry] * (item.entry != "ModelNew")
    try:
        with checking.judging:
            with undisturbed("cpu"):
                task = KernelBenchTask(Source(names[0], extract_code(item.reference, "Model"), paths[0]))
            with Runners(task, candidate, options) as runners:
                report = examine(
                    task,
                    candidate,
                    options,
                    lambda step, words: None,
                    lambda gate: shlex.join(["kernelvet", "check", *names, *flags, "--gates", gate]),
                    runners,
                )
                limits = Limits(settings.timeout, _COMPILE_SECONDS, int(_HOST_GIB * 2**30))
                judgements = {
                    name: profiles.judge(name, runners.usual, task.source.code, limits)
                    for name in ("standard", *settings.profiles)
                }
    except KernelvetError as error:
        return error_row(item, str(error))
    about: dict[str, Any] = {"operation": "other", "language": "triton", "hardware": _hardware(settings.device)}
    return identity(item) | about | {"degenerate": False} | report.to_dict() | {"judgements": judgements}


@functools.cache
def _hardware(device: str) -> str:
    return torch.cuda.get_device_name() if device == "cuda" else "CPU"
