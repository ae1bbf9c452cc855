import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from support import check, check_case, kernel, task

from kernelvet.oracle.clues import clue


def clue_for(wrong):
    values = torch.rand(wrong.shape, generator=torch.Generator().manual_seed(0))
    return clue(values, values + 1, wrong) or ""


@given(st.integers(1, 9), st.integers(3, 8), st.integers(1, 6), st.integers(1, 7))
def test_a_partial_block_is_told_from_where_it_starts(rows, exponent, blocks, tail):
    start = blocks << exponent
    wrong = (torch.arange(start + tail) >= start).expand(rows, -1)
    assert "last partial block" in clue_for(wrong) and f"{start:,}" in clue_for(wrong)


@given(st.integers(0, 2**31), st.floats(0.05, 1))
def test_scattered_errors_get_no_clue(seed, share):
    assert not clue_for(torch.rand(40, 100, generator=torch.Generator().manual_seed(seed)) < share)


def test_rows_past_a_limit():
    assert "up to row 100 " in clue_for((torch.arange(300) >= 100)[:, None].expand(-1, 16))


@pytest.mark.parametrize(
    ("name", "gate", "words"),
    [
        ("argmax/drops_nan", "EXC-01", "drops the NaN"),
        ("row_sum/narrow_accumulator", "PRC-02", "kept in float16"),
        ("layernorm/half_inside", "PRC-01", "float16"),
    ],
)
def test_findings_name_the_likely_cause(name, gate, words):
    assert any(words in (finding.cause or "") for finding in check_case(name, gates=gate).findings)


def test_a_dropped_tail_is_named_in_the_finding():
    subject = (
        kernel("2 * x").replace("triton.cdiv(x.numel(), 256)", "x.numel() // 256").replace("empty_like", "zeros_like")
    )
    assert "last partial block" in check(task("2 * x"), subject, gates="CMP-03").findings[0].cause


@pytest.mark.parametrize(
    ("old", "new", "words"),
    [
        ("x = x.contiguous()", "raise ValueError(os.path.dirname(__file__) + '/build/k.cu:28')", "ValueError: k.cu:28"),
        ("BLOCK=256)", "BLOCK=256, grid=1)", "JITFunction.run() got multiple values"),
    ],
    ids=["a build's folder", "a launch's arguments"],
)
def test_an_error_names_nothing_of_the_checkers(old, new, words):
    assert words in check(task("2 * x"), kernel("2 * x").replace(old, new), gates="CMP-01").findings[0].message
