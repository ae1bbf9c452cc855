"""The contract's `spread` and `full_size`."""

import subprocess
import sys

import pytest
import torch
from support import candidate, check, failed, task

from kernelvet import Contract, UsageError
from kernelvet.replaying import replay

BY_ROW = Contract(spread={"rows": "a row is one block"})


def doubling(method="return {name: mask.any(1, keepdim=True).expand(mask.shape) for name, mask in spoilt.items()}"):
    return task("x * x").replace(
        "\nrows, cols", f"\n    def rows(self, inputs, spoilt):\n        {method}\n\nrows, cols"
    )


def filling(where, value="torch.nan"):
    return candidate(f"y = x * x\nreturn y.masked_fill({where}, {value})")


ITS_ROW = "(~x.isfinite()).any(1, keepdim=True)"


def test_a_non_finite_value_may_spread_as_far_as_the_contract_says_and_the_report_prints_it():
    spreads = candidate(f"x * x + torch.where({ITS_ROW} & x.isfinite(), torch.nan, 0)")
    assert failed(check(doubling(), spreads, gates="EXC-01")) == {"EXC-01"}
    report = check(doubling(), spreads, gates="EXC-01", contract=BY_ROW)
    assert report.verdict == "pass" and report.waivers == ["NaN and Inf may spread: a row is one block"]
    assert check(doubling(), candidate("x * x"), gates="EXC-01", contract=BY_ROW).verdict == "pass"


@pytest.mark.parametrize(
    "subject",
    [filling("x.isnan().any(0)"), filling(f"{ITS_ROW} & x.isfinite()", "7"), filling("x.isnan()", "0")],
    ids=["past its row", "a wrong number in its row", "hidden"],
)
def test_nothing_else_is_excused(subject):
    assert failed(check(doubling(), subject, gates="EXC-01", contract=BY_ROW)) == {"EXC-01"}


@pytest.mark.parametrize(
    ("gradient", "verdict"),
    [
        ("2 * x * grad + 0 * x.sum(1, keepdim=True)", "pass"),
        ("2 * x * grad + 0 * x.sum(0, keepdim=True)", "fragile"),
        ("2 * x.nan_to_num() * grad", "pass"),
        ("2 * x * grad + x.isnan().any(1, keepdim=True)", "fragile"),
    ],
    ids=["in its row", "past its row", "fewer NaNs", "a wrong number in its row"],
)
def test_gradients_are_held_to_it_too(gradient, verdict):
    subject = candidate(
        "Square.apply(x)",
        top=f"""
        class Square(torch.autograd.Function):
            @staticmethod
            def forward(ctx, x):
                ctx.save_for_backward(x)
                return x * x

            @staticmethod
            def backward(ctx, grad):
                (x,) = ctx.saved_tensors
                return {gradient}
        """,
    )
    assert check(doubling(), subject, gates="EXC-01", contract=BY_ROW).verdict == verdict


@pytest.mark.full
def test_a_saved_counterexample_keeps_the_waiver(tmp_path):
    report = check(doubling(), filling("x.isnan().any()"), gates="EXC-01", contract=BY_ROW, save=tmp_path, shrink=0)
    folder = tmp_path / "EXC-01"
    assert report.verdict == "fragile"
    for subject, wrong in ((filling(f"{ITS_ROW} & x.isfinite()"), False), (filling("x.isnan()", "0"), True)):
        (other := tmp_path / "other.py").write_text(subject)
        assert (replay(folder, other)[0].result != "passes") == wrong
        assert subprocess.run([sys.executable, "show.py", other], cwd=folder, capture_output=True).returncode == wrong


@pytest.mark.parametrize(
    ("reference", "words"),
    [
        (task("x * x"), "has no such method"),
        (doubling("return 1 / 0"), "rows raises ZeroDivisionError"),
        (doubling("return {'y': spoilt['output']}"), "keys among: output"),
        (doubling("return {'output': spoilt['output'].any(1)}"), r"a bool mask of shape \[8, 64\]"),
        (doubling("assert not spoilt['output'].any(); return {}"), "rows raises AssertionError"),
    ],
    ids=["missing", "raises", "wrong name", "wrong shape", "raises later"],
)
def test_a_faulty_method_is_the_users_error(reference, words):
    with pytest.raises(UsageError, match=words):
        check(reference, candidate("x * x"), gates="EXC-01", contract=BY_ROW)


def test_full_size_takes_hard_values_to_the_tasks_own_shape():
    large = task("2 * x", sizes="rows, cols = 256, 1024")
    subject = candidate("torch.where(x.abs() > 1e5, 0, 2 * x) if x.shape == (256, 1024) else 2 * x")
    assert check(large, subject, gates="CMP-01").verdict == "pass"
    report = check(large, subject, gates="CMP-01", contract=Contract(full_size=True))
    assert report.verdict == "fragile" and not report.waivers


def test_full_size_is_refused_for_a_large_task():
    with pytest.raises(UsageError, match="too large for the contract's full_size"):
        check(task("2 * x", sizes="rows, cols = 32768, 32768"), candidate("2 * x"), contract=Contract(full_size=True))


def test_a_16_bit_task_keeps_its_larger_float32_input_when_other_dtypes_are_tried():
    def subject(x, state):
        assert state.dtype == torch.float32
        return (x + state[0]).to(x.dtype)

    report = check(subject, subject, inputs=[torch.randn(8, 64).bfloat16(), torch.randn(3, 8, 64)], gates="PRC-01")
    assert set(report.gates["PRC-01"].measured["effective_bits"]) == {"bfloat16", "float16", "float32"}


def test_an_input_that_ignores_its_draws_sign_is_still_named():
    reference = task("x + g", args="x, g", inputs="torch.randn(rows, cols), -torch.randn(rows, cols).abs()")
    report = check(reference, candidate("x + g.clamp(min=-20)", args="x, g"), gates="CMP-01")
    assert "; g with " in report.findings[0].input
