"""The mutation test's own parts."""

import ast
import subprocess
import sys

import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import CASES, ROOT

sys.path.append(str(ROOT / "benchmarks"))

import mutants as tool
from mutants_edits import OPERATORS, mutants, sample

KERNEL = """
@triton.jit
def kernel(x_ptr, y_ptr, m, n, sm, sn, BLOCK: tl.constexpr):  # é
    row = tl.program_id(0).to(tl.int64)
    total = tl.zeros([BLOCK], tl.float32)
    for start in range(0, n, BLOCK):
        at = start + tl.arange(0, BLOCK)
        x = tl.load(x_ptr + row * sm + at * sn, mask=(at < n) & (row < m), other=0.0).to(tl.float32)
        total += tl.where(x < 0, 0.0, x) * 0.70710678
    tl.store(y_ptr + row, tl.sum(total, 0) / n * m)

def launch(x, y, n):
    if n < 1:
        return "é", triton.cdiv(n, 64), x.contiguous()
"""
ALL = list(mutants("task/case", KERNEL))


@pytest.mark.parametrize(
    ("operator", "code"),
    [
        ("mask_dropped", "(tl.load(x_ptr + row * sm + at * sn)).to"),
        ("mask_term_dropped", "mask=(row < m), other"),
        ("bound_off_by_one", "at <= n"),
        ("count_off_by_one", "range(0, n - 1, BLOCK)"),
        ("count_off_by_one", "(tl.sum(total, 0) / (n - 1)) * m"),
        ("wrong_fill", "other=(1.0)"),
        ("narrow_accumulator", "0.70710678).to(tl.float16).to(total.dtype)"),
        ("swapped_strides", "row * sn + at * sm"),
        ("stride_ignored", "row * sm + (at),"),
        ("int64_dropped", "row = (tl.program_id(0))\n"),
        ("nan_dropped", "tl.maximum(x, 0.0)"),
        ("guard_dropped", "total += (x) *"),
        ("term_dropped", "(tl.sum(total, 0) / n))"),
        ("constant_rounded", "(0.707)"),
        ("cdiv_floored", '"é", (n // 64), x'),
        ("contiguous_dropped", "64), (x)\n"),
    ],
)
def test_each_operator_makes_its_edit(operator, code):
    assert any(code in mutant.source for mutant in ALL if mutant.operator == operator)


def test_kernel_edits_leave_host_code_alone():
    assert all("if n < 1:" in mutant.source for mutant in ALL)


def test_every_mutant_of_the_cases_is_one_distinct_edit():
    used = set()
    for original in tool.originals()[::3]:
        made = list(mutants(original.case, original.source))
        trees = {ast.dump(ast.parse(source)) for source in (original.source, *(m.source for m in made))}
        assert len(trees) == len({mutant.id for mutant in made}) + 1
        for mutant in made:
            lines = zip(original.source.splitlines(), mutant.source.splitlines(), strict=True)
            assert [number for number, (old, new) in enumerate(lines, 1) if old != new] == [mutant.line]
            used.add(mutant.operator)
    assert used == set(OPERATORS)


@given(st.integers(), st.integers(0, 60), st.permutations(ALL))
def test_a_sample_depends_only_on_its_seed_and_grows_at_its_end(seed, count, shuffled):
    everything = sample(ALL, len(ALL), seed)
    assert set(everything) == set(ALL)
    assert sample(shuffled, count, seed) == everything[:count]


@pytest.mark.parametrize(
    ("verdict", "reading", "counted"),
    [
        ("fragile", None, "caught"),
        ("pass", None, "unread"),
        ("inconclusive", None, "unread"),
        ("pass", "gpu_only", "gpu_only"),
        ("pass", "caught", "miss"),
        ("broken", "miss", "caught"),
        ("broken", "equivalent", "equivalent"),
    ],
)
def test_only_a_conviction_of_a_faulty_mutant_is_a_catch(verdict, reading, counted):
    name = ALL[0].id
    readings = {name: {"class": reading}} if reading else {}
    assert tool.classify(ALL[0], {name: {"outcome": verdict}}, readings) == counted


def test_the_standard_test_forgives_what_a_gpu_would(tmp_path):
    source = (CASES / "argmax" / "first_index.py").read_text()
    edits = {
        "passes": (', mask=cols < n, other=-float("inf"))', ", mask=(cols < n) | (row == 15))"),  # a stray read
        "fails": ("row * n", "row"),
        "does not compile": ("tl.arange(0, BLOCK)", "tl.arange(0, BLOCK - 1)"),
        "raises": ("0 < n", "n < 0"),
    }
    for outcome, edit in edits.items():
        assert edit[0] in source
        (tmp_path / f"{outcome}.py").write_text(source.replace(*edit))
    script = (
        "import sys, mutants_standard as m\nfor file in sys.argv[2:]: print(m.standard_test(sys.argv[1], file, 'cpu'))"
    )
    files = [CASES / "argmax" / "reference.py", *(tmp_path / f"{outcome}.py" for outcome in edits)]
    run = subprocess.run(
        [sys.executable, "-c", script, *files], cwd=ROOT / "benchmarks", capture_output=True, text=True
    )
    assert run.stdout.splitlines() == list(edits), run.stderr


@pytest.mark.parametrize(
    ("unedited", "counted"), [("pass", "fragile"), ("inconclusive", "fragile"), ("fragile", "pass"), (None, "pass")]
)
def test_a_gpus_conviction_counts_only_where_the_unedited_kernel_got_none(unedited, counted):
    parent = tool.originals()[0]
    mutant = next(iter(mutants(parent.case, parent.source)))
    on_a_gpu = {mutant.id: {"outcome": "fragile"}} | ({parent.id: {"outcome": unedited}} if unedited else {})
    merged = tool._with_gpu_rows({mutant.id: {"outcome": "pass"}}, on_a_gpu, [parent], [mutant])
    assert merged[mutant.id]["outcome"] == counted
