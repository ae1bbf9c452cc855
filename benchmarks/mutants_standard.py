"""KernelBench's test of a candidate: the task's own inputs, five trials, allclose at 1e-2.

Without a GPU the kernels are interpreted as forgivingly as a GPU runs them: a stray write is lost, and a stray read
and fresh memory hold zeros. A candidate that passes is also compiled for sm_90.
"""

from __future__ import annotations

import contextlib
import os
import runpy
import signal
from pathlib import Path
from typing import Any

import numpy as np
import torch
import triton
from triton.compiler.errors import CompilationError

from kernelvet.hardware import DEFAULT_ARCH, SHARED_MEMORY
from kernelvet.runner import cpu
from kernelvet.runner.cpu.memory import Memory
from kernelvet.tensors import UNINITIALISED, Watcher, call_like_a_gpu, map_tensors, op_name, tensors_in

OUTCOMES = ("passes", "fails", "raises", "does not compile")
_TRIALS = 5
_SECONDS = 120
_WORK = 10**10


class _ZeroedMemory(Watcher):
    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = call_like_a_gpu(func, args, kwargs or {})
        return result.zero_() if op_name(func) in UNINITIALISED else result


def standard_test(reference: Path, candidate: Path, device: str) -> str:
    """One of `OUTCOMES`, or "crashes" or "hangs". The candidate runs in a fork."""
    if device == "cpu":
        cpu.preload()
    if not (pid := os.fork()):
        outcome = "raises"
        try:
            signal.signal(signal.SIGALRM, signal.SIG_DFL)
            signal.alarm(_SECONDS)
            torch.set_num_threads(1)
            outcome = _interpreted(reference, candidate) if device == "cpu" else _trials(reference, candidate, device)
        except (CompilationError, triton.OutOfResources):
            outcome = "does not compile"
        finally:
            os._exit(OUTCOMES.index(outcome))
    code = os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
    return OUTCOMES[code] if code >= 0 else "hangs" if code == -signal.SIGALRM else "crashes"


def _interpreted(reference: Path, candidate: Path) -> str:
    Memory.unreadable = staticmethod(lambda count, stored: np.zeros(count, stored))
    interpreter = cpu.install(DEFAULT_ARCH, SHARED_MEMORY[DEFAULT_ARCH], contextlib.nullcontext)
    with cpu.pretend_cuda(DEFAULT_ARCH), _ZeroedMemory():
        interpreter.begin(_WORK, compile=False)
        if (outcome := _trials(reference, candidate, "cpu")) != "passes":
            return outcome
        interpreter.begin(_WORK, compile=True)
        try:
            return _trials(reference, candidate, "cpu", 1)
        except Exception:
            return "does not compile"


def _trials(reference: Path, candidate: Path, device: str, count: int = _TRIALS) -> str:
    task, models = runpy.run_path(str(reference)), []
    for build in (task["Model"], runpy.run_path(str(candidate))["ModelNew"]):
        torch.manual_seed(42)
        models.append(build(*task["get_init_inputs"]()).to(device))
    for trial in range(count):
        torch.manual_seed(trial)
        inputs = task["get_inputs"]()
        with torch.no_grad():
            owed, got = (tensors_in(model(*map_tensors(lambda t: t.to(device, copy=True), inputs))) for model in models)
        for right, given in zip(owed, got, strict=True):
            if right.shape != given.shape or not torch.allclose(right, given, atol=1e-2, rtol=1e-2):
                return "fails"
    return "passes"
