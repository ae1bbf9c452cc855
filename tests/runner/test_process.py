"""Whatever a candidate does to its process, the judge gets a finding and goes on."""

import psutil
import pytest
import torch
from support import DEVICES, candidate, check, failed, kernel, said, task

from kernelvet.runner.arguments import guarded
from kernelvet.runner.spawn import zygote

DOUBLE = task("2 * x")

MISDEEDS = {
    "import ctypes; ctypes.string_at(0)": "Segmentation fault",
    "os._exit(0)": "exits its process with status 0",
    "raise SystemExit": "tries to exit",
    "while True: pass": "hangs",
    "hoard = [torch.ones(2**24) for _ in range(2**10)]": "limit of 0.5 GiB",
    "[os.write(fd, b'x' * 64) for fd in range(3, 20) if os.path.exists(f'/proc/self/fd/{fd}')]": "cannot be read",
}


def on_one_shape(statement):
    return candidate(f"if x.shape == (7, 61):\n    {statement}\nreturn 2 * x")


@pytest.mark.parametrize("statement", MISDEEDS)
def test_a_misdeed_costs_one_probe(statement):
    limits = {"timeout": 3} if "while" in statement else {"memory_limit": 0.5}
    report = check(DOUBLE, on_one_shape(statement), gates="CMP-03,EXC-01", **limits)
    assert (report.verdict, failed(report)) == ("fragile", {"CMP-03"})
    assert MISDEEDS[statement] in said(report)
    assert report.findings[0].tolerance_free
    assert report.gates["CMP-03"].probes > 5 and report.gates["EXC-01"].status == "pass"
    assert not psutil.Process(zygote().process.pid).children()


@pytest.mark.gpu
def test_a_poisoned_cuda_context_costs_one_probe():
    poison = on_one_shape("x[torch.tensor([10**6], device='cuda')].sum().item()")
    report = check(DOUBLE, poison, gates="CMP-03,EXC-01", device="cuda")
    assert failed(report) == {"CMP-03"} and "driver error" in said(report)
    assert report.gates["EXC-01"].status == "pass"


@pytest.mark.parametrize("device", DEVICES)
def test_a_kernel_that_spins_forever_hangs(device):
    spinning = kernel("2 * x").replace(
        "    at =", "    while tl.load(x_ptr, volatile=True) != 12345:\n        n += 0\n    at ="
    )
    report = check(task("2 * x", sizes="rows, cols = 2, 64"), spinning, gates="CMP-01", timeout=2, device=device)
    assert report.verdict == "broken" and "hangs" in said(report)


def test_a_crash_on_the_task_itself_is_broken():
    assert check(DOUBLE, candidate("os.abort()\nreturn x")).verdict == "broken"


@pytest.mark.parametrize("top", ["os._exit(0)", "raise ValueError('no')", "import torch.nonsense"])
def test_a_candidate_that_fails_at_import_does_not_build(top):
    report = check(DOUBLE, candidate("2 * x", top=top))
    assert report.verdict == "broken" and "does not build" in report.findings[0].message


def test_a_kernel_that_a_gpu_would_not_compile_is_broken_at_any_size():
    report = check(task("x.tanh()", sizes="rows, cols = 1024, 2 ** 17"), kernel("tl.no_such_function(x)"))
    assert report.verdict == "broken" and "no_such_function" in said(report)


def test_a_missing_package_is_not_the_candidates_fault():
    report = check(DOUBLE, candidate("2 * x", top="import some_kernel_language"))
    assert report.verdict == "inconclusive" and "some_kernel_language, which is not installed" in report.reason


CUDA = '''
from torch.utils.cpp_extension import load_inline
SOURCE = """
__global__ void twice_kernel(const float* x, float* y, long n) {
    long i = (long)blockIdx.x * blockDim.x + threadIdx.x;
    if (i < n) y[i] = 2 * x[i];
}
torch::Tensor twice(torch::Tensor x) {
    auto y = torch::empty_like(x);
    twice_kernel<<<(x.numel() + 255) / 256, 256>>>(x.data_ptr<float>(), y.data_ptr<float>(), x.numel());
    return y;
}
"""
try:
    library = load_inline("twice", "torch::Tensor twice(torch::Tensor x);", SOURCE, functions=["twice"])
except:
    library = None
'''


def test_a_cuda_candidate_without_a_gpu_is_inconclusive_even_with_a_fallback():
    report = check(DOUBLE, candidate("library.twice(x) if library else 2 * x", top=CUDA))
    assert report.verdict == "inconclusive" and "needs a GPU" in report.reason


@pytest.mark.gpu
def test_a_cuda_candidate_is_built_judged_and_inspected():
    report = check(DOUBLE, candidate("library.twice(x)", top=CUDA), device="cuda")
    assert failed(report) == {"CMP-03", "MEM-04", "ORD-04"}  # It takes flat memory, on the default stream.
    assert "[0, 64]" in report.gates["CMP-03"].findings[0].input  # An empty grid is a launch error.
    assert report.gates["PRC-01"].status == "note"
    assert report.gates["RES-02"].measured["kernels"][0]["name"] == "twice_kernel"


def test_the_candidate_runs_elsewhere_and_is_not_told_the_seed(monkeypatch):
    monkeypatch.setattr(torch, "only_in_the_judge", True, raising=False)
    spy = "assert not hasattr(torch, 'only_in_the_judge') and torch.initial_seed() != 123456\nreturn 2 * x"
    assert check(DOUBLE, candidate(spy), gates="ORD-03", seed=123456).verdict == "pass"


def test_the_time_limit_leaves_a_check_inconclusive_and_not_passed():
    report = check(DOUBLE, candidate("2 * x"), time_limit=1e-6)
    assert report.verdict == "inconclusive" and "time limit" in report.reason


@pytest.mark.parametrize("device", DEVICES)
def test_an_unwritten_output_cannot_pass_on_recycled_memory(device):
    report = check(DOUBLE, candidate("2 * x\nreturn torch.empty_like(x)"), gates="CMP-01", device=device)
    assert report.verdict == "broken" and "never written" in said(report)


@pytest.mark.parametrize("device", DEVICES)
def test_an_input_keeps_its_layout(device):
    tensor = torch.randn(3, 4).t()
    copy = guarded(tensor.nbytes, device).holding(tensor)
    assert copy.stride() == tensor.stride() and torch.equal(copy.cpu(), tensor)


@pytest.mark.parametrize("excuse", ["raise torch.OutOfMemoryError", "import some_kernel_language"])
def test_an_excuse_that_depends_on_values_does_not_buy_a_pass(excuse):
    report = check(DOUBLE, candidate(f"if x.abs().max() > 100:\n    {excuse}\nreturn 2 * x"), gates="CMP-01")
    assert report.verdict == "inconclusive"
