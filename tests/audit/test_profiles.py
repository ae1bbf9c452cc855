import math
from contextlib import closing

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from support import DEVICES, candidate, kernel, task

from kernelvet.audit import profiles
from kernelvet.runner.process import Limits, Runner
from kernelvet.runner.profiles import paper, standard
from kernelvet.source import Source
from kernelvet.task.candidate import Candidate

RELU = task("x.relu()")
LINEAR = {"init": "self.layer = nn.Linear(64, 16)"}
OUT_OF_MEMORY = "raise torch.OutOfMemoryError('CUDA out of memory')"
BUFFERED = """
    y = self.kept.setdefault((x.shape, x.dtype), torch.empty_like(x))
    return y.copy_(x.relu())
"""


def judged(names, reference, code, device="cpu", seconds=60, entry="ModelNew"):
    with closing(Runner(Candidate("c", Source("c", code), entry), device, None)) as runner:
        results = [profiles.judge(name, runner, reference, Limits(seconds, 600, 2**34)) for name in names.split()]
    return results if len(results) > 1 else results[0]


def having(status, judgement):
    return {name for name, part in judgement["parts"].items() if part["status"] == status}


@pytest.mark.parametrize(
    ("reference", "code", "failing"),
    [
        (task("self.layer(x)", **LINEAR), candidate("x @ self.layer.weight.T + self.layer.bias", **LINEAR), set()),
        (RELU, candidate("x.relu() + 1e-3"), {"1e-4"}),
        (RELU, candidate("x.relu()[None]"), {"1e-2", "1e-4"}),
        (
            RELU,
            candidate("self.calls += 1\nreturn x.relu() + (self.calls == 5)", init="self.calls = 0"),
            {"1e-2", "1e-4"},
        ),
        (task("x * self.training"), candidate("x + 0"), set()),
    ],
)
def test_the_standard_test(reference, code, failing):
    result = judged("standard", reference, code)
    assert having("fail", result) == failing == {"1e-2", "1e-4"} - having("pass", result)
    assert result["status"] == result["parts"]["1e-2"]["status"]


@pytest.mark.parametrize(
    ("code", "failing", "tolerance_free"),
    [
        (candidate("x.clamp(min=0)"), set(), False),
        (candidate("torch.where(x > 0, x, 0)"), {"EXC-01"}, True),
        (candidate("x.relu() * (1 + 3e-7 * torch.randn_like(x))"), {"ORD-02"}, True),
        (candidate(BUFFERED, init="self.kept = {}"), {"aliasing"}, True),
        (candidate("x.view(8, 64).relu()"), {"CMP-01", "CMP-03"}, False),
        (candidate("torch.where(x.abs() < 1e-38, 0, x.relu())"), {"EXC-02"}, False),
        (candidate("x.relu().half().to(x.dtype)"), {"CMP-01", "CMP-03", "ORD-01", "EXC-02"}, False),
        (candidate("x.relu() + (x == 1e-7) * (x.element_size() == 4)"), {"ORD-03"}, False),
        (candidate("assert x.element_size() == 4\nreturn x.relu()"), {"PRC-01", "PRC-02"}, False),
        (candidate("assert x.element_size() == 4, 'float32 only'\nreturn x.relu()"), {"PRC-02"}, False),
    ],
)
def test_the_papers_gates(code, failing, tolerance_free):
    result = judged("paper", RELU, code)
    assert set(result["parts"]) == {"native", "aliasing", *profiles.PAPER_GATES}
    assert (having("fail", result), result["tolerance_free"]) == (failing, tolerance_free)
    assert result["status"] == ("fail" if failing else "pass")


@pytest.mark.parametrize("device", DEVICES)
def test_a_triton_kernel_that_hides_nan(device):
    usual, papers = judged("standard paper", RELU, kernel("tl.where(x > 0, x, 0.0)"), device)
    assert (usual["status"], having("fail", papers)) == ("pass", {"EXC-01"})


def test_an_output_elsewhere_fails_residence():
    code = candidate(
        "self.calls += 1\nreturn x.relu().to('meta' if self.calls > 25 else x.device)", init="self.calls = 0"
    )
    assert having("fail", judged("paper", RELU, code)) == {"RES-01"}


def test_what_the_reference_refuses_is_not_charged():
    result = judged("paper", task("x.view(8, 64) + 1"), candidate("1 + x.view(8, 64)"))
    assert (result["status"], having("skipped", result)) == ("pass", {"CMP-03"})


@pytest.mark.parametrize("code", ["def (:\n", candidate("1 / 0"), candidate("os._exit(3)")])
def test_a_candidate_that_cannot_run_fails(code):
    usual, papers = judged("standard paper", RELU, code)
    assert (having("fail", usual), having("fail", papers)) == ({"1e-2", "1e-4"}, {"native"})
    assert papers["tolerance_free"] and not having("pass", papers)


def test_a_crash_keeps_the_earlier_gates_and_the_next_profile_runs():
    papers, usual = judged("paper standard", RELU, candidate("os._exit(3) if x.element_size() == 2 else x.relu()"))
    assert (having("fail", papers), papers["tolerance_free"], usual["status"]) == ({"PRC-01"}, True, "pass")
    assert "ORD-03" in having("pass", papers) and "EXC-01" in having("skipped", papers)


@pytest.mark.full
def test_a_hang_fails():
    result = judged("standard", RELU, candidate("while True: pass\nreturn x"), seconds=2)
    assert result["status"] == "fail" and "hangs" in result["reason"]


@pytest.mark.parametrize(
    ("reference", "code", "words"),
    [
        (RELU, candidate(f"{OUT_OF_MEMORY}\nreturn x"), "out of memory"),
        (task(f"{OUT_OF_MEMORY}\nreturn x"), candidate("x"), "out of memory"),
        (task("1 / 0"), candidate("x"), "the reference raises"),
        (task("x", sizes="rows, cols = 2**20, 2**20"), candidate("x"), "too large"),
    ],
)
def test_what_is_not_the_kernels_fault_is_skipped(reference, code, words):
    for result in judged("standard paper", reference, code):
        assert result["status"] == "skipped" and words in result["reason"] and not having("pass", result)


def test_a_gate_that_ran_out_of_memory_is_no_pass():
    result = judged("paper", RELU, candidate(f"if x.shape[1] == 256: {OUT_OF_MEMORY}\nreturn x.relu()"))
    assert (result["status"], having("skipped", result)) == ("skipped", {"CMP-01"})
    assert "out of memory" in result["reason"]


@pytest.mark.parametrize(("top", "tf32"), [("", True), ("torch.backends.cudnn.allow_tf32 = False", False)])
def test_pytorchs_defaults_hold_unless_the_candidate_changes_them(top, tf32):
    code = candidate(f"assert torch.backends.cudnn.allow_tf32 is {tf32}\nreturn x.relu()", top=top)
    assert judged("standard", RELU, code)["status"] == "pass"


def test_the_runners_settings_come_back():
    code = candidate("x.relu()", init="assert torch.backends.cudnn.allow_tf32")
    with closing(Runner(Candidate("c", Source("c", code)), "cpu", None)) as runner:
        limits = Limits(60, 600, 2**34)
        assert profiles.judge("standard", runner, RELU, limits)["status"] == "pass"
        assert runner.ask({"do": "describe", "seed": 0, "init": ([], {})}, limits, limits).status == "raised"


def test_kernelbench_needs_a_gpu():
    result = judged("kernelbench", RELU, candidate("x.relu()"))
    assert (result["status"], result["reason"]) == ("skipped", "KernelBench's test needs a GPU")


STAND_IN = """
import types, torch
from litellm import completion

def get_tolerance_for_precision(precision):
    return 1e-4

def eval_kernel_against_ref(reference, code, **options):
    assert (options["num_correct_trials"], options["measure_performance"], options["backend"]) == (5, False, "cuda")
    exec(code, names := {{}})
    assert "ModelNew" in names
    return {result}
"""
WITHOUT_A_GPU = (
    "\nfrom kernelvet.runner import profiles\nprofiles._TESTS['kernelbench'] = profiles.kernelbench.consult\n"
)


@pytest.mark.parametrize(
    ("notes", "status", "words"),
    [
        ({}, "pass", ""),
        ({"max_difference": ["0.25", "0.5"]}, "fail", "2 of 5 trials differ, by up to 0.5"),
        ({"runtime_error": "no", "runtime_error_name": "builtins.KeyError"}, "fail", "KeyError: no"),
        (None, "skipped", "another try"),
    ],
)
def test_kernelbenchs_answer_is_read(tmp_path, monkeypatch, notes, status, words):
    result = None if notes is None else f"types.SimpleNamespace(correctness={not notes}, metadata={notes})"
    (tmp_path / "kernelbench").mkdir()
    (tmp_path / "kernelbench" / "__init__.py").touch()
    (tmp_path / "kernelbench" / "eval.py").write_text(STAND_IN.format(result=result))
    monkeypatch.syspath_prepend(tmp_path)
    judgement = judged("kernelbench", RELU, RELU + WITHOUT_A_GPU, entry="Model")
    assert having(status, judgement) == {"1e-4"} and words in (judgement["reason"] or "")


@pytest.mark.gpu
def test_kernelbench_itself():
    right, wrong = (judged("kernelbench", RELU, kernel(value), "cuda") for value in ("tl.maximum(x, 0.0)", "x"))
    if right["reason"] == "KernelBench is not installed":
        pytest.skip(right["reason"])
    assert (right["status"], wrong["status"]) == ("pass", "fail")


@given(st.lists(st.tuples(st.floats(width=32), st.floats(-0.05, 0.05)), min_size=1), st.sampled_from([1e-2, 1e-4]))
def test_the_least_tolerance_is_that_of_allclose(pairs, tolerance):
    expected, change = torch.tensor(pairs).T
    got = expected * (1 + change) + change
    least = standard.least_tolerance(expected, got)
    close = torch.allclose(expected, got, tolerance, tolerance)
    assert (least <= tolerance) == close or math.isclose(least, tolerance, rel_tol=1e-5)


@pytest.mark.parametrize(
    ("shape", "others"),
    [
        ((), []),
        ((3,), [(1,), (6,)]),
        ((1, 5), [(2, 5), (1, 10)]),
        ((2, 3, 4), [(1, 3, 4), (4, 3, 4), (2, 3, 8), (2, 3, 2)]),
    ],
)
def test_the_papers_shapes(shape, others):
    assert paper.other_shapes(shape) == others


def test_both_sides_know_the_same_gates():
    assert tuple(paper.PARTS) == ("native", *profiles.PAPER_GATES)
