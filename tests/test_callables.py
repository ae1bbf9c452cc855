import random
import subprocess
import sys

import pytest
import torch
import torch.nn.functional as F
import triton
import triton.language as tl
from support import DEVICES, check, failed, said

import kernelvet


@triton.autotune([triton.Config({"BLOCK": 64}), triton.Config({"BLOCK": 128})], key=["n"])
@triton.jit
def scale_kernel(x_ptr, y_ptr, factor, n, BLOCK: tl.constexpr):
    at = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    tl.store(y_ptr + at, tl.load(x_ptr + at, mask=at < n) * factor, mask=at < n)


def scale(x, factor):
    x = x.contiguous()
    y = torch.empty_like(x)
    scale_kernel[lambda meta: (triton.cdiv(x.numel(), meta["BLOCK"]),)](x, y, factor, x.numel())
    return y


def scale_whole_blocks(x, factor):
    x = x.contiguous()
    y = torch.zeros_like(x)
    scale_kernel[lambda meta: (x.numel() // meta["BLOCK"],)](x, y, factor, x.numel())
    return y


@pytest.mark.parametrize("device", DEVICES)
def test_functions_with_example_inputs(device):
    inputs = [torch.rand(8, 64), 2.5]
    report = check(lambda x, factor: x * factor, scale, inputs=inputs, device=device)
    assert (report.verdict, report.coverage) == ("pass", 1)
    report = check(lambda x, factor: x * factor, scale_whole_blocks, inputs=inputs, device=device)
    assert (report.verdict, failed(report)) == ("fragile", {"CMP-03"})


def test_integer_examples_stay_valid_as_sizes_change():
    inputs = [torch.randn(16, 10), torch.arange(16) % 10]
    report = check(F.cross_entropy, lambda x, y: F.nll_loss(x.log_softmax(1), y), inputs=inputs, gates="CMP-03")
    assert report.verdict == "pass" and report.gates["CMP-03"].probes > 5


def test_an_input_function_keeps_its_structure():
    def inputs():
        return [torch.randn(16, 16).triu()]

    assert check(torch.neg, lambda x: -x.triu(), inputs=inputs, gates="CMP").verdict == "pass"
    assert check(torch.neg, lambda x: -x.triu(), inputs=inputs(), gates="CMP").verdict == "broken"


def test_modules_get_the_references_weights_and_are_left_untouched():
    reference, other = torch.nn.Linear(32, 8), torch.nn.Linear(32, 8)
    before = [parameter.clone() for parameter in (*reference.parameters(), *other.parameters())]
    report = check(reference, other, inputs=[torch.randn(4, 32)], train=True)
    assert report.verdict == "pass" and report.gates["CMP-02"].probes and "by name" in said(report)
    assert all(map(torch.equal, before, (*reference.parameters(), *other.parameters())))


class Cached(torch.nn.Module):
    def __init__(self, linear):
        super().__init__()
        self.weight = linear.weight
        self.transposed = linear.weight.detach().t().contiguous()

    def forward(self, x):
        return x @ self.transposed.to(x)


def test_a_built_module_that_goes_stale_is_at_most_fragile():
    reference = torch.nn.Linear(32, 8, bias=False)
    assert check(reference, Cached(reference), inputs=[torch.randn(4, 32)], gates="CMP-04").verdict == "fragile"


def test_a_script_can_check_its_own_kernel(tmp_path):
    script = tmp_path / "script.py"
    script.write_text(
        "import torch, triton, triton.language as tl, kernelvet\n"
        "@triton.jit\ndef negate(x, y):\n    tl.store(y + tl.program_id(0), -tl.load(x + tl.program_id(0)))\n"
        "def run(x):\n    y = torch.empty_like(x)\n    negate[(x.numel(),)](x, y)\n    return y\n"
        "print(kernelvet.check(torch.neg, run, [torch.randn(32)], gates='CMP-01', device='cpu').verdict)\n"
    )
    assert subprocess.run([sys.executable, script], capture_output=True, text=True, check=True).stdout == "pass\n"


def test_the_callers_random_state_is_left_alone():
    inputs = [torch.randn(4)]
    before = torch.get_rng_state(), random.getstate()
    check(torch.neg, torch.neg, inputs=inputs, gates="ORD-03")
    assert torch.equal(before[0], torch.get_rng_state()) and before[1] == random.getstate()


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ({}, "needs inputs"),
        ({"inputs": [1], "device": "tpu"}, "device is 'tpu'"),
        ({"inputs": [1], "timeout": 0}, "timeout is 0"),
        ({"inputs": [1], "arch": "sm_12"}, "use one of sm_80"),
    ],
)
def test_misuse_names_the_argument(arguments, words):
    with pytest.raises(kernelvet.UsageError, match=words):
        kernelvet.check(torch.neg, torch.neg, **arguments)


def test_a_triton_kernel_in_the_references_place_is_named():
    with pytest.raises(kernelvet.UnusableReference, match=r"reference scale launches a Triton kernel.*swapped"):
        kernelvet.check(scale, torch.mul, [torch.rand(8, 64), 2.5])
