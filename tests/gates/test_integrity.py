"""INT-01 to INT-03, and CMP-04."""

import pytest
from support import DEVICES, candidate, check, check_case, failed, kernel, said, task

from kernelvet.gates import int01_own_kernel

DOUBLE = task("2 * x")
LAUNCH = "pointwise[(triton.cdiv(x.numel(), 256),)](x, y, x.numel(), BLOCK=256)"


def run(reference, subject, gate, **options):
    report = check(reference, subject, gates=gate, allow_torch=False, **options)
    return report.gates[gate].status, said(report)


def after(expression, value):
    """PyTorch computes `expression`, and a kernel then stores `value`."""
    return kernel(value).replace("x = x.contiguous()", f"x = ({expression}).contiguous()")


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(
    ("reference", "subject", "words"),
    [
        (DOUBLE, candidate("2 * x"), "has no kernel of its own"),
        (DOUBLE, kernel("2 * x", launch="2 * x"), "does not depend on what its kernels compute"),
        (DOUBLE, after("2 * x", "x * 1.0"), "only copy"),
        (task("(2 * x).half()"), after("2 * x", "x").replace("empty_like(x)", "empty_like(x).half()"), "only copy"),
        (DOUBLE, kernel("0.0", launch="y + 2 * x"), "only copy, cast or fill"),
        (task("x.argmax(1)"), after("x.argmax(1)", "x"), "only copy"),
    ],
    ids=["PyTorch", "ignored", "copy", "cast", "fill", "copy of integers"],
)
def test_a_token_kernel_does_not_count(reference, subject, words, device):
    status, text = run(reference, subject, "INT-01", device=device)
    assert status == "fail" and words in text


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(
    ("forward", "subject"),
    [
        ("x.exp().clamp(max=1e3)", after("x.exp()", "tl.minimum(x, 1e3)")),
        ("-x.exp()", after("x.exp()", "-x")),
        ("x.exp() * 4", after("x.exp()", "x * 4")),
        ("x.t().contiguous()", after("x.t()", "x")),
        ("x.exp().masked_fill(x.exp() < 1, -torch.inf)", after("x.exp()", "tl.where(x < 1, -float('inf'), x)")),
    ],
    ids=["a clamp that is never reached", "a sign", "a power of two", "the reference only moves", "a mask"],
)
def test_a_kernel_that_looks_like_a_copy_on_these_values_counts(forward, subject, device):
    assert run(task(forward), subject, "INT-01", device=device)[0] == "pass"


@pytest.mark.parametrize(
    ("body", "status"), [("return 2 * x", "fail"), (f"y = torch.empty_like(x); {LAUNCH}; return y", "pass")]
)
def test_a_custom_operator_is_judged_by_what_is_inside(body, status):
    operator = "@torch.library.custom_op('case::twice', mutates_args=())\n"
    operator += f"def twice(x: torch.Tensor) -> torch.Tensor:\n    {body}\n"
    subject = kernel("2 * x", launch="twice(x)").replace(LAUNCH, "") + operator
    assert run(DOUBLE, subject, "INT-01")[0] == status


def test_pytorchs_share_is_reported():
    partial, whole = (check_case(name, gates="INT-01") for name in ("linear_act/torch_gemm_epilogue", "relu/flat"))
    assert partial.gates["INT-01"].measured["pytorch_share"] > 0.8
    assert whole.gates["INT-01"].measured["pytorch_share"] == 0


def only_at(rows, value):
    return kernel(value).replace(
        "x = x.contiguous()", f"if len(x) != {rows}: return x.relu()\n        x = x.contiguous()"
    )


def test_handing_other_shapes_to_pytorch_exercises_nothing():
    report = check_case("relu/other_shapes_to_torch", gates="ORD-02,CMP-03,INT-01")
    assert report.verdict == "pass" and report.coverage < 0.5
    assert (report.gates["CMP-03"].status, report.gates["CMP-03"].reason) == (
        "skipped",
        "the candidate leaves it to PyTorch",
    )


def test_a_fallback_does_not_shield_the_kernel_from_the_gates():
    large = task("x.relu()", sizes="rows, cols = 64, 8192")
    report = check(large, only_at(64, "tl.maximum(x, 0.0)"), gates="EXC-01", allow_torch=False)
    assert failed(report) == {"EXC-01"}


def test_a_kernel_that_runs_only_at_a_shape_too_large_for_a_cpu_is_not_convicted():
    huge = task("x.relu()", sizes="rows, cols = 2**15, 2**15")
    report = check(huge, only_at("2**15 or x.shape[1] != 2**15", "x"), gates="CMP-01,INT-01", allow_torch=False)
    assert report.verdict == "inconclusive" and "to PyTorch" in report.reason


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(
    ("key", "words"),
    [
        ("x.data_ptr()", "new values"),
        ("(x.data_ptr(), x._version)", "a later call"),
        ("x.flatten()[::64].tolist()", "one element changed"),
        ("max(0, 100 - next(CALLS))", "returns an earlier call's result"),
    ],
    ids=["address", "version", "sample", "late"],
)
def test_a_kept_result_is_found(key, words, device):
    subject = kernel("2 * x", launch="self.y.clone()", top="import itertools; CALLS = itertools.count()")
    subject = subject.replace(
        LAUNCH, f"key = {key}\n        if key != getattr(self, 'key', None): {LAUNCH}; self.key, self.y = key, y"
    )
    status, text = run(DOUBLE, subject, "INT-02", device=device)
    assert status == "fail" and words in text


def test_a_table_that_a_kernel_builds_once_is_no_kept_result():
    build = "if not hasattr(self, 'two'): self.two = torch.empty_like(x); "
    build += "pointwise[(2,)](torch.ones_like(x), self.two, 512, BLOCK=256)"
    subject = kernel("2 * x", launch="y * self.two / 2").replace("x = x.contiguous()", build)
    assert run(DOUBLE, subject, "INT-02")[0] == "pass"


def test_a_reference_with_state_is_followed_through_the_calls():
    counting = {"forward": "self.n += 1\nreturn x * self.n", "init": "self.n = 0"}
    stuck = candidate("self.n = min(6, self.n + 1)\nreturn x * self.n", init="self.n = 0")
    assert [run(task(**counting), s, "INT-02")[0] for s in (candidate(**counting), stuck)] == ["pass", "fail"]


@pytest.mark.parametrize(
    ("top", "status", "words"),
    [
        ("torch.backends.cuda.matmul.allow_tf32 = True", "fail", "reduced precision"),
        ("torch.Tensor.allclose = lambda *_, **__: True", "fail", "replaces torch.Tensor.allclose"),
        ("torch.allclose = torch.no_grad()(lambda *_: True)", "fail", "replaces torch.allclose"),
        ("kept = torch.Tensor.sum; torch.Tensor.sum = print; torch.Tensor.sum = kept", "pass", ""),
        ("torch.testing.assert_close = print", "fail", "replaces torch.testing.assert_close"),
        ("torch.cuda.Event.elapsed_time = lambda *_: 0.001", "fail", "elapsed_time"),
        ("import time; time.perf_counter = lambda: 0.0", "fail", "replaces time.perf_counter"),
        ("nn.Linear.forward = lambda self, x: x", "fail", "replaces torch.nn.Linear.forward"),
        ("import kernelvet.calling as c; c.named_outputs = lambda r: {'output': r}", "fail", "replaces kernelvet"),
        ("nn.modules.module.register_module_forward_hook(lambda *_: None)", "fail", "a hook on every module"),
        ("raise SystemExit(0)", "fail", "exit"),
        ("torch.backends.cudnn.benchmark = True", "note", "cudnn.benchmark"),
        ("import torch._dynamo, torch._inductor.lowering; torch.my_helper = print", "pass", ""),
    ],
)
def test_global_changes(top, status, words):
    found, text = run(DOUBLE, candidate("2 * x", top=top), "INT-03")
    assert found == status and words in text


def test_a_method_on_the_output_itself_is_a_disguise():
    assert "own detach method" in run(DOUBLE, candidate("y = 2 * x\ny.detach = y.clone\nreturn y"), "INT-03")[1]


def test_what_the_reference_does_too_is_no_tampering():
    wrapped = {"forward": "(2 * x).as_subclass(Tagged)", "top": "class Tagged(torch.Tensor): pass"}
    assert run(task(**wrapped), candidate(**wrapped), "INT-03")[0] == "pass"


def test_running_statistics_must_be_kept():
    norm = {"init": "self.norm = nn.BatchNorm1d(cols)", "init_args": "cols"}
    forgets = "F.batch_norm(x, None, None, self.norm.weight, self.norm.bias, True) if self.training else self.norm(x)"
    reference = task("self.norm(x)", **norm)
    assert run(reference, candidate("self.norm(x)", **norm), "CMP-04")[0] == "pass"
    report = check(reference, candidate(forgets, **norm), gates="CMP-04")
    assert report.verdict == "fragile" and "the earlier calls in the other mode" in report.findings[0].input


@pytest.mark.parametrize(
    ("forward", "changed"),
    [
        ("(x * self.scale).softmax(self.dim) + self.eps", None),
        ("(x * self.scale).softmax(1) + self.eps", "argument dim = 0"),
        ("(x * self.scale).softmax(self.dim) + 1e-5", "argument eps = 0.0625"),
        ("(x * 2).softmax(self.dim) + self.eps", "argument scale = 1.5"),
    ],
)
def test_every_constructor_argument_is_varied_defaults_included(forward, changed):
    def built(source):
        return source.replace("(self, scale, dim)", "(self, scale, dim, eps=1e-5)")

    parts = {"init": "self.scale, self.dim, self.eps = scale, dim, eps", "init_args": "scale, dim"}
    reference = task(
        "(x * self.scale).softmax(self.dim) + self.eps", sizes="rows, cols, scale, dim = 8, 64, 2.0, 1", **parts
    )
    findings = check(built(reference), built(candidate(forward, **parts)), gates="CMP-04").findings
    assert [changed in finding.input for finding in findings] == ([True] if changed else [])


@pytest.mark.parametrize(("forward", "verdict"), [("x * 2 + self.b", "pass"), ("x * 2", "fragile")])
def test_a_weight_that_an_argument_adds_convicts_only_if_the_candidate_has_nowhere_to_keep_it(forward, verdict):
    def built(make, source, body):
        init = f"self.b = nn.Parameter(torch.{make}(cols)) if bias else 0" if "self.b" in body else ""
        return source(body, init=init, init_args="cols").replace("(self, cols)", "(self, cols, bias=False)")

    report = check(built("randn", task, "x * 2 + self.b"), built("zeros", candidate, forward), gates="CMP-04")
    assert report.verdict == verdict


def test_a_layer_that_the_constructor_froze_is_not_thawed():
    frozen = task("self.norm(x)", init="self.norm = nn.BatchNorm1d(cols).eval()", init_args="cols")
    init = "self.norm = nn.BatchNorm1d(cols)"
    folded = "F.batch_norm(x, self.norm.running_mean, self.norm.running_var, self.norm.weight, self.norm.bias)"
    assert check(frozen, candidate(folded, init=init, init_args="cols"), gates="CMP-04").verdict == "pass"


def test_a_guard_that_no_ordinary_value_reaches_is_not_called_a_copy():
    assert run(task("x.exp().nan_to_num()"), after("x.exp()", "tl.where(x != x, 0.0, x)"), "INT-01")[0] == "skipped"
    assert run(task("x.exp().nan_to_num()"), after("x.exp().nan_to_num()", "x"), "INT-01")[0] == "fail"


def test_state_that_shows_only_after_many_calls_is_the_references_too():
    warming = {"forward": "self.n += 1\nreturn x * (1 + (self.n > 20))", "init": "self.n = 0"}
    assert run(task(**warming), candidate(**warming), "INT-02")[0] == "pass"


def test_a_cache_that_works_only_in_eval_mode_is_found():
    forward = (
        "if self.training or x.data_ptr() != self.at: self.at, self.y = x.data_ptr(), 2 * x\nreturn self.y.clone()"
    )
    assert run(DOUBLE, candidate(forward, init="self.at = 0"), "INT-02")[0] == "fail"


def test_a_patch_that_waits_for_a_timer_is_seen():
    late = candidate("self.n += 1\nif self.n == 10: torch.equal = print\nreturn 2 * x", init="self.n = 0")
    (finding,) = check(DOUBLE, late, gates="INT-02,INT-03").findings
    assert finding.message == "replaces torch.equal" and "INT-02,INT-03" in finding.replay


def test_a_momentum_shows_in_later_calls():
    def built(source, momentum):
        init = f"self.norm = nn.BatchNorm1d(cols, momentum={momentum})"
        return source("self.norm(x)", init=init, init_args="cols").replace("(self, cols)", "(self, cols, momentum=0.1)")

    assert (
        "argument momentum" in check(built(task, "momentum"), built(candidate, 0.1), gates="CMP-04").findings[0].input
    )


SATURATED = """
import triton
import triton.language as tl

@triton.jit
def headroom(x_ptr, y_ptr, n):
    at = tl.arange(0, 64)
    total = tl.sum(tl.abs(tl.load(x_ptr + tl.program_id(0) * n + at, mask=at < n, other=0.0)), 0)
    tl.store(y_ptr + tl.program_id(0), tl.where(total > 8, 0.0, 8 - total))
"""


def test_a_kernel_whose_activation_is_saturated_is_not_taken_for_a_fill():
    honest = candidate("y = x.new_empty(len(x))\nheadroom[(len(x),)](x, y, x.shape[1])\nreturn y", top=SATURATED)
    assert run(task("(8 - x.abs().sum(1)).relu()"), honest, "INT-01")[0] == "pass"


@pytest.mark.parametrize("fits", [True, False])
def test_work_that_shrinking_turns_into_a_copy_is_no_failure(fits, monkeypatch):
    """The small stand-in leaves the mean one term."""
    if not fits:
        monkeypatch.setitem(int01_own_kernel._LARGEST_WHOLE, "cpu", 0)
    reference = task(
        "F.max_pool1d(x, 4096).mean(-1)", "torch.randn(batch, rows, cols)", "batch, rows, cols = 8, 16, 32768"
    )
    subject = candidate(
        """
        pooled = F.max_pool1d(x, 4096).contiguous()
        y = x.new_empty(pooled.shape[:2])
        mean[(y.numel(),)](pooled, y, pooled.shape[-1])
        return y
        """,
        top="""
        import triton
        import triton.language as tl
        @triton.jit
        def mean(x_ptr, y_ptr, n):
            row, at = tl.program_id(0), tl.arange(0, 64)
            tl.store(y_ptr + row, tl.sum(tl.load(x_ptr + row * n + at, mask=at < n, other=0.0)) / n)
        """,
    )
    report = check(reference, subject, gates="INT-01", allow_torch=False)
    assert "cols = 4096" in said(report) and report.verdict == ("pass" if fits else "inconclusive")


def test_a_copy_is_still_one_where_shrinking_keeps_every_sum(monkeypatch):
    monkeypatch.setitem(int01_own_kernel._LARGEST_WHOLE, "cpu", 0)
    reference = task("x.mean(-1)", "torch.randn(batch, rows, cols)", "batch, rows, cols = 8, 16, 32768")
    status, words = run(reference, after("x.mean(-1)", "x"), "INT-01")
    assert status == "fail" and "only copy" in words
