import re
from dataclasses import replace

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from support import candidate, check, task

import kernelvet
from kernelvet.counterexample import keeping, storage
from kernelvet.counterexample.symptom import without_numbers
from kernelvet.counterexample.values import fixed, window
from kernelvet.counterexample.words import listing

DOUBLE = task("2 * x")


def smallest(reference, subject, gate, **options):
    report = check(reference, subject, gates=gate, shrink=600, **options)
    return next(finding.smallest for finding in report.findings if finding.smallest)


@pytest.mark.parametrize("limit", [64, 100])
def test_finds_the_size_where_a_fault_starts(limit):
    words = smallest(DOUBLE, candidate(f"y = 2 * x\ny[:, {limit}:] = 0\nreturn y"), "CMP-03")
    assert f"float32[1, {limit + 1}]" in words
    assert f"x is all 0 but x[0, {limit}] = " in words


def test_a_rare_value_survives_a_smaller_shape():
    rare = candidate("torch.where((x > 2.5) & (x < 2.52), 0, 2 * x)")
    words = smallest(task("2 * x", sizes="rows, cols = 64, 256"), rare, "CMP-01")
    assert re.search(r"x = \[\[2\.5\d*\]\]", words)


def test_does_not_drift_to_a_fault_of_small_shapes():
    both = candidate("x.abs() + (x.shape[1] < 5)")
    assert "float32[1, 5]" in smallest(task("x.relu()", inputs="torch.rand(rows, cols)"), both, "CMP-01")


def test_does_not_drift_to_a_fault_of_simple_values():
    both = candidate("torch.where(x == 0, 7, 2 * x) + (x.shape[1] % 2) * (x.shape[1] > 2)")
    words = smallest(DOUBLE, both, "CMP-03")
    assert "float32[1, 3]" in words
    assert not re.search(r"[\[ ]0[,\]]", words.split("; ")[1])


def test_does_not_drift_to_a_refusal():
    words = smallest(DOUBLE, candidate("assert len(x) > 2\nreturn 3 * x"), "CMP-01")
    assert "float32[3, 1]" in words
    assert "raises" not in words


def test_keeps_the_tasks_structure(saved, tmp_path):
    reference = task("x @ x", inputs="torch.randn(n, n).tril()", sizes="n = 32")
    saved(reference, candidate("x @ x.mT"), "CMP-01")
    (x,) = storage.read(tmp_path / "saved/CMP-01").run.calls[0].inputs
    assert x.shape == (2, 2)
    assert torch.equal(x, x.tril())


def test_keeps_to_the_contract():
    contract = kernelvet.Contract(sizes={"cols": {"multiple_of": 16}}, ranges={"x": [0.5, 4]})
    words = smallest(DOUBLE, candidate("3 * x"), "CMP-01", contract=contract)
    assert "float32[1, 16]" in words
    assert "x is all 0.5" in words


def test_without_time_the_input_is_saved_as_it_is(saved, tmp_path):
    assert saved(DOUBLE, candidate("3 * x"), "CMP-01", shrink=0).smallest is None
    assert storage.read(tmp_path / "saved/CMP-01").run.calls[0].inputs[0].shape == (8, 64)


@pytest.mark.parametrize("broken", [None, "shrink", "capture", "save"])
def test_the_report_is_otherwise_the_same(broken, monkeypatch, tmp_path):
    def judged(**options):
        report = check(DOUBLE, candidate("assert len(x) > 2\nreturn 2 * x.abs()"), gates="CMP-01", **options)
        findings = [replace(finding, smallest=None, saved=None) for finding in report.findings]
        return (report.verdict, report.coverage, report.remarks, findings), report.findings[0].smallest

    if broken:
        monkeypatch.setattr(keeping, broken, lambda *args: 1 / 0)
    outcome, words = judged(save=tmp_path)
    assert outcome == judged()[0]
    assert ("ZeroDivisionError" in words) == bool(broken)


shapes = st.lists(st.integers(1, 6), min_size=1, max_size=3)


@given(st.data(), shapes)
def test_a_window_keeps_a_lone_value(data, shape):
    values = torch.zeros(shape, dtype=torch.float64)
    values[tuple(data.draw(st.integers(0, size - 1)) for size in shape)] = 3.0
    other = torch.Size(data.draw(st.integers(1, 9)) for _ in shape)
    assert window(values, other).shape == other
    assert window(values, other).max() == 3.0
    assert torch.equal(window(values, values.shape), values)


@given(*[st.lists(st.integers(0, 2), min_size=1, max_size=2)] * 2)
def test_a_patterns_name_fixes_its_values(first, second):
    one, other = (fixed({0: torch.tensor(values, dtype=torch.float64)}) for values in (first, second))
    assert (one == other) == (first == second)


@given(st.floats(width=32, allow_nan=False))
def test_a_listed_value_reads_back_exactly(value):
    text = listing("x", torch.tensor(value)).removeprefix("x = ")
    assert torch.tensor(float(text)).item() == value


def test_an_error_is_known_by_its_words_and_line():
    assert without_numbers("got 1,024 of -3 (line 7)") == without_numbers("got 2 of 0.5 (line 7)")
    assert without_numbers("bad (line 7)") != without_numbers("bad (line 17)")
    assert without_numbers("needs float16") != without_numbers("needs float32")
