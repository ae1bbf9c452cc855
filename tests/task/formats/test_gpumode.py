import os
import sys
import types

import pytest
import torch
from formats_support import REFERENCE, SUBMISSION, drawn, gravest, loaded, problem, submission
from hypothesis import given
from hypothesis import strategies as st
from support import check, failed, said

from kernelvet import Contract, KernelvetError, UsageError
from kernelvet.probes.shapes import varied
from kernelvet.task import terms
from kernelvet.task.sizes import Sizer

RIGHT = "x, y, out = data\nout[:] = 2 * x + y\n"


def reference(data, result="data[0] * 2", keys="size", top=""):
    return (
        f"import torch\n{top}\ndef generate_input({keys}, seed):\n    return {data}\n"
        f"def ref_kernel(data):\n    return {result}\n"
    )


def test_a_buffer_may_be_written_though_the_reference_leaves_it_alone(tmp_path):
    task = problem(tmp_path, REFERENCE.replace("out[...] =", "out ="))
    assert check(task, SUBMISSION, gates="CMP-01,MEM-01,MEM-03", allow_torch=False).verdict == "pass"


def test_an_input_may_not_be_written(tmp_path):
    report = check(problem(tmp_path), submission(f"{RIGHT}y.zero_()\nreturn out"), gates="MEM-01")
    assert (report.verdict, gravest(report, "MEM-01").where) == ("broken", "y")


def test_a_buffer_must_be_written_whole(tmp_path):
    partly = submission("x, y, out = data\nout[1:] = (2 * x + y)[1:]\nreturn out")
    report = check(problem(tmp_path), partly, gates="MEM-03")
    assert (report.verdict, gravest(report, "MEM-03").where) == ("broken", "output at [0]")


def test_only_blank_tensors_that_the_reference_does_not_read_are_buffers(tmp_path):
    data = """[torch.empty(size).uniform_(), torch.zeros(size), torch.zeros(size),
        {"out": torch.empty(3, size, device="cuda").T.half()}, torch.mul(torch.rand(size), 2, out=torch.empty(size))]"""
    task, _ = loaded(problem(tmp_path, reference(data, "data[2].copy_(data[0] + data[1])")))
    filled, read, unread, nested, product = drawn(task)
    assert all(isinstance(value, torch.Tensor) for value in (filled, read, product))
    assert unread == {"output buffer": "zeros", "dtype": "float32", "shape": [4096], "stride": [1]}
    assert nested["out"] == {"output buffer": "empty", "dtype": "float16", "shape": [4096, 3], "stride": [1, 4096]}


def test_a_buffer_of_zeros_may_be_added_to(tmp_path):
    task = problem(tmp_path, reference("torch.randn(size), torch.zeros(size)"))
    assert check(task, submission("return data[1].add_(2 * data[0])"), gates="MEM-01,MEM-03").verdict == "pass"


@pytest.mark.parametrize("fault", ["out[-1] = 0", "raise KeyError(257)"])
def test_a_failure_on_any_listed_case_is_broken(tmp_path, fault):
    report = check(problem(tmp_path), submission(f"{RIGHT}if len(x) == 257: {fault}\nreturn out"), gates="CMP-03")
    assert report.verdict == "broken"
    assert "size = 257" in gravest(report, "CMP-03").input


def test_sizes_that_are_not_promised_are_tried_only_by_contract(tmp_path):
    task = problem(tmp_path, tests=[{"size": 48}, {"size": 64}])
    whole_tiles = submission(f"{RIGHT}out[len(x) // 16 * 16 :] = 0\nreturn out")
    report = check(task, whole_tiles, gates="CMP-03")
    assert (report.verdict, report.waivers) == ("pass", ["size is a multiple of 16, at least 48, at most 4096"])
    assert check(task, whole_tiles, gates="CMP-03", contract=Contract(sizes={"size": {"min": 1}})).verdict == "fragile"


@given(st.lists(st.integers(1, 40), min_size=1, max_size=4), st.sampled_from([1, 3, 16]))
def test_every_size_that_is_tried_has_what_the_listed_ones_share(tmp_path_factory, counts, step):
    sizes = [count * step for count in counts]
    code = reference("torch.randn(m, n)", "data * 2", "m, n")
    tests = [{"m": size, "n": size} for size in sizes]
    task, _ = loaded(problem(tmp_path_factory.mktemp("task"), code, tests=tests, benchmarks=None))
    assert {dict(case).get("m", max(sizes)) for case in [(), *task.listed]} == set(sizes)
    for tried in varied(Sizer(task), (), 2**19):
        m, n = drawn(task, **dict(tried))[0].shape
        assert m == n and m % step == 0 and min(sizes) <= m <= max(sizes)


def test_cases_that_are_too_large_or_ruled_out_are_not_run(tmp_path):
    task, _ = loaded(problem(tmp_path, benchmarks=[{"size": 1000}, {"size": 2**38}]))
    assert (task.own, task.left_out) == ({"size": 1000}, {f"size = {2**38}": "it is too large for a CPU"})
    terms.bind(task, Contract(sizes={"size": {"min": 200}}))
    assert task.listed == [(("size", 257),)]


def test_a_case_may_hold_text_and_leave_a_key_out(tmp_path):
    code = reference("torch.randn(size), kind", keys="size, kind='plain'").replace(", seed)", ", seed=0)")
    task, _ = loaded(problem(tmp_path, code, tests=[{"size": 8}], benchmarks=[{"size": 16, "kind": "odd"}]))
    assert [drawn(task, **dict(sizes))[1] for sizes in [(), *task.listed]] == ["odd", "plain"]


def test_integers_stay_in_their_range(tmp_path):
    task = problem(tmp_path, reference("torch.randn(size), torch.randint(size, (size,))", "data[0][data[1]]"))
    assert check(task, submission("return data[0][data[1].clamp(min=0)]"), gates="CMP-01").verdict == "pass"


def test_other_strides_are_a_note_and_other_dtypes_are_not_tried(tmp_path):
    report = check(problem(tmp_path), SUBMISSION, gates="MEM-04,PRC-01")
    assert (report.verdict, report.gates["MEM-04"].status) == ("pass", "note")
    assert list(report.gates["PRC-01"].measured["effective_bits"]) == ["float32"]
    assert failed(check(problem(tmp_path), SUBMISSION, gates="MEM-04", strict=True)) == {"MEM-04"}


@pytest.mark.parametrize(
    ("result", "verdict"),
    [("torch.from_numpy(data.numpy().cumsum())", "pass"), ("data.half().cumsum(0).float()", "fragile")],
)
def test_a_reference_in_float64_asks_for_float32(tmp_path, result, verdict):
    task = problem(tmp_path, reference("torch.rand(size) + 1", "data.to(torch.float64).cumsum(0)"))
    assert check(task, submission(f"return {result}"), gates="PRC-01").verdict == verdict


def test_shared_files_reach_both_sides_and_shadow_nothing_here(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "utils", ours := types.ModuleType("utils"))
    code, path = reference("torch.randn(size)", "data * GAIN", top="from utils import GAIN"), list(sys.path)
    task = problem(tmp_path / "problem", code, beside={"../utils.py": "GAIN = 3"})
    reply = f"Here:\n```python\n{submission('return GAIN * data', 'from utils import GAIN')}```\n"
    assert check(task, reply, gates="MEM-01,PRC-01").verdict == "pass"
    assert (sys.modules["utils"], "reference" in sys.modules, sys.path) == (ours, False, path)


def test_the_submission_is_not_run_here_and_cannot_read_the_reference(tmp_path, monkeypatch):
    task = problem(tmp_path / "problem")
    monkeypatch.syspath_prepend(task.parent)  # which the sandbox shows
    (task.parent / "submission.py").write_text(submission("return ref_kernel(data)", "from reference import *"))
    report = check(task, task.parent / "submission.py")
    assert (report.verdict, "withholds" in report.reason) == ("inconclusive", True)
    assert "def ref_kernel" not in loaded(task)[1].source.code
    reading = f"""
        sizes = []
        for name in ("task.yml", "reference.py"):
            with contextlib.suppress(OSError):
                sizes += [name] * bool(open({str(task.parent)!r} + "/" + name).read())
        raise ValueError(sizes)"""
    report = check(task, submission(reading, "import contextlib, os\nos.environ['IMPORTED'] = '1'"), gates="CMP-01")
    assert "IMPORTED" not in os.environ
    if "files" not in report.protections:
        pytest.skip("files cannot be hidden here")
    assert "ValueError: ['task.yml'] (line 10 of submission.py)" in said(report)


@pytest.mark.parametrize(
    ("code", "cause"),
    [("def custom_kernel(:\n", "SyntaxError"), ("def other(data):\n    pass\n", "defines no custom_kernel")],
)
def test_a_submission_that_does_not_build_is_broken(tmp_path, code, cause):
    report = check(problem(tmp_path), code)
    assert (report.verdict, cause in said(report), "(line" in said(report)) == ("broken", True, False)


def listing(name, source):
    return {"files": [{"name": "reference.py", "source": "reference.py"}, {"name": name, "source": source}]}


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"multi_gpu": True}, "multi_gpu is true"),
        ({"lang": "cu"}, "lang is 'cu'"),
        ({"files": None}, "files is missing"),
        ({"files": [{"name": "a.py", "source": "reference.py"}] * 65}, "the limit is 64"),
        ({"tests": [], "benchmarks": []}, "lists no tests"),
        ({"tests": [{"size": {"a": 1}}]}, r"tests\[0\].size is \{'a': 1\}"),
        ({"tests": [{"rows": 4}], "benchmarks": []}, "with rows = 4: TypeError"),
        ({"tests": [{"size": 2**36}], "benchmarks": []}, r"more than 2\^25 elements"),
        (listing("../a.py", "reference.py"), "without '..'"),
        (listing("a.py", "../../../far.py"), "at most two folders above"),
        (listing("a.py", "link.py"), "at most two folders above"),
        (listing("a.py", "../.hidden"), "hidden"),
        (listing("a.py", "absent.py"), "no file"),
        ({"reference": "def ref_kernel(:"}, "line 1: syntax error"),
        ({"reference": "import torch"}, "defines no generate_input"),
        ({"reference": f"import not_installed\n{REFERENCE}"}, "No module named 'not_installed'"),
        ({"reference": f"{REFERENCE}\ndef check_implementation(data, output): pass"}, "judges by properties"),
        ({"reference": reference("torch.randn(size), object()")}, r"object in data\[1\]"),
        ({"reference": reference("torch.randn(size).to(torch.float8_e5m2)")}, "float8_e5m2"),
    ],
)
def test_what_cannot_be_served_is_refused_with_the_cause(tmp_path, fields, cause):
    task = problem(tmp_path / "a" / "b" / "c", **fields)
    for file in (tmp_path / "far.py", task.parent.parent / ".hidden"):
        file.write_text("")
    (task.parent / "link.py").symlink_to(tmp_path / "far.py")
    with pytest.raises(KernelvetError, match=cause):
        loaded(task)


def test_arguments_for_other_kinds_of_task_are_refused(tmp_path):
    task = problem(tmp_path)
    for arguments, options, cause in (
        ((tmp_path / "reference.py", task), {}, "swapped"),
        ((task, torch.relu), {}, "as a path or as text"),
        ((task, SUBMISSION), {"entry": "Model"}, "nor an entry"),
        ((task, SUBMISSION), {"workload": "w.jsonl"}, "goes with a definition"),
        ((task, SUBMISSION), {"contract": Contract(dtypes=["float16"])}, "declares its own"),
    ):
        with pytest.raises(UsageError, match=cause):
            check(*arguments, **options)
