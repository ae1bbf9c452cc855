"""Patterns replace the task's draws, and keep what the task does to them."""

import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from support import candidate, check, task

from kernelvet.probes import values
from kernelvet.probes.inputs import Inputs
from kernelvet.probes.probe import Call, Probe
from kernelvet.source import Source
from kernelvet.task.kernelbench import KernelBenchTask
from kernelvet.task.task import OWN

FINITE = [p for p in vars(values).values() if isinstance(p, values.Pattern) and p.finite]
FINITE += [values.scaled(1e6), values.offset(1000)]


def drawn(inputs, pattern, seed=0, **probe):
    source = Inputs(KernelBenchTask(Source("task", task("x", inputs, "n = 16"))), seed, OWN)
    return source.make(Probe(values=pattern, **probe), Call(OWN))


@given(st.sampled_from(FINITE), st.integers(0, 2**31))
def test_structure_survives_every_pattern(pattern, seed):
    inputs = "torch.rand(n, n).triu(), (lambda a: a + a.t())(torch.randn(n, n)), torch.randn(n, n).softmax(1)"
    triangular, symmetric, probabilities, mask, positive, labels = drawn(
        f"{inputs}, torch.rand(n) > 0.5, torch.rand(n) + 0.1, torch.randint(0, 5, (n,))", pattern, seed
    )
    assert not triangular.tril(-1).any()
    assert torch.equal(symmetric, symmetric.t())
    assert torch.allclose(probabilities.sum(1), torch.ones(16))
    assert mask.dtype == torch.bool
    assert (positive >= 0.1).all()
    assert labels.dtype == torch.int64 and labels.min() >= 0 and labels.max() < 5


@pytest.mark.parametrize(
    ("inputs", "free"),
    [
        ("torch.rand(n, n)", True),
        ("3 * torch.rand(n, n).tril()", True),
        ("(lambda p: p / p.sum())(torch.rand(n, n))", False),
        ("torch.empty(n, n).uniform_(0.5, 2)", False),
    ],
)
def test_a_uniform_draw_gets_both_signs_unless_the_task_needs_its_range(inputs, free):
    assert bool(drawn(inputs, values.SIGNED)[0].min() < 0) == free


def test_each_input_is_poisoned_in_turn():
    first, second = drawn("torch.randn(n), torch.rand(n)", values.one_element(math.nan), target=1)
    assert (first.isnan().sum(), second.isnan().sum()) == (0, 1)


def test_another_dtype_casts_floats_and_leaves_integers_and_scalars():
    x, ids, scale = drawn("torch.randn(n), torch.randint(0, 5, (n,)), 0.5", None, dtype=torch.bfloat16)
    assert (x.dtype, ids.dtype, scale) == (torch.bfloat16, torch.int64, 0.5)


def test_the_seed_alone_fixes_the_inputs():
    first, again, other = (drawn("torch.randn(n)", values.SIGNED, seed)[0] for seed in (1, 1, 2))
    assert torch.equal(first, again) and not torch.equal(first, other)


def test_integers_leave_their_range_only_where_the_reference_takes_that():
    inputs = "torch.randn(rows, cols), torch.randint(0, rows, (20,))"
    clamping = candidate("x[i.clamp(0, len(x) - 1)]", args="x, i")
    assert check(task("F.embedding(i, x)", inputs, args="x, i"), clamping, gates="CMP-01").verdict == "pass"
    report = check(task("x[i]", inputs, args="x, i"), clamping, gates="CMP-01")
    assert report.verdict == "fragile" and "values of -1" in report.findings[0].input


def test_large_integers_show_a_trip_through_float():
    reference = task("x + 1", "torch.randint(0, 100, (rows, cols))")
    assert "2**24 + 1" in check(reference, candidate("(x.float() + 1).long()"), gates="CMP-01").findings[0].input
