"""KernelBench's own test, from an installed copy, unchanged."""

from __future__ import annotations

import importlib
import os
import re
import sys
import types
from collections.abc import Callable
from typing import Any
from unittest import mock

import torch
import triton.testing

from kernelvet.errors import one_line
from kernelvet.runner.profiles.bench import Bench, Inapplicable, Outcome, Raised
from kernelvet.runner.signals import CannotJudge
from kernelvet.tensors import flag

_TRIALS = 5
_CLIENTS = {"openai": "OpenAI", "litellm": "completion"}  # They take seconds to import, and the test calls neither.
_TRITON = re.compile(r"^\s*(?:import|from)\s.*\btriton\b", re.MULTILINE)


def run(bench: Bench) -> list[Outcome]:
    if bench.device != "cuda":
        raise CannotJudge("KernelBench's test needs a GPU")
    return consult(bench)


def consult(bench: Bench) -> list[Outcome]:
    with mock.patch.dict(os.environ), flag(torch._tensor_str, "PRINT_OPTS", type(torch._tensor_str.PRINT_OPTS)()):
        with bench.kernels.compiling():
            theirs = _installed()
        tolerance = theirs.get_tolerance_for_precision(torch.float32)
        part = f"{tolerance:.0e}".replace("e-0", "e-")
        try:
            with flag(bench.kernels, "timer", _briefly):
                return [(part, *_read(_evaluate(theirs, bench), bench))]
        except Inapplicable as cause:
            return [(part, "skipped", str(cause))]
        except Raised as cause:
            return [(part, "broken", str(cause))]


def _installed() -> Any:
    absent = [name for name in _CLIENTS if name not in sys.modules]
    for name in absent:
        sys.modules[name] = types.ModuleType(name)
        setattr(sys.modules[name], _CLIENTS[name], None)
    try:
        theirs = importlib.import_module("kernelbench.eval")
    except Exception as error:
        if isinstance(error, ModuleNotFoundError) and error.name == "kernelbench":
            raise CannotJudge("KernelBench is not installed") from None
        raise CannotJudge(f"KernelBench cannot be imported: {one_line(error)}") from None
    finally:
        for name in absent:
            del sys.modules[name]
    if not hasattr(theirs, "get_tolerance_for_precision"):
        raise CannotJudge("this KernelBench is too old: it does not state its tolerance")
    return theirs


def _briefly(call: Callable[[], None], quantiles: Any) -> Any:
    return triton.testing.do_bench(call, warmup=1, rep=2, quantiles=quantiles)


def _evaluate(theirs: Any, bench: Bench) -> Any:
    with bench.reference():
        plain = list(bench.task["get_init_inputs"]())
        if len(plain) == 2 and isinstance(plain[1], dict):
            raise TypeError("KernelBench passes no keyword arguments to a constructor")
    code = bench.code
    if getattr(bench.module, "ModelNew", None) is not bench.build:
        # It goes last, because Triton's cache knows a kernel by its line number too.
        code += f"\nModelNew = {next(name for name, value in vars(bench.module).items() if value is bench.build)}\n"
    with bench.candidate():
        return theirs.eval_kernel_against_ref(
            bench.request["reference"],
            code,
            num_correct_trials=_TRIALS,
            measure_performance=False,
            device=torch.device("cuda", 0),
            backend="triton" if _TRITON.search(code) else "cuda",
            precision=torch.float32,
        )


def _read(result: Any, bench: Bench) -> tuple[str, str]:
    if result is None:
        return "skipped", "KernelBench gives no result, and asks for another try"
    if result.correctness:
        return "pass", ""
    notes = result.metadata
    if (error := notes.get("compilation_error", notes.get("runtime_error"))) is not None:
        words = bench.describe(error if isinstance(error, BaseException) else RuntimeError(error))
        if isinstance(error, BaseException):  # An error in the candidate's call is kept as text.
            return "broken", f"before the candidate is called: {words}"
        return "broken", words.replace("RuntimeError", notes.get("runtime_error_name", "error").rpartition(".")[2], 1)
    if differences := notes.get("max_difference"):
        return "fail", f"{len(differences)} of {_TRIALS} trials differ, by up to {max(map(float, differences)):.3g}"
    return "broken", str(notes.get("correctness_issue", "KernelBench gives no reason"))
