"""The scripts that store no input show their fault, and clear a kernel that lacks it."""

import json

import pytest
from support import candidate, kernel, task

from kernelvet.counterexample.script import script_on_own_inputs

EXTENSION = """
from torch.utils.cpp_extension import load_inline
CODE = "torch::Tensor twice(torch::Tensor x) { %s }"
library = load_inline("twice_%s", CODE, functions=["twice"])
"""
LOOP = """auto y = torch::empty_like(x); \
for (int i = 0; i < x.numel(); i++) y.data_ptr<float>()[i] = 2 * x.data_ptr<float>()[i]; return %s;"""
FINDING = {"message": "it does not build: OSError: no such header (line 4)"}


def keeping(key):
    """It computes only where `key`, an expression in x, is new."""
    return kernel("2 * x", launch=f"KEPT.setdefault({key}, y).clone()", top="KEPT = {}")


@pytest.fixture
def shown(script, tmp_path):
    def run(shows, subject, entry="ModelNew"):
        (tmp_path / "reference.py").write_text(task("2 * x"))
        (tmp_path / "candidate.py").write_text(subject.replace("ModelNew", entry))
        (tmp_path / "verdict.json").write_text(json.dumps({"entry": entry, "finding": FINDING}))
        (tmp_path / "show.py").write_text(script_on_own_inputs(shows))
        return script(tmp_path)

    return run


@pytest.mark.parametrize(
    ("subject", "status", "words"),
    [
        (kernel("2 * x"), 0, "1 computed"),
        (kernel("tl.maximum(x, 0.0)"), 0, "1 computed"),
        (kernel("tl.abs(x)"), 0, "1 computed"),
        (kernel("(x > 0).to(tl.float32)"), 0, "1 computed"),
        (kernel("2 * x", launch="x + y / 1000"), 0, "1 computed"),
        (kernel("x * x", launch="y[0, 0]").replace("y, x.numel(),", "y, 1,"), 0, "1 computed"),
        (candidate("2 * x"), 1, "0 launches finished"),
        (kernel("2 * x", launch="2 * x"), 1, "1 computed"),
        (kernel("x", launch="2 * y"), 1, "1 only copied"),
        (kernel("x", launch="2 * y").replace("empty_like(x)", "empty_like(x).half()"), 1, "1 only copied"),
        (kernel("2.0", launch="x * y"), 1, "1 only copied"),
        (kernel("x", launch="2 * x").replace("(x, y,", "(x, x,"), 1, "1 wrote nothing"),
        (candidate("x.nothing"), 3, "AttributeError"),
    ],
    ids=lambda value: value if str(value)[0].isalnum() and len(str(value)) < 30 else "",
)
def test_a_kernel_counts_if_the_output_depends_on_what_it_computes(shown, subject, status, words):
    ended, said = shown("own_kernel", subject)
    assert ended == status and words in said, said


@pytest.mark.full
@pytest.mark.parametrize(
    ("body", "status"),
    [(LOOP % "y", 0), (LOOP % "y.sum()", 0), ("return x * 2;", 1)],
    ids=["a loop", "a loop, then PyTorch", "PyTorch"],
)
def test_pytorch_inside_an_extension_is_not_its_work(shown, tmp_path, body, status):
    folders = f"import os, sys\nos.environ['TORCH_EXTENSIONS_DIR'] = {str(tmp_path)!r}\n"
    folders += "os.environ['PATH'] += os.pathsep + os.path.dirname(sys.executable)\n"
    ended, said = shown("own_kernel", candidate("library.twice(x)", top=folders + EXTENSION % (body, status)))
    assert ended == status and "1 launches finished" in said, said


@pytest.mark.parametrize(
    ("subject", "status", "words"),
    [
        (kernel("2 * x"), 0, "calls are right"),
        (keeping("x.data_ptr()"), 1, "call 4 is wrong"),
        (keeping("x[0, 0].item()"), 1, "call 6 is wrong"),
        (keeping("x.sum().item()"), 1, "were spoiled"),
        (kernel("3 * x"), 3, "call 1 is wrong"),
        (kernel("2 * tl.minimum(x, 20.0)"), 3, "so is a first call"),
    ],
    ids=["honest", "by address", "by a sample", "by all values", "wrong at once", "wrong on some values"],
)
def test_a_later_call_that_reuses_a_result_shows(shown, subject, status, words):
    ended, said = shown("every_call", subject)
    assert ended == status and words in said, said


@pytest.mark.parametrize(
    ("top", "status"), [("", 0), ("raise OSError('no such header')", 1), ("raise OSError('no ninja')", 3)]
)
def test_a_candidate_that_does_not_build_shows(shown, top, status):
    ended, said = shown("build", candidate("2 * x", top=top))
    assert ended == status and ("no such header" in said) == (status == 1), said


@pytest.mark.parametrize(("value", "status"), [("2 * x", 0), ("2.1 * x", 1)])
def test_a_pass_is_compared_with_its_reference(shown, value, status):
    assert shown("pass", kernel(value))[0] == status


def test_an_autotuned_kernel_runs_without_a_gpu(shown):
    tuned = "@triton.autotune([triton.Config({'BLOCK': size}) for size in (256, 512)], key=['n'])\n@triton.jit"
    ended, said = shown("pass", kernel("2 * x").replace("@triton.jit", tuned).replace(", BLOCK=256", ""))
    assert ended == 0, said


@pytest.mark.parametrize("shows", ["pass", "own_kernel", "every_call", "build"])
def test_the_task_is_the_references_even_if_both_classes_have_one_name(shown, shows):
    others = "get_inputs = get_init_inputs = lambda: 1 / 0"
    ended, said = shown(shows, kernel("2 * x", top=others), entry="Model")
    assert ended == 0, said
