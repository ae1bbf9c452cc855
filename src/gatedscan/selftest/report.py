"""Checks and times every member, and gathers what we need to know of the machine."""

import importlib.metadata
import os
import platform
import subprocess
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch

from gatedscan.selftest import process
from gatedscan.selftest.case import MEMBERS, SWEPT, Case

FORMAT = 1
_SHAPES = ((128, 128), (128, 64), (64, 64))  # V, and the scan's share of it
_MAX_PROCESSES = 9


def obstacle(device: str) -> str | None:
    """Why the native kernels cannot be tried here, if they cannot."""
    if not torch.cuda.is_available():
        return "a CUDA GPU, and torch finds none"
    from gatedscan.native import plan

    call = Case("linear_attn", device=device).call([1], 1, 1)
    return plan.refusal(call.x, call.settings)


def gather(device: str, time_limit: float, show: Callable[[dict[str, Any]], None]) -> dict[str, Any]:
    """`show` gets each row as it is ready. A member is timed only if it has passed."""
    from gatedscan.selftest import trials

    def rows(trial: str, cases: list[Case], processes: int) -> list[dict[str, Any]]:
        found = []
        with ThreadPoolExecutor(processes) as pool:
            for case, result in zip(cases, pool.map(lambda case: process.run(trial, case, time_limit), cases)):
                found.append({"member": case.member, "V": case.values, "scan_block": case.scan_block, **result})
                show(found[-1])
        return found

    cases = [Case(member, *shape, device) for member in MEMBERS for shape in _SHAPES]
    cases = [case for case in cases if case.member not in SWEPT or case.scan_block == case.values]  # They take all V.
    checks = rows("check", cases, min(os.cpu_count() or 1, _MAX_PROCESSES))
    failed = {row["member"] for row in checks if row["fault"]}
    plain = Case("", device=device, state=None, cu_seqlens=None, d_final=False)
    times = rows("time", [plain._replace(member=member) for member in MEMBERS if member not in failed], 1)
    return {
        "format": FORMAT,
        "passed": not any(row["fault"] for row in checks + times),
        "machine": _machine(device),
        "tolerance": trials.TOLERANCE,
        "checks": checks,
        "timed": trials.TIMED,
        "times": times,
    }


def _machine(device: str) -> dict[str, Any]:
    import triton

    gpu = torch.cuda.get_device_properties(device)
    return {
        "gpu": gpu.name,
        "capability": f"{gpu.major}.{gpu.minor}",
        "multiprocessors": gpu.multi_processor_count,
        "driver": _driver(),
        "cuda": torch.version.cuda,
        "torch": str(torch.__version__),
        "triton": triton.__version__,
        "python": platform.python_version(),
        "gatedscan": installed_version(),
    }


def _driver() -> str:
    command = ["nvidia-smi", "--query-gpu=driver_version", "--format=csv,noheader"]
    try:
        return subprocess.run(command, capture_output=True, text=True, timeout=30, check=True).stdout.split("\n")[0]
    except (OSError, subprocess.SubprocessError):
        return "unknown"


def installed_version() -> str:
    try:
        return importlib.metadata.version("kernelvet")  # the distribution that holds both packages
    except importlib.metadata.PackageNotFoundError:
        return "not installed"
