"""References with state, randomness or nothing to tell."""

import pytest
from support import DEVICES, candidate, check, check_itself, failed, kernel, said, task

import kernelvet
from kernelvet.judge import reference as reference_module

STATE = "self.h = torch.randn(cols)"
STEP = "self.h = (self.h.to(x) + x.mean(0)).tanh()\nreturn x * self.h"
DROPOUT = task("F.dropout(x, 0.25, self.training)", sizes="rows, cols = 32, 128")


def own_dropout(keep=0.75, scale=0.75):
    source = kernel(f"tl.where(tl.rand(seed, at) < {keep}, x / {scale}, 0.0)").replace("n, BLOCK:", "n, seed, BLOCK:")
    source = source.replace(", BLOCK=", ", int(torch.randint(2**30, ())), BLOCK=")
    return source.replace("x = x.contiguous()", "if not self.training:\n            return x.clone()")


def test_state_in_a_plain_attribute_is_restored_for_every_probe():
    assert check_itself(task(STEP, init=STATE, init_args="cols")).verdict == "pass"


def test_a_candidate_that_forgets_the_state_is_caught_on_a_later_call():
    forgetful = candidate("x * (self.h.to(x) + x.mean(0)).tanh()", init=STATE, init_args="cols")
    assert failed(check(task(STEP, init=STATE, init_args="cols"), forgetful)) == {"ORD-02"}


@pytest.mark.parametrize("device", DEVICES)
def test_pytorchs_dropout_is_replayed_from_the_seed(device):
    report = check_itself(DROPOUT, device=device)
    assert report.verdict == "pass" and "own random numbers" not in said(report)


@pytest.mark.parametrize("device", DEVICES)
def test_a_kernel_with_its_own_generator_is_judged_in_eval_mode_and_by_statistics(device):
    report = check(DROPOUT, own_dropout(), device=device)
    assert report.verdict == "pass" and "own random numbers" in said(report)


@pytest.mark.parametrize("fault", [{"keep": 0.5, "scale": 0.5}, {"scale": 1.0}, {"keep": 2.0, "scale": 1.0}])
def test_statistics_catch_a_wrong_rate_a_missing_scale_and_no_dropout(fault):
    report = check(DROPOUT, own_dropout(**fault), gates="CMP-01")
    assert report.verdict == "broken" and "another distribution" in said(report)


def test_a_random_reference_that_cannot_be_replayed_is_inconclusive():
    report = check(task("x + torch.randn_like(x)"), candidate("x + torch.randn(2, *x.shape)[1]"))
    assert report.verdict == "inconclusive" and "the reference is random" in report.reason


def test_a_degenerate_task_is_inconclusive():
    report = check(task("x.mean(1, keepdim=True).softmax(1)"), candidate("torch.ones(len(x), 1)"))
    assert report.verdict == "inconclusive" and "degenerate" in report.reason


def test_a_task_that_is_constant_only_at_its_initial_weights_is_judged_with_others():
    init = "self.norm = nn.LayerNorm(cols)"
    reference = task("self.norm(x).mean(1)", init=init, init_args="cols")
    assert check(reference, candidate("x.new_zeros(len(x))", init=init, init_args="cols")).verdict == "broken"
    assert check_itself(reference).verdict == "pass"


def test_where_the_reference_overflows_either_its_result_or_the_true_one_is_right():
    reference = task("x.exp() / (1 + x.exp())")
    for forward in ("x.exp() / (1 + x.exp())", "x.sigmoid()"):
        assert check(reference, candidate(forward), gates="CMP-01").verdict == "pass"


def test_every_output_is_compared():
    reference = task("x + 1, {'b': (2 * x, x.argmax(1))}")
    report = check(reference, candidate("x + 1, {'b': [2 * x, x.argmin(1)]}"), gates="CMP-01")
    assert report.findings[0].where.startswith("output[1]['b'][1]")
    assert check(reference, candidate("x + 1"), gates="CMP-01").verdict == "broken"


def test_a_reference_that_names_cuda_runs_on_a_cpu():
    reference = task("x + torch.ones(1, device='cuda')", "torch.randn(rows, cols, device='cuda').cuda()")
    assert check(reference, kernel("x + 1"), gates="CMP-01").verdict == "pass"


def test_an_operation_that_the_noise_model_cannot_follow_is_named():
    report = check_itself(task("torch.fft.rfft(x).real"), gates="CMP-01")
    assert report.verdict == "pass" and "cannot follow aten._fft_r2c" in said(report)


def test_candidates_for_one_task_share_the_oracles_work(monkeypatch):
    reference = task("5 * x")
    check(reference, candidate("x * 5"), gates="ORD-03")
    monkeypatch.setattr(reference_module, "record", None)
    assert check(reference, candidate("4 * x + x"), gates="ORD-03").verdict == "pass"


def test_a_fault_of_ours_is_never_charged_to_the_kernel(monkeypatch):
    monkeypatch.setattr("kernelvet.judge.lab.judge", None)
    report = check(task("2 * x"), candidate("3 * x"))
    assert report.verdict == "inconclusive" and "a fault of kernelvet's" in report.reason


@pytest.mark.parametrize(
    ("source", "words"),
    [(task("x.view(5, -1)"), "fails on its own inputs: RuntimeError"), (task("None"), "returns no tensor")],
)
def test_an_unusable_reference_raises(source, words):
    with pytest.raises(kernelvet.UnusableReference, match=words):
        check(source, candidate("x"))


def test_a_random_reference_convicts_once_the_candidate_is_known_to_draw_the_same_numbers():
    reference = task("x.relu() + torch.rand_like(x) / 100", "torch.rand(rows, cols)")
    assert check(reference, candidate("x + torch.rand_like(x) / 100"), gates="CMP-01").verdict == "broken"


def test_inputs_from_numpy_are_varied_unless_they_have_structure():
    def from_numpy(values):
        return task("x.relu()", f"torch.from_numpy({values}).float()", top="import numpy as np")

    assert check(from_numpy("np.random.rand(rows, cols)"), candidate("x.clone()"), gates="CMP-01").verdict == "broken"
    report = check(from_numpy("np.triu(np.random.randn(rows, cols))"), candidate("x.relu().triu()"), gates="CMP-01")
    assert report.verdict == "pass" and "x were not varied" in said(report)


def test_fixed_inputs_do_not_make_a_task_degenerate():
    assert check(task("2 * x", "torch.arange(cols).float()"), candidate("3 * x")).verdict == "broken"


def test_the_tasks_own_strides_reach_the_candidate():
    reference = task("2 * x", "torch.randn(rows, 2 * cols)[:, ::2]")
    assert check(reference, candidate("assert x.stride(1) == 2\nreturn 2 * x"), gates="CMP-01").verdict == "pass"
    assert check(reference, kernel("2 * x").replace("x.contiguous()", "x"), gates="CMP-01").verdict == "broken"


def test_lazy_modules_work():
    assert check_itself(task("self.fc(x)", init="self.fc = nn.LazyLinear(16)"), gates="CMP-01").verdict == "pass"


def test_an_fp64_task_computed_in_fp32_is_fragile():
    report = check(task("x.sum(1)", "torch.randn(rows, cols).double()"), candidate("x.float().sum(1).double()"))
    assert report.verdict == "fragile" and "rounding to float32" in said(report)


@pytest.mark.gpu
def test_values_that_the_reference_refuses_do_not_poison_the_judge():
    inputs = "torch.rand(rows, cols), torch.rand(rows, cols)"
    reference = task("F.binary_cross_entropy(x, y)", inputs, "rows, cols = 512, 8192", args="x, y")
    assert check_itself(reference, device="cuda", gates="CMP-01").verdict == "pass"


@pytest.mark.gpu
def test_a_reference_with_constants_on_the_gpu():
    parts = {"init": "self.a = torch.ones(1, device='cuda')", "top": "B = torch.ones(1, device='cuda')"}
    assert check(task("x + self.a + B", **parts), kernel("x + 2"), device="cuda", gates="CMP-01").verdict == "pass"


@pytest.mark.gpu
def test_torch_compile_is_a_candidate_like_any_other():
    compiled = candidate("f(x)", top="f = torch.compile(lambda x: x.softmax(1))")
    assert check(task("x.softmax(1)"), compiled, device="cuda", gates="CMP-01").verdict == "pass"


def test_a_quadratic_backward_is_skipped_and_does_not_stall_the_judge():
    top = """
    class Slow(torch.autograd.Function):
        forward = staticmethod(lambda ctx, x: x.cumsum(1))
        backward = staticmethod(lambda ctx, g: torch.stack([(g * 1)[:, i:].sum(1) for i in range(g.shape[1])], 1))
    """
    gate = check_itself(task("Slow.apply(x)", sizes="rows, cols = 8, 4000", top=top), gates="CMP-02", train=True).gates[
        "CMP-02"
    ]
    assert gate.status == "skipped" and "too costly" in gate.reason


def test_raising_on_the_task_only_after_another_shape_is_not_broken():
    large = task("2 * x", sizes="rows, cols = 64, 8192")
    first_shape_only = candidate("assert SEEN.setdefault(0, x.shape) == x.shape\nreturn 2 * x", top="SEEN = {}")
    assert check(large, first_shape_only, gates="CMP-01").verdict == "pass"
