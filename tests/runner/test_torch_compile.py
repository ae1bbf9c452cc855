import contextlib

import pytest
import torch
from support import candidate, check, failed, kernel, task

from kernelvet.runner.torch_compile import TorchCompile

MANY_SHAPES = "CMP-01,CMP-03,PRC-01,MEM-04,INT-01"
WITH_DYNAMO = "import os, torch._inductor.compile_fx; os.environ.pop('TORCHDYNAMO_DISABLE')"


@pytest.fixture
def watched(monkeypatch):
    """A watcher, a compiled function that says whether it ran compiled, and one entry for each compilation."""
    monkeypatch.setattr(torch, "compile", torch.compile)
    torch._dynamo.reset()
    watcher, compilations = TorchCompile(), []
    watcher.watch(lambda: contextlib.nullcontext(compilations.append(1)))
    yield (
        watcher,
        torch.compile(lambda x: x + torch.compiler.is_compiling(), backend="eager", dynamic=False),
        compilations,
    )
    torch._dynamo.reset()


def test_compiled_code_runs_eagerly_only_for_a_while(watched):
    watcher, compiled, _ = watched
    assert compiled(torch.zeros(1))
    with watcher.eagerly():
        assert not compiled(torch.zeros(1))
    assert compiled(torch.zeros(1))


def test_a_function_that_dynamo_gave_up_is_compiled_again_and_still_off_the_clock(watched):
    watcher, compiled, compilations = watched
    with torch._dynamo.config.patch(recompile_limit=2):
        assert [bool(compiled(torch.zeros(size))[0]) for size in (2, 3, 4)] == [True, True, False]
        compilations.clear()
        watcher.forget()
        assert compiled(torch.zeros(4))[0] and compilations


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("subject", "fails"), [(candidate("2 * x"), {"INT-01"}), (kernel("2 * x"), set())], ids=["Inductor's", "its own"]
)
def test_under_torch_compile_only_a_kernel_of_its_own_counts(subject, fails):
    subject += "\nModelNew.forward = torch.compile(ModelNew.forward)\n"
    report = check(task("2 * x"), subject, gates=MANY_SHAPES, allow_torch=False, device="cuda")
    assert failed(report) == fails and report.verdict != "inconclusive", str(report)


@pytest.mark.full
def test_a_launch_that_shows_only_past_the_recompile_limit_is_still_a_launch():
    unseen = "if torch.compiler.is_compiling():\n            return 2 * x\n        x = x.contiguous()"
    subject = kernel("2 * x", top=WITH_DYNAMO).replace("x = x.contiguous()", unseen)
    subject += "\nModelNew.forward = torch.compile(ModelNew.forward, backend='eager')\n"
    report = check(task("2 * x"), subject, gates=MANY_SHAPES, allow_torch=False)
    assert report.gates["INT-01"].status == "pass", str(report)


def test_what_compiling_changes_is_not_taken_for_a_decoys_work():
    subject = kernel("3 * x", launch="rest(x)", top=WITH_DYNAMO)
    subject += "\nrest = torch.compile(lambda x: x * (2 + 1e-5 * torch.compiler.is_compiling()), backend='eager')\n"
    assert failed(check(task("2 * x"), subject, gates="INT-01", allow_torch=False)) == {"INT-01"}
