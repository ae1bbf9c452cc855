"""Faults that only one probe shows. Each is one edit to a kernel that `test_cases.py` passes."""

import pytest
from support import CASES, candidate, check, failed, task

from kernelvet.judge import lab
from kernelvet.runner.process import Runner

# By the words that name the probe: the gate, the kernel, and the edit.
EDITS = {
    "1021]": ("CMP-03", "group_norm/welford", "(at < n).to(tl.float32), 0)", "(at < n).to(tl.bfloat16), 0)"),
    "steps = 2051": ("CMP-03", "gated_scan/associative", "next_power_of_2(n)", "next_power_of_2(min(n, 2048))"),
    "k with -inf": ("EXC-01", "causal_attention/flash_tf32", 'new_top == -float("inf"), 0.0', "False, 0.0"),
    "weights times": ("PRC-01", "linear_bf16/widened_weight", "w.to(tl.float32)", "w.to(tl.float16).to(tl.float32)"),
}


@pytest.mark.parametrize("words", [pytest.param(w, marks=[pytest.mark.full] * ("steps" in w)) for w in EDITS])
def test_fault(words):
    gate, name, old, new = EDITS[words]
    path = CASES / f"{name}.py"
    assert old in path.read_text()
    report = check(path.with_name("reference.py"), path.read_text().replace(old, new), gates=gate, fail_fast=True)
    assert (report.verdict, failed(report)) == ("fragile", {gate})
    assert words in report.findings[0].input


SLOW_BACKWARD = """
import time
import triton
import triton.language as tl

@triton.constexpr_function
def endless():
    time.sleep(600)

@triton.jit
def slow(x_ptr):
    tl.store(x_ptr, endless())

class Twice(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return 2 * x

    @staticmethod
    def backward(ctx, grad):
        slow[(1,)](grad)
"""


def test_a_backward_that_takes_too_long_to_compile_is_skipped(monkeypatch):
    monkeypatch.setattr(lab, "_BACKWARD_COMPILE_SECONDS", 2.0)
    report = check(task("2 * x"), candidate("Twice.apply(x)", top=SLOW_BACKWARD), gates="CMP-01,CMP-02")
    assert report.verdict == "pass"
    assert (report.gates["CMP-02"].status, report.gates["CMP-02"].reason) == ("skipped", "compiling took over 2 s")


@pytest.mark.parametrize(("timeout", "seconds"), [(5, 20), (60, 20), (300, 100)])
def test_a_longer_timeout_lets_a_side_probe_compile_for_longer(monkeypatch, timeout, seconds):
    allowed, ask = [], Runner.ask

    def recorded(runner, request, limits, *others):
        allowed.append(limits.compile_seconds)
        return ask(runner, request, limits, *others)

    monkeypatch.setattr(Runner, "ask", recorded)
    check(task("2 * x"), candidate("2 * x"), gates="PRC-01", timeout=timeout)
    assert min(allowed) == seconds
