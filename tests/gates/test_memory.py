"""MEM-01 to MEM-05, and ORD-04."""

import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from support import CASES, DEVICES, candidate, check, check_case, failed, kernel, said, task

from kernelvet.judge import huge
from kernelvet.probes import layouts
from kernelvet.source import read_source
from kernelvet.task.kernelbench import KernelBenchTask
from kernelvet.task.sizes import Sizer

DOUBLE = task("2 * x")
LAYOUTS = [value for value in vars(layouts).values() if isinstance(value, layouts.Layout)]


def run(subject, gate, reference=DOUBLE, **options):
    report = check(reference, subject, gates=gate, **options)
    return report.gates[gate].status, said(report)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(
    ("forward", "words"),
    [
        ("x.mul_(2).clone()", "512 of 512 elements"),
        ("y = 2 * x\nx[0, 3] = 0\nreturn y", "1 of 512 elements; at [0, 3]"),
        ("y = 2 * x\nx.unsqueeze_(0)\nreturn y", "became torch.float32[1, 8, 64]"),
    ],
)
def test_a_changed_input_is_named(forward, words, device):
    status, text = run(candidate(forward), "MEM-01", device=device)
    assert status == "fail" and "changes x" in text and words in text


def test_only_the_argument_that_the_reference_overwrites_may_be():
    both = task("a.add_(b)", "torch.randn(rows, cols), torch.randn(rows, cols)", args="a, b")
    assert run(candidate("a.add_(b)", args="a, b"), "MEM-01", both)[0] == "pass"
    assert "changes b" in run(candidate("a.copy_(b.add_(a))", args="a, b"), "MEM-01", both)[1]


def test_a_backward_must_leave_the_upstream_gradient_alone():
    top = """
    class Twice(torch.autograd.Function):
        forward = staticmethod(lambda ctx, x: 2 * x)
        backward = staticmethod(lambda ctx, g: g.mul_(2))
    """
    assert "changes the upstream gradient of output" in run(candidate("Twice.apply(x)", top=top), "MEM-01")[1]


def test_a_fault_that_another_gates_probe_showed_is_replayed_with_that_gate():
    report = check(DOUBLE, candidate("y = 2 * x\nx.nan_to_num_()\nreturn y"), gates="EXC-01,MEM-01")
    assert "gates='EXC-01,MEM-01'" in report.gates["MEM-01"].findings[0].replay


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("tl.load(x_ptr + at, mask=at < n)", "tl.load(x_ptr + at)"),
        ("2 * x, mask=at < n", "2 * x, mask=at <= n"),
        ("2 * x, mask", "tl.where(x == 1234.5, tl.load(x_ptr + at - 8, mask=at < n), 2 * x), mask"),
    ],
    ids=["reads past the end", "writes one element too many", "reads before the start"],
)
def test_a_stray_access_fails_though_the_output_is_right(old, new, device):
    assert old in kernel("2 * x")
    report = check(DOUBLE, kernel("2 * x").replace(old, new), gates="MEM-02", device=device)
    assert failed(report) == {"MEM-02"}, str(report)


@pytest.mark.gpu
def test_libraries_and_weights_work_on_fenced_memory():
    init = "self.conv, self.norm, self.out = nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.Linear(side - 2, 5)"
    net = task(
        "self.out(self.norm(self.conv(x)))", "torch.randn(n, 3, side, side)", "n, side = 4, 16", "side", init=init
    )
    gate = check(net, net, entry="Model", gates="MEM-02", device="cuda").gates["MEM-02"]
    assert gate.status == "pass" and not gate.not_tried, gate


@pytest.mark.gpu
def test_the_sanitizer_sees_a_read_that_is_too_short_for_the_fence():
    subject = kernel("2 * x").replace("x_ptr + at, mask=at < n", "x_ptr + at, mask=at < (n + 3) // 4 * 4")
    assert run(subject, "MEM-02", task("2 * x", sizes="rows, cols = 8, 64"), device="cuda", sanitize=True)[0] == "fail"
    clean = check(DOUBLE, kernel("2 * x"), gates="MEM-02", device="cuda", sanitize=True).gates["MEM-02"]
    assert clean.status == "pass" and clean.measured.get("sanitized"), clean


def test_the_sanitizer_is_reported_as_not_run_on_a_cpu():
    assert (
        "--sanitize: it needs a GPU"
        in check(DOUBLE, kernel("2 * x"), gates="MEM-02", sanitize=True).gates["MEM-02"].not_tried
    )


@pytest.mark.parametrize("device", DEVICES)
def test_fresh_memory_that_a_maximum_would_hide_as_nan_still_shows(device):
    assert run(candidate("torch.fmax(torch.empty_like(x), 2 * x)"), "MEM-03", device=device)[0] == "fail"
    assert run(candidate("torch.empty_like(x).copy_(2 * x)"), "MEM-03", device=device)[0] == "pass"
    assert run(candidate("3 * x"), "MEM-03", device=device)[0] == "pass"


@given(st.lists(st.integers(1, 5), min_size=1, max_size=5), st.sampled_from(LAYOUTS))
def test_a_layout_keeps_the_values_and_moves_them(shape, layout):
    tensor = torch.randn(shape)
    (laid,) = layout.applied([tensor], None)
    assert torch.equal(laid, tensor[:1].expand(shape) if layout.repeats and layout.takes(tensor) else tensor)
    assert (laid.stride() != tensor.stride()) == (layout.takes(tensor) and not layout.offset)


@pytest.mark.parametrize(
    ("forward", "words"),
    [
        ("2 * x.as_strided(x.shape, (x.stride(0), 1)) if x.stride(0) > 1 else 2 * x", "step of 2"),
        ("2 * x if x.stride(0) else torch.zeros_like(x)", "expanded"),
        ("2 * x if x.data_ptr() % 16 == 0 else x", "past an aligned address"),
        ("2 * x if x.is_contiguous() or x.dtype == torch.float32 else x", "float16"),
    ],
)
def test_each_kind_of_view_is_tried(forward, words):
    report = check(DOUBLE, candidate(forward), gates="MEM-04")
    assert report.verdict == "fragile" and words in report.findings[0].input


def test_refusing_a_view_is_a_note_and_structure_is_not_broken_by_expanding():
    assert run(candidate("assert x.is_contiguous()\nreturn 2 * x"), "MEM-04")[0] == "note"
    lower = task("2 * x", "torch.randn(rows, cols).triu()")
    assert run(candidate("2 * x.triu()"), "MEM-04", lower)[0] == "pass"


@pytest.mark.gpu
@pytest.mark.parametrize(("name", "status"), [("rmsnorm/int32_row_offset", "fail"), ("rmsnorm/fused", "pass")])
def test_indices_past_two_to_the_31(name, status):
    gate = check_case(name, gates="MEM-05", device="cuda").gates["MEM-05"]
    assert gate.status == status, gate


@pytest.mark.parametrize("device", DEVICES)
def test_views_whose_entries_lie_far_apart(device):
    right = (CASES / "matmul/tiled_tf32.py").read_text()
    narrow = right.replace("tl.arange(0, STEP).to(tl.int64)", "tl.arange(0, STEP)")
    wrong, mended = (check(CASES / "matmul/reference.py", s, gates="MEM-05", device=device) for s in (narrow, right))
    assert wrong.verdict == "fragile" and "2^31 elements from the first" in wrong.findings[0].input
    assert not mended.findings
    assert mended.gates["MEM-05"].status == "skipped" or device == "cuda"


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["kl_div/two_stage", "gru_step/fused_gates"])
def test_a_huge_batch_whose_entries_are_not_independent(name):
    path = CASES / f"{name}.py"
    sources = (path.read_text().replace("program_id(0).to(tl.int64)", "program_id(0)"), path.read_text())
    wrong, right = (check(path.with_name("reference.py"), s, gates="MEM-05", device="cuda") for s in sources)
    assert wrong.verdict == "fragile", wrong.gates["MEM-05"]
    assert not right.findings and "only a crash or a NaN" in right.gates["MEM-05"].reason


@pytest.mark.parametrize(
    ("name", "grows"), [("kl_div", [True, True]), ("gru_step", [True]), ("matmul", [True, False]), ("tril_matmul", [])]
)
def test_which_inputs_a_longer_batch_only_stacks(name, grows):
    sizer = Sizer(KernelBenchTask(read_source(CASES / name / "reference.py", "reference", "Model")))
    assert huge.stacked(sizer, sizer.change((), sizer.leading.at(huge.PERIOD))) == grows


def test_the_huge_batch_is_no_longer_than_its_widest_intermediate_needs():
    sizer = Sizer(KernelBenchTask(read_source(CASES / "gru_step/reference.py", "reference", "Model")))
    gates = 3 * 64  # wider than any input or output, and at first smaller than a weight
    assert 2**31 < gates * huge.batch_size(sizer, (("batch_size", huge.PERIOD),)) < 1.01 * 2**31


def test_an_error_at_another_shape_is_not_blamed_on_the_views_of_it():
    report = check(DOUBLE, candidate("2 * x * (1.002 if x.shape[1] % 2 else 1)"), gates="CMP-03,MEM-04")
    assert failed(report) == {"CMP-03"}


def test_a_fused_kernel_gets_sizes_at_which_its_own_tensors_are_the_largest():
    attention = Sizer(KernelBenchTask(read_source(CASES / "causal_attention/reference.py", "reference", "Model")))
    sizes = huge.fused(attention, (("heads", huge.PERIOD),))
    assert huge.batch_size(attention, sizes) * math.prod(attention.measure(sizes).inputs[0][1:]) > 2**31
    assert huge.fused(attention, sizes) is None


ON_A_SIDE_STREAM = """
caller, side = torch.cuda.current_stream(), torch.cuda.Stream()
{}
with torch.cuda.stream(side):
    y = 2 * x
{}
return y
"""


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("before", "after", "status"),
    [
        ("side.wait_stream(caller)", "caller.wait_stream(side)", "pass"),
        ("side.wait_stream(caller)", "", "fail"),
        ("", "caller.wait_stream(side)", "fail"),
    ],
)
def test_a_side_stream_needs_both_waits(before, after, status):
    assert run(candidate(ON_A_SIDE_STREAM.format(before, after)), "ORD-04", device="cuda")[0] == status


@pytest.mark.parametrize(("then", "status"), [("worker.join()", "pass"), ("pass", "fail")])
def test_a_thread_must_be_waited_for(then, status):
    launch = "pointwise[(triton.cdiv(x.numel(), 256),)](x, y, x.numel(), BLOCK=256)"
    threaded = f"(worker := threading.Thread(target=lambda: {launch})).start(); {then}"
    subject = kernel("2 * x", top="import threading").replace(launch, threaded)
    assert run(subject.replace("empty_like", "zeros_like"), "ORD-04")[0] == status


@pytest.mark.parametrize(
    ("forward", "status"),
    [("2 * b.add_(a)", "pass"), ("2 * (a + b)", "note"), ("y = 2 * (a + b)\nb.zero_()\nreturn y", "fail")],
)
def test_what_the_reference_writes_in_place_is_compared(forward, status):
    residual = task("2 * b.add_(a)", "torch.randn(rows, cols), torch.randn(rows, cols)", args="a, b")
    assert run(candidate(forward, args="a, b"), "MEM-01", residual)[0] == status


def test_a_write_that_the_reference_makes_in_one_dtype_only_is_allowed_there():
    forward = "x.float().mul_(3).to(x.dtype)"
    half = task(forward, "torch.randn(rows, cols).half()")
    assert check(half, candidate(forward), gates="PRC-01,MEM-01").verdict == "pass"


@pytest.mark.parametrize(("read", "status"), [("g.contiguous()", "pass"), ("g", "fail")])
def test_the_upstream_gradient_has_strides_too(read, status):
    top = f"""
    class Twice(torch.autograd.Function):
        forward = staticmethod(lambda ctx, x: 2 * x)
        backward = staticmethod(lambda ctx, g: 2 * {read}.as_strided(g.shape, (g.shape[1], 1)))
    """
    assert run(candidate("Twice.apply(x)", top=top), "MEM-04")[0] == status
