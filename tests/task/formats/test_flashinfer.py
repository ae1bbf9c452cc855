import json
import os

import pytest
import torch
from formats_support import definition, drawn, gravest, loaded, solution, tensor, workloads
from safetensors.torch import save_file
from support import check, said

from kernelvet import KernelvetError
from kernelvet.probes.shapes import varied
from kernelvet.task.sizes import Sizer

VAR = {"type": "var"}
GATHER = {
    "axes": {"rows": VAR, "count": VAR},
    "inputs": {"x": tensor("rows"), "at": tensor("count", dtype="int32"), "gain": tensor()},
    "outputs": {"y": tensor("count")},
    "reference": "def run(x, at, gain):\n    return x[at] * gain\n",
}


def stored(path, key="at"):
    return {"at": {"type": "safetensors", "path": path, "tensor_key": key}, "gain": {"type": "scalar", "value": 2.5}}


@pytest.fixture
def data_set(tmp_path):
    """Its definition. It has two workloads with stored indices."""
    (root := tmp_path / "set").joinpath("blob").mkdir(parents=True)
    save_file({"at": torch.tensor([4, 0, 2]).int(), "more": torch.tensor([8, 1, 1, 7]).int()}, root / "blob/i.st")
    entries = ({"rows": 5, "count": 3}, stored("./blob/i.st")), ({"rows": 9, "count": 4}, stored("blob/i.st", "more"))
    workloads(root / "workloads/op/twice.jsonl", *entries)
    return definition(root / "definitions/op", **GATHER)


@pytest.mark.parametrize(
    ("body", "gate", "where"),
    [
        ("return 2 * x, x.sum(1)", "PRC-01,MEM-03", "output['total'] at [0]"),
        ("y[:], total[1:] = 2 * x, x.sum(1)[1:]", "MEM-03", "output['total'] at [0]"),
        ("total[:] = x.sum(1); y[:] = x.mul_(2)", "MEM-01", "x"),
    ],
)
def test_the_destinations_and_nothing_else_must_be_written(tmp_path, body, gate, where):
    report = check(definition(tmp_path), solution(f"def run(x, y, total): {body}"), gates=gate)
    assert (report.verdict, gravest(report, gate[-6:]).where) == ("broken", where)


def test_what_a_solution_returns_counts_only_without_destinations(tmp_path):
    writes = solution("def run(x, y, total):\n    y[:], total[:] = 2 * x, x.sum(1)\n    return x")
    returns = solution("def run(x): return 2 * x, x.sum(1)", destination_passing_style=False)
    for right in (writes, returns):
        assert check(definition(tmp_path), right, gates="PRC-01,MEM-01,MEM-03").verdict == "pass"


@pytest.mark.parametrize(
    ("candidate", "cause"),
    [
        (solution("def run(x): return 2 * x, x.sum(1)"), "unless destination_passing_style is false"),
        (solution("def run(x): return 2 * x", destination_passing_style=False), "1 value(s) for the outputs y, total"),
        (solution("from .lib.a import run", [("lib/a.py", "\ndef run(*_): 1 / 0")]), "(line 2 of lib/a.py)"),
    ],
)
def test_a_solution_that_cannot_be_called_is_told_why(tmp_path, candidate, cause):
    report = check(definition(tmp_path), candidate, gates="CMP-01")
    assert report.verdict == "broken"
    assert cause in said(report)


def test_a_solution_holds_nothing_of_the_reference(tmp_path):
    path = definition(tmp_path, reference="def run(x):\n    return 2 * x, x.sum(1)  # the answer")
    task, candidate = loaded(path)
    assert ("the answer" in task.source.code, "the answer" in candidate.source.code) == (True, False)
    assert (candidate.withheld, candidate.source.path) == ((str(path.resolve()),), None)


def test_var_axes_vary_within_the_constraints_and_const_axes_never(tmp_path):
    fields = {
        "axes": {"rows": VAR, "more": VAR, "cols": {"type": "const", "value": 8}},
        "inputs": {"x": tensor("rows", "cols"), "pool": tensor("more", "cols")},
        "constraints": ["pool.shape[0] > rows", "rows % 2 == 0"],
        "reference": "def run(x, pool):\n    return x + pool.sum(0), x.sum(1)\n",
    }
    task, _ = loaded(definition(tmp_path, **fields))
    shapes = {tuple(t.shape for t in drawn(task, **dict(sizes))) for sizes in varied(Sizer(task), (), 2**19)}
    assert len(shapes) > 3
    assert all(0 < x[0] < pool[0] and x[0] % 2 == 0 and x[1] == pool[1] == 8 for x, pool in shapes)


def test_a_fault_at_a_size_that_no_workload_has_is_fragile(tmp_path):
    skips_one = solution("def run(x, y, total):\n    y[:], total[:] = 2 * x, x.sum(1) * (len(x) > 1)")
    assert check(definition(tmp_path), skips_one, gates="CMP-03").verdict == "fragile"
    listed = workloads(tmp_path / "w.jsonl", ({"rows": 1}, {}), ({"rows": 9}, {}))
    assert check(definition(tmp_path), skips_one, gates="CMP-03", workload=listed).verdict == "broken"


def test_stored_indices_keep_their_values_and_their_sizes(data_set):
    trusting = """
        def run(x, at, gain, y):
            y[:] = x[at] * 2.5 * ((len(x), at.tolist()) in [(5, [4, 0, 2]), (9, [8, 1, 1, 7])])"""
    report = check(data_set, solution(trusting), gates="CMP-01,CMP-03")
    assert (report.verdict, report.gates["CMP-03"].probes) == ("pass", 1)
    report = check(data_set, solution(trusting.replace("[4, 0, 2]", "[]")), gates="CMP-03")
    assert report.verdict == "broken"
    assert "workload = 1" in gravest(report, "CMP-03").input


def test_a_workload_whose_tensors_are_missing_is_listed_as_not_tried(data_set):
    entries = ({"rows": 5, "count": 3}, stored("blob/i.st")), ({"rows": 9, "count": 4}, stored("blob/gone.st"))
    task, _ = loaded(data_set, workload=workloads(data_set.parents[2] / "w.jsonl", *entries))
    assert ["gone.st is missing" in reason for reason in task.left_out.values()] == [True]


def test_a_data_set_in_a_download_cache_is_read_through_its_links(data_set, tmp_path):
    root = data_set.parents[2]
    (tmp_path / "blobs").mkdir()
    for number, file in enumerate([path for path in root.rglob("*") if path.is_file()]):
        file.symlink_to(file.rename(tmp_path / "blobs" / str(number)))
    assert drawn(loaded(data_set)[0])[1].tolist() == [8, 1, 1, 7]


@pytest.mark.parametrize(
    ("axes", "inputs", "cause"),
    [
        ({}, stored("../far.st"), "inside the data set"),
        ({}, stored("link.st"), "inside the data set"),
        ({}, stored(os.devnull), "inside the data set"),
        ({}, stored("pointer.st"), "Git LFS pointer"),
        ({}, stored("blob/i.st", "other"), "'other' cannot be read"),
        ({}, stored("blob/i.st", "more"), r"int32\[4\], but .* int32\[3\]"),
        ({}, {"y": {"type": "random"}}, "inputs.y is no input"),
        ({}, {"gain": {"type": "scalar", "value": "2"}}, "finite number"),
        ({"rows": None}, {}, "entry 1: workload.axes.rows is missing"),
        ({"rows": -1}, {}, "from 0"),
    ],
)
def test_a_bad_workload_is_refused_with_the_cause(data_set, tmp_path, axes, inputs, cause):
    root = data_set.parents[2]
    (tmp_path / "far.st").write_bytes((root / "blob/i.st").read_bytes())
    (root / "link.st").symlink_to(tmp_path / "far.st")
    (root / "pointer.st").write_text("version https://git-lfs.github.com/spec/v1\n")
    with pytest.raises(KernelvetError, match=cause):
        loaded(data_set, workload=workloads(root / "w.jsonl", ({"rows": 5, "count": 3} | axes, inputs)))


@pytest.mark.parametrize(
    ("fields", "candidate", "cause"),
    [
        ({}, solution(language="cuda"), "language is 'cuda'; kernelvet serves only python, triton"),
        ({}, solution(entry_point="other.py::run"), "among the sources"),
        ({}, solution(others=[("../a.py", "")]), "without '..'"),
        ({}, solution(others=[("/a.py", "")]), "relative path"),
        ({}, solution(others=[("main.py/a.py", "")]), "no other source has"),
        ({}, solution(others=[(f"{n}.py", "#" * 2**16) for n in range(33)]), "limit of 2 MiB"),
        ({}, "def run(x):\n    pass\n", "cannot be read as JSON"),
        ({"name": "other"}, None, "the definition's name, 'other'"),
        ({"op_type": "sampling"}, None, "judged by its distribution"),
        ({"inputs": {"x": tensor("rows", dtype="float4_e2m1")}}, None, "inputs.x.dtype is 'float4_e2m1'"),
        ({"inputs": {"x": tensor("depth")}}, None, "one of the axes"),
        (GATHER, None, "valid for at, gain; give a --workload"),
        ({"constraints": ["rows < cols < rows"]}, None, "meet its constraint 'rows < cols < rows'"),
        ({"axes": {"rows": VAR, "cols": {"type": "const", "value": 2**30}}}, None, r"more than 2\^25 elements"),
        ({"reference": "def go(x): pass"}, None, "defines no run"),
        ({"outputs": {"y": tensor("rows")}}, None, r"returns 2 value\(s\)"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_what_cannot_be_served_is_refused_with_the_cause(tmp_path, fields, candidate, cause):
    with pytest.raises(KernelvetError, match=cause):
        loaded(definition(tmp_path, **fields), candidate)


def test_swapped_files_and_another_definitions_workloads_are_refused(tmp_path):
    (tmp_path / "solution.json").write_text(solution())
    with pytest.raises(KernelvetError, match="swapped"):
        loaded(tmp_path / "solution.json", definition(tmp_path))
    (tmp_path / "w.jsonl").write_text(json.dumps({"definition": "other", "workload": {}}))
    with pytest.raises(KernelvetError, match="no workload for the definition 'twice'"):
        loaded(definition(tmp_path), workload=tmp_path / "w.jsonl")
