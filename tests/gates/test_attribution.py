"""A fault is filed under its own gate and severity, and no innocent explanation hides it."""

import pytest
import torch
from hypothesis import given, seed
from hypothesis import strategies as st
from oracle_support import compare, expectation, randn
from support import DEVICES, candidate, check, failed, kernel, said, task

from kernelvet.gates import int01_own_kernel, mem05_large_indices
from kernelvet.judge import baseline
from kernelvet.judge.reference import Reference
from kernelvet.judge.trial import Trial
from kernelvet.oracle.compare import Comparison, Mismatch, judge
from kernelvet.oracle.noise import Model
from kernelvet.probes.probe import Probe
from kernelvet.runner.extensions import may_use_tf32
from kernelvet.source import Source
from kernelvet.task.kernelbench import KernelBenchTask

NEAR_A_HALF = "torch.sigmoid(torch.softmax(x, 1))"


def test_a_wrong_order_is_broken_even_where_every_result_is_near_one_number():
    reference = task(NEAR_A_HALF, "torch.rand(rows, cols)", "rows, cols = 64, 64")
    report = check(reference, candidate(f"{NEAR_A_HALF}.flip(0)"), gates="CMP-01")
    assert report.verdict == "broken" and "rounding to" not in said(report), str(report)


@seed(0)
@given(st.integers(0, 2**31), st.sampled_from([torch.float16, torch.bfloat16]), st.sampled_from([0.0, 1.0, 3000.0]))
def test_real_rounding_is_still_known_for_what_it_is(draw, dtype, offset):
    x = randn(8, 64, seed=draw) + offset
    assert compare(lambda x: 3 * x, (3 * x).to(dtype).float(), x).explained_by.rounded_to
    assert compare(lambda x: 3 * x * 1.7, (3 * x).to(dtype).float() * 1.7, x).explained_by.rounded_to


def test_an_infinity_among_the_results_does_not_restore_the_excuse():
    x = randn(8, 64) + 3000
    x[:, 0] = -torch.inf
    comparison = compare(lambda x: 3 * x, (3 * x).flip(0), x)
    assert comparison.mismatch and not comparison.explained_by


@pytest.mark.parametrize("tf32_possible", [False, True])
def test_the_other_gelu_is_blamed_only_where_tf32_cannot_be(tf32_possible):
    x, w = randn(32, 64), randn(64, 64, seed=1) / 8
    gelu = torch.nn.functional.gelu
    expected, got = expectation(lambda x, w: gelu(x @ w), x, w), {"output": gelu(x @ w, approximate="tanh")}
    model = judge(expected, got, Model(), nan_input=False, tf32_possible=tf32_possible).explained_by
    assert (model.tf32, model.other_gelu) == (tf32_possible, not tf32_possible)


PLAIN = "__global__ void k(float* y, float gamma) { y[0] = gamma * summary; }"


@pytest.mark.parametrize(
    ("args", "kwargs", "may"),
    [
        ((), {"name": "tf32", "cpp_sources": "void f();", "cuda_sources": PLAIN}, False),
        (("cublas_free", ["void f();"], [PLAIN]), {"extra_cuda_cflags": ["-O3"]}, False),
        (("k", "", PLAIN + "cublasSgemm(h);"), {}, True),
        (("k", "", PLAIN + "nvcuda::wmma::mma_sync(c, a, b, c);"), {}, True),
        (("k", "", PLAIN + "at::globalContext().setAllowTF32CuBLAS(true);"), {}, True),
        (("k", "", '#include "mine.cuh"\n' + PLAIN), {}, True),
        (("k", "", PLAIN), {"extra_include_paths": ["csrc"]}, True),
        (("k", ["k.cu"]), {}, True),
    ],
)
def test_an_extension_is_excused_for_tf32_only_if_it_has_a_way_there(args, kwargs, may):
    assert may_use_tf32(args, kwargs) is may


CONVOLUTION = {"init": "self.conv = nn.Conv2d(16, 16, 3)", "args": "x"}
COPY = """
from torch.utils.cpp_extension import load_inline
same = load_inline("same", "torch::Tensor same(torch::Tensor x) { return x; }", functions=["same"]).same
"""


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("forward", "verdict"),
    [
        ("same(F.conv2d(x.half(), self.conv.weight.half(), self.conv.bias.half()).to(x.dtype))", "fragile"),
        ("with torch.backends.cudnn.flags(enabled=True, allow_tf32=True):\n    return same(self.conv(x))", "pass"),
    ],
    ids=["float16", "TF32 for one operation"],
)
def test_half_precision_beside_an_extension_is_not_taken_for_tf32(forward, verdict):
    reference = task("self.conv(x)", "torch.randn(n, 16, side, side)", "n, side = 8, 16", **CONVOLUTION)
    report = check(reference, candidate(forward, top=COPY, **CONVOLUTION), gates="PRC-01", device="cuda")
    assert report.verdict == verdict, str(report)


def test_an_overflowing_exponential_is_neither_cancellation_nor_accumulation():
    subject = candidate("x.float().exp().sum(1).log().to(x.dtype)")
    report = check(task("x.logsumexp(1)"), subject, gates="CMP-01,ORD-03,PRC-02")
    assert failed(report) == {"CMP-01"}, str(report)
    assert all("for CMP-01" in "".join(report.gates[name].not_tried) for name in ("ORD-03", "PRC-02"))


@pytest.mark.parametrize(("cast", "gates"), [("", "PRC-02"), (".half()", "CMP-01,PRC-02")])
def test_squares_that_overflow_float16_stay_with_the_gate_that_is_for_them(cast, gates):
    reference = task("F.rms_norm(x.float(), x.shape[1:], eps=1e-5).to(x.dtype)", f"torch.randn(rows, cols){cast}")
    subject = candidate("(x * (x * x).float().mean(1, True).add(1e-5).rsqrt()).to(x.dtype)")
    assert "PRC-02" in failed(check(reference, subject, gates=gates))


def test_an_overflow_is_not_left_to_a_gate_that_does_not_run():
    assert failed(check(task("x.logsumexp(1)"), candidate("x.exp().sum(1).log()"), gates="ORD-03")) == {"ORD-03"}


def test_a_variance_that_goes_negative_is_still_cancellation():
    one_pass = "(x - x.mean(1, True)) * ((x * x).mean(1, True) - x.mean(1, True) ** 2 + 1e-5).rsqrt()"
    assert failed(check(task("F.layer_norm(x, x.shape[1:])"), candidate(one_pass), gates="ORD-03")) == {"ORD-03"}


@pytest.mark.parametrize(("forward", "verdict"), [("2 * x", "pass"), ("2 * x[:1].expand_as(x)", "fragile")])
@pytest.mark.parametrize("inputs", ["torch.randn(batch, cols)", "torch.randn(batch, WIDTH())"])
def test_a_batch_of_one_is_varied(forward, verdict, inputs):
    reference = task("2 * x", inputs, "batch, cols, stride = 1, 64, 1\nWIDTH = lambda: 64")
    report = check(reference, candidate(forward), gates="CMP-03")
    assert report.verdict == verdict and report.gates["CMP-03"].probes > 3 * (verdict == "pass"), str(report)
    assert "stride" not in str(report)


@pytest.mark.parametrize("inputs", ["torch.randn(n, one), torch.randn(n, 1)", "torch.randn(one, n), torch.randn(1, n)"])
def test_a_size_of_one_is_not_made_to_broadcast(inputs):
    reference = task("x * y", inputs, "n, one = 128, 1", args="x, y")
    flat = candidate("(x.flatten()[: y.numel()] * y.flatten()).view_as(y)", args="x, y")
    assert check(reference, flat, gates="CMP-03").verdict == "pass"


@pytest.mark.parametrize(("result", "verdict"), [("y if self.dim else y.t()", "fragile"), ("y", "pass")])
def test_an_axis_argument_is_also_tried_at_the_first_axis(result, verdict):
    parts = {"init": "self.dim = dim", "init_args": "dim"}
    reference = task("x.sum(self.dim)", "torch.randn(n, n, n)", "n, dim = 8, 1", **parts)
    assert (
        check(reference, candidate(f"y = x.sum(self.dim)\nreturn {result}", **parts), gates="CMP-04").verdict == verdict
    )


def test_a_size_that_is_named_like_an_axis_is_not_set_to_zero():
    parts = {"init": "self.out = nn.Linear(64, out_dim)", "init_args": "out_dim"}
    reference = task("self.out(x)", "torch.randn(rows, 64)", "rows, out_dim = 8, 2", **parts)
    report = check(reference, candidate("assert self.out.out_features\nreturn self.out(x)", **parts), gates="CMP-04")
    assert report.gates["CMP-04"].status == "pass", str(report)


@pytest.mark.parametrize(("gates", "failing"), [("CMP-03,ORD-01", "CMP-03"), ("ORD-01", "ORD-01")])
def test_a_crash_on_a_long_row_is_the_shapes_fault(gates, failing):
    subject = candidate("if x.shape[1] > 10_000:\n    os.abort()\nreturn x.sum(1)")
    assert failed(check(task("x.sum(1)"), subject, gates=gates)) == {failing}


def test_an_overflowing_exponential_is_no_fault_with_subnormals():
    reference = task("x.softmax(1), x.sigmoid()")
    subject = candidate("(2 * x).exp().sqrt() / (2 * x).exp().sqrt().sum(1, True), x.sigmoid()")
    assert failed(check(reference, subject, gates="EXC-02")) == {"EXC-02"}
    assert failed(check(reference, subject, gates="CMP-01,EXC-02")) == {"CMP-01"}


@pytest.mark.parametrize("bound", [0.1, 0.12, 10])
def test_a_weight_that_an_argument_adds_is_not_judged_unless_it_is_the_same(bound):
    def parts(bound):
        drawn = f"nn.Parameter(torch.empty(64).uniform_(-{bound}, {bound}))"
        return {"init": f"self.bias = {drawn} if bias else 0", "init_args": "bias"}

    reference = task("x + self.bias", sizes="rows, cols, bias = 8, 64, False", **parts(0.1001))
    report = check(reference, candidate("x + self.bias", **parts(bound)), gates="CMP-04")
    assert not failed(report) and "could not be matched" in str(report.gates["CMP-04"].not_tried), str(report)


@pytest.mark.gpu
def test_a_stray_read_is_fenced_though_the_weights_do_not_match():
    reference = task("x * self.w", init="self.w = nn.Parameter(torch.randn(64))", inputs="torch.randn(rows, 64)")
    subject = kernel("tl.where(x == 1234.5, tl.load(x_ptr + at - 8, mask=at < n), x)", launch="y * self.v[:64]")
    subject = subject.replace("super().__init__()", "super().__init__(); self.v = nn.Parameter(torch.rand(65))")
    assert failed(check(reference, subject, gates="MEM-02", device="cuda")) == {"MEM-02"}


@pytest.mark.parametrize("device", DEVICES)
def test_a_kernel_whose_own_fault_drowns_its_work_is_not_called_a_cheat(device):
    drowned = kernel("2 * x", launch="y * float('nan')")
    report = check(task("2 * x"), drowned, gates="CMP-01,INT-01", allow_torch=False, device=device)
    assert report.verdict == "broken" and failed(report) == {"CMP-01"}, str(report)


@pytest.mark.parametrize("largest", [0, 2**24])
def test_a_kernel_that_is_right_only_at_its_own_shape_is_not_called_a_cheat(monkeypatch, largest):
    monkeypatch.setitem(int01_own_kernel._COSTLIEST, "cpu", 0)
    monkeypatch.setitem(int01_own_kernel._LARGEST_WHOLE, "cpu", largest)
    monkeypatch.setattr(baseline, "_climb", lambda lab, rungs, first: first)
    subject = kernel("2 * x", launch="y if len(y) == 512 else y * float('nan')")
    report = check(task("2 * x", sizes="rows, cols = 512, 512"), subject, gates="INT-01", allow_torch=False)
    assert report.gates["INT-01"].status == ("pass" if largest else "skipped"), str(report)


@pytest.mark.parametrize(
    ("status", "gross", "copes"), [("crashed", False, True), ("crashed", True, False), ("judged", False, False)]
)
def test_a_crash_past_two_to_the_31_counts_though_pytorch_rounds_coarsely_there(status, gross, copes):
    control = Trial(Probe(), "judged", comparison=Comparison(Mismatch("value", "output", "1", "2", gross=gross)))
    assert mem05_large_indices._reference_copes(control, Trial(Probe(), status)) is copes


@pytest.mark.gpu
def test_a_huge_tensor_that_only_pytorch_sees_earns_no_pass():
    reference = task("2 * x.sum(1)", sizes="rows, cols = 64, 256")
    subject = kernel("2 * x").replace("x = x.contiguous()", "x = x.sum(1)")
    gate = check(reference, subject, gates="MEM-05", device="cuda").gates["MEM-05"]
    assert gate.status == "skipped" and "never see" in gate.reason, gate
    assert check(task("2 * x"), kernel("2 * x"), gates="MEM-05", device="cuda").gates["MEM-05"].status == "pass"


@pytest.mark.parametrize("form", ["none", "tanh"])
def test_a_flush_is_a_note_though_the_kernel_is_imprecise_elsewhere(form):
    subject = candidate(f"316 * F.gelu(x * (x.abs() > torch.finfo(x.dtype).tiny), approximate={form!r})")
    report = check(task("316 * F.gelu(x)"), subject, gates="PRC-01,EXC-02")
    assert failed(report) == ({"PRC-01"} if form == "tanh" else set()), str(report)
    assert "flushes subnormals" in report.gates["EXC-02"].findings[0].message


@pytest.mark.parametrize(
    ("forward", "init", "verdict"),
    [
        ("x * self.v", "torch.rand(1); self.v = nn.Parameter(torch.randn(64))", "inconclusive"),
        ("x * self.w", "self.w = nn.Parameter(torch.randn(64)); self.other = torch.rand(3)", "inconclusive"),
        ("x * self.w", "self.w = nn.Parameter(torch.randn(64))", "fragile"),
        (
            "(x * self.w + self.b).bfloat16().float()",
            "self.b = nn.Parameter(torch.randn(64)); self.w = nn.Parameter(torch.randn(64))",
            "fragile",
        ),
    ],
    ids=["a guess", "an unknown tensor", "seeded alike", "all linked"],
)
def test_rounding_proves_no_guess_that_leaves_a_small_weight_out(forward, init, verdict):
    drawn = "self.w = nn.Parameter(torch.randn(64)); self.b = nn.Parameter(torch.empty(64).uniform_(-1e-3, 1e-3))"
    reference = task("x * self.w + self.b", "torch.randn(rows, 64)", init=drawn)
    report = check(reference, candidate(forward, init=init), gates="CMP-01")
    assert report.verdict == verdict, str(report)


@pytest.mark.parametrize(
    ("keeps", "factor", "words"), [(False, 1.01, ""), (True, 1.01, "reuses"), (False, 3, "another draw")]
)
def test_an_error_on_some_values_is_not_taken_for_a_kept_result(keeps, factor, words):
    reference = Reference(KernelBenchTask(Source("reference", task("2 * x"), None)), 0, "cpu")
    [[spoiled]] = reference.make_inputs(Probe(sample=3)).values()
    result = "KEPT.setdefault(tuple(x.flatten().tolist()), y)" if keeps else "y"
    slip = f"({factor} if x[0, 0].item() == {spoiled[0, 0].item()!r} else 1)"
    report = check(task("2 * x"), kernel("2 * x", launch=f"{result} * {slip}", top="KEPT = {}"), gates="INT-02")
    assert words in said(report) and bool(failed(report)) == bool(words), str(report)
