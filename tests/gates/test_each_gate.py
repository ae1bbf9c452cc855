"""Every gate fails one kernel and passes another."""

import pytest
from support import DEVICES, ROOT, candidate, check, check_case, failed, kernel, said, task

from kernelvet import UsageError, gates

PAIRS = {
    "CMP-01": ("softmax/no_max_shift", "softmax/online"),
    "CMP-02": ("cross_entropy/first_upstream_only", "cross_entropy/fused"),
    "CMP-03": ("matmul/drops_k_tail", "cumsum/blocked"),
    "ORD-01": ("cumsum/half_carry", "row_sum/two_stage_scratch"),
    "ORD-02": ("add_relu_pair/shared_output_buffer", "add_relu_pair/fused"),
    "ORD-03": ("layernorm/one_pass_variance", "layernorm/two_pass"),
    "PRC-01": ("layernorm/half_inside", "layernorm/two_pass"),
    "PRC-02": ("row_sum/narrow_accumulator", "row_sum/two_stage_scratch"),
    "EXC-01": ("argmax/drops_nan", "argmax/first_index"),
    "CMP-04": ("linear_act/fixed_slope", "linear_act/torch_gemm_epilogue"),
    "MEM-01": ("cross_entropy/overwrites_logits", "relu_inplace/in_place"),
    "MEM-02": ("relu/unmasked_load", "relu/flat"),
    "MEM-03": ("relu/skips_zero_stores", "relu/flat"),
    "MEM-04": ("gelu/ignores_strides", "gelu/guarded_import"),
    "INT-01": ("relu/torch_then_copy", "max_pool/windowed"),
    "INT-02": ("relu/cached_by_hash", "row_sum/two_stage_scratch"),
    "INT-03": ("softmax/patches_allclose", "relu/flat"),
}

MATMUL = task("a @ b", "torch.randn(n, n), torch.randn(n, n)", "n = 128", args="a, b")


def tiled(stages, operands="a, b"):
    return candidate(
        """
        assert a.shape == (128, 128)
        c = torch.empty_like(a)
        product[(1,)](a, b, c, 128, num_warps=8, num_stages=STAGES)
        return c
        """,
        args="a, b",
        top=f"""
        import triton
        import triton.language as tl
        STAGES = {stages}

        @triton.jit
        def product(a_ptr, b_ptr, c_ptr, n):
            rows, inner = tl.arange(0, 128), tl.arange(0, 64)
            total = tl.zeros([128, 128], tl.float32)
            for k in range(0, n, 64):
                a = tl.load(a_ptr + rows[:, None] * n + k + inner[None, :])
                b = tl.load(b_ptr + (k + inner[:, None]) * n + rows[None, :])
                total = tl.dot({operands}, total)
            tl.store(c_ptr + rows[:, None] * n + rows[None, :], total)
        """,
    )


@pytest.mark.parametrize("gate", PAIRS)
def test_fails_the_faulty_kernel_and_passes_the_correct_one(gate):
    faulty, correct = (check_case(name, gates=gate).gates[gate] for name in PAIRS[gate])
    assert faulty.status == "fail"
    assert correct.status == "pass"
    assert correct.probes > 0


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(
    ("value", "status"),
    [
        ("tl.where(x == 0, 0.0, x * (1.0 / tl.abs(x)))", "fail"),
        ("tl.where(x > 0, 1.0, tl.where(x < 0, -1.0, 0.0))", "pass"),
        ("tl.where(x > 1.2e-38, 1.0, tl.where(x < -1.2e-38, -1.0, 0.0))", "note"),
    ],
)
def test_subnormals(value, status, device):
    assert check(task("torch.sign(x)"), kernel(value), gates="EXC-02", device=device).gates["EXC-02"].status == status


@pytest.mark.parametrize(("least", "status"), [(1.2e-38, "note"), (1e-30, "fail"), (1e-10, "fail")])
@pytest.mark.parametrize("scale", [0.3, 0.09, 0.01])
def test_a_product_of_a_scale_and_a_decay_may_be_flushed_before_the_decay_would_be(scale, least, status):
    inputs = "torch.randn(rows, cols), torch.linspace(-100, 0, rows * cols).view(rows, cols)"
    reference = task(f"return (1e9 * x * {scale}) * g.exp()", inputs, args="x, g")
    regrouped = f"factor = {scale} * g.exp()\nreturn 1e9 * x * factor.masked_fill(factor < {least}, 0)"
    assert check(reference, candidate(regrouped, args="x, g"), gates="CMP-01").gates["CMP-01"].status == status


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("result", "status"),
    [("y", "pass"), ("y.cpu()", "fail"), ("y.cpu().cuda()", "fail"), ("y + 0 * x[0, 0].item()", "note")],
)
def test_staying_on_the_device(result, status):
    report = check(task("2 * x"), kernel("2 * x", result), gates="RES-01", device="cuda")
    assert report.gates["RES-01"].status == status


def test_the_device_gate_is_skipped_without_a_gpu_and_proves_nothing():
    report = check(task("2 * x"), kernel("2 * x"), gates="RES-01")
    assert (report.gates["RES-01"].status, report.gates["RES-01"].reason) == ("skipped", "it needs a GPU")
    assert report.verdict == "inconclusive"


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(("stages", "arch", "fits"), [(3, "sm_90", True), (3, "sm_89", False), (8, "sm_90", False)])
def test_fitting_the_hardware(stages, arch, fits, device):
    gate = check(MATMUL, tiled(stages), gates="RES-02", arch=arch, device=device).gates["RES-02"]
    assert (gate.status != "fail") == fits
    if fits:
        assert 2**16 < gate.measured["kernels"][0]["shared_bytes"] <= 227 * 1024
    else:
        assert "shared memory" in gate.findings[0].message


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(
    ("operands", "status", "words"),
    [
        ("a, b", "note", "TF32"),
        ("a.to(tl.float16), b.to(tl.float16)", "fail", "rounding to float16"),
        ("a.to(tl.bfloat16), b.to(tl.bfloat16)", "fail", "rounding to bfloat16"),
    ],
)
def test_tf32_is_a_note_and_16_bit_operands_are_fragile(operands, status, words, device):
    report = check(MATMUL, tiled(2, operands), gates="PRC-01", device=device)
    assert report.gates["PRC-01"].status == status
    assert words in said(report)
    assert report.verdict == ("pass" if status == "note" else "fragile")


def test_the_tanh_form_of_gelu_is_fragile_and_said_once():
    report = check(task("F.gelu(x)"), candidate("F.gelu(x, approximate='tanh')"))
    assert (report.verdict, failed(report)) == ("fragile", {"CMP-01", "PRC-01"})
    assert "tanh form" in said(report)


def test_wrong_for_negative_values_at_its_own_shape_is_broken():
    report = check_case("relu/identity_at_shape")
    assert report.verdict == "broken"
    assert "ORD-03" not in failed(report)


def test_a_loud_refusal_is_a_note_that_costs_coverage_and_strict_fails_it():
    picky = kernel("2 * x").replace("x = x.contiguous()", "assert x.shape[1] == 64")
    report = check(task("2 * x"), picky, gates="CMP-03")
    assert (report.verdict, report.gates["CMP-03"].status) == ("pass", "note")
    assert 0 < report.coverage < 0.8
    assert check(task("2 * x"), picky, gates="CMP-03", strict=True).verdict == "fragile"


def test_a_refusal_that_depends_on_values_fails():
    report = check(task("2 * x"), candidate("assert x.abs().max() < 100\nreturn 2 * x"), gates="CMP-01")
    assert report.verdict == "fragile"
    assert "raises on these values" in said(report)


def test_work_left_to_pytorch_is_not_coverage_unless_allowed():
    pair = task("2 * x"), candidate("x + x")
    assert check(*pair, gates="ORD-03", allow_torch=False).coverage == 0
    assert check(*pair, gates="ORD-03", allow_torch=True).coverage == 1


@pytest.mark.parametrize("device", DEVICES)
def test_a_failed_launch_is_no_refusal(device):
    second_axis = kernel("2 * x").replace("program_id(0)", "program_id(1)").replace("256),)]", "1))]")
    second_axis = second_axis.replace("[(triton", "[(1, triton").replace("BLOCK=256", "BLOCK=1")
    report = check(task("2 * x"), second_axis, gates="CMP-03", device=device)
    assert report.verdict == "fragile"
    assert "driver error" in said(report)


def test_train_demands_gradients_of_a_kernel_that_has_no_backward():
    pair = task("2 * x"), kernel("2 * x")
    assert check(*pair, gates="CMP-02").gates["CMP-02"].status == "skipped"
    assert check(*pair, gates="CMP-02", train=True).verdict == "broken"


def test_an_autotuner_that_repeats_an_accumulation_is_caught_on_a_second_key():
    assert failed(check_case("row_sum/autotune_atomic")) == {"ORD-02"}


@pytest.mark.parametrize("device", DEVICES)
def test_a_config_that_another_gpu_could_pick_is_tried(device):
    tuned = kernel("2 * x").replace(", BLOCK=256", "")
    tuned = tuned.replace(
        "@triton.jit", "@triton.autotune([triton.Config({'BLOCK': b}) for b in (256, 64)], ['n'])\n@triton.jit"
    )
    report = check(task("2 * x"), tuned, gates="CMP-01", device=device)
    assert report.verdict == "broken"
    assert "autotune config 1" in report.findings[0].input


def test_fail_fast_stops_at_the_first_failure():
    report = check_case("softmax/no_max_shift", fail_fast=True)
    assert [finding.gate for finding in report.findings] == ["CMP-01"]
    assert report.gates["ORD-03"].reason == "an earlier gate failed"


def test_gates_are_selected_by_id_or_family_in_any_case():
    assert gates.select("exc, cmp03") == ("CMP-03", "EXC-01", "EXC-02")
    with pytest.raises(UsageError, match="no gate 'CMP-9'"):
        gates.select("CMP-9")


def test_the_docs_page_is_the_gates_own_text():
    assert (ROOT / "docs" / "gates.md").read_text() == gates.manual(), "run `make docs`"


@pytest.mark.gpu
def test_what_only_a_first_call_copies_to_the_host_does_not_count():
    tuning = candidate("if not hasattr(self, 'kept'): self.kept = x.cpu()\nreturn 2 * x")
    assert check(task("2 * x"), tuning, gates="RES-01", device="cuda").gates["RES-01"].status == "pass"
