"""Folders of pairs, and KernelBench's runs."""

import json

import pytest

from kernelvet.audit.item import Item, digest
from kernelvet.audit.sources import open_source
from kernelvet.errors import UsageError
from kernelvet.source import MAX_BYTES

OLD, NEW = "class Model:\n    pass\n", "class ModelNew:\n    pass\n"


def write(root, files):
    for name, content in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return str(root)


def test_pairs_have_absolute_paths_and_share_a_problem_with_the_same_reference(tmp_path, monkeypatch):
    windows = OLD.replace("\n", "\r\n").encode("utf-16")
    write(
        tmp_path, {"a/reference.py": OLD, "a/candidate.py": NEW, "b/c/Reference.py": windows, "b/c/CANDIDATE.py": NEW}
    )
    monkeypatch.chdir(tmp_path)
    source = open_source(".")
    first, second = source
    paths = (str(tmp_path / "a/reference.py"), str(tmp_path / "a/candidate.py"))
    assert first == Item("a", digest(OLD)[:12], OLD, NEW, paths=paths)
    assert (second.id, second.problem, second.reference, source.count) == ("b/c", first.problem, OLD, 2)


def test_one_reference_serves_every_candidate_but_no_helper(tmp_path):
    files = {"reference.py": OLD, "fast.py": NEW, "broken.py": "class ModelNew(:", "candidate_2.py": "nothing"}
    write(tmp_path, files | {"helper.py": "def f(): ...", "own.py": "class Own: ...", "._fast.py": b"\0"})
    assert [item.id for item in open_source(str(tmp_path))] == ["broken", "candidate_2", "fast"]
    assert [(item.id, item.entry) for item in open_source(str(tmp_path), entry="Own")][1] == ("own", "Own")


def test_an_incomplete_pair_is_a_bad_row(tmp_path):
    files = {f"{name}/reference.py": OLD for name in "acde"} | {"b/candidate.py": NEW, "e/candidate.py": NEW}
    write(tmp_path, files | {"c/candidate.py": "#" * (MAX_BYTES + 1)})
    (tmp_path / "d/candidate.py").symlink_to("gone")
    *bad, good = source = open_source(str(tmp_path))
    causes = ["no candidate", "no reference.py", "limit of 2 MiB", "does not exist"]
    assert [(item.id, cause in item.error) for item, cause in zip(bad, causes)] == [(name, True) for name in "abcd"]
    assert (good.candidate, source.count) == (NEW, 5)


def test_links_are_followed_but_not_in_circles_and_an_audit_is_not_its_own_source(tmp_path):
    write(tmp_path, {"elsewhere/reference.py": OLD, "elsewhere/candidate.py": NEW})
    write(tmp_path, {"pairs/out/audit.json": "{}", "pairs/out/kernels/ab/cd.py": NEW})
    (tmp_path / "pairs/linked").symlink_to(tmp_path / "elsewhere")
    (tmp_path / "pairs/up").symlink_to(tmp_path)
    (tmp_path / "elsewhere/back").symlink_to(tmp_path / "pairs")
    assert [item.id for item in open_source(str(tmp_path / "pairs"))] == ["linked"]


def kernel(run, level, problem, sample=0):
    return f"runs/{run}/level_{level}_problem_{problem}_sample_{sample}_kernel.py"


@pytest.fixture
def bench(tmp_path):
    problems = {f"KernelBench/level{level}/{n}_Op.py": f"{OLD}# {level} {n}\n" for level in (1, 2) for n in (1, 10, 2)}
    results = {"2": [{"sample_id": 1, "correctness": False}, {"sample_id": 0, "correctness": True}]}
    kernels = [kernel("new", 1, *which) for which in [(10, 0), (2, 0), (2, 1), (99, 0)]]
    write(tmp_path, problems | dict.fromkeys(kernels, NEW) | {"runs/new/eval_results.json": json.dumps(results)})
    return tmp_path


@pytest.mark.parametrize("given", ["runs", "runs/new"])
@pytest.mark.parametrize("references", [".", "KernelBench", "KernelBench/level1"])
def test_a_run_is_joined_to_its_problems_and_results(bench, given, references):
    *good, bad = source = open_source(str(bench / given), references=bench / references)
    assert good == [
        Item("new/level_1_problem_2_sample_0", "l1_p2", f"{OLD}# 1 2\n", NEW, accepted=True),
        Item("new/level_1_problem_2_sample_1", "l1_p2", f"{OLD}# 1 2\n", NEW, accepted=False),
        Item("new/level_1_problem_10_sample_0", "l1_p10", f"{OLD}# 1 10\n", NEW),
    ]
    assert "no problem 99 of level 1" in bad.error and source.count == 4


def test_results_of_the_first_release_count_unless_the_run_mixes_levels(bench):
    results = json.dumps({"1": {"sample_id": 0, "correctness": True}})
    write(bench, {kernel("old", 2, 1): NEW, "runs/old/eval_results.json": results})
    assert [item.accepted for item in open_source(str(bench / "runs/old"), references=bench)] == [True]
    write(bench, {kernel("old", 1, 1): NEW})
    assert [item.accepted for item in open_source(str(bench / "runs/old"), references=bench)] == [None, None]


def test_kernelbench_samples_are_a_tree_of_json(bench):
    sample = json.dumps({"level": 2, "problem_id": "10", "kernel": NEW, "correct": True}, indent=2)
    given = write(bench / "samples", {"m/problem_10/kernel.json": sample, "m/problem_11/kernel.json": sample[:-9]})
    good, bad = source = open_source(given, references=bench)
    assert good == Item("m/problem_10", "l2_p10", f"{OLD}# 2 10\n", NEW, accepted=True)
    assert (bad.id, "not JSON" in bad.error, source.count) == ("m/problem_11", True, 2)
    with pytest.raises(UsageError, match="pass --references"):
        open_source(given)


@pytest.mark.parametrize(
    ("given", "references", "preset", "cause"),
    [
        ("runs", None, None, "pass --references"),
        ("runs", "nowhere", None, "does not exist"),
        ("runs", "runs", None, "holds no problem files"),
        ("runs", "KernelBench/level2", None, "none of the problems"),
        ("runs", ".", "sakana", "are for tables"),
        ("torn", ".", None, r"eval_results\.json cannot be read"),
        ("KernelBench", None, None, "holds no kernels"),
        ("lone", None, None, "defines ModelNew"),
        ("lone", ".", None, "drop --references"),
    ],
)
def test_misuse_is_refused_at_once(bench, given, references, preset, cause):
    write(bench, {f"torn/{kernel('a', 1, 1)}": NEW, "torn/runs/a/eval_results.json": "{", "lone/reference.py": OLD})
    with pytest.raises(UsageError, match=cause):
        open_source(str(bench / given), references=references and bench / references, preset=preset)
