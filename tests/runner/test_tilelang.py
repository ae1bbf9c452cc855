"""TileLang's kernels, which only a GPU can run."""

import importlib
import importlib.util
import sys

import pytest
from support import candidate, check, starting_with, task

from kernelvet.runner.imports import after_import

DOUBLING = candidate(
    """
    x = x.contiguous()
    y = torch.empty_like(x)
    doubling()(x.view(-1), y.view(-1))
    return y
    """,
    top="""
    import tilelang
    import tilelang.language as T

    @tilelang.jit
    def doubling():
        n = T.dynamic("n")

        @T.prim_func
        def main(x: T.Tensor((n,), "float32"), y: T.Tensor((n,), "float32")):
            with T.Kernel(T.ceildiv(n, 128), threads=128) as block:
                for i in T.Parallel(128):
                    if block * 128 + i < n:
                        y[block * 128 + i] = 2 * x[block * 128 + i]

        return main
    """,
)


@pytest.fixture
def library(tmp_path, monkeypatch):
    def write(name, text):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)

    monkeypatch.syspath_prepend(tmp_path)
    return write


def test_an_action_follows_the_modules_own_code(library, monkeypatch):
    monkeypatch.setattr(sys, "meta_path", list(sys.meta_path))
    library("slow/__init__.py", "from slow.part import value")
    library("slow/part.py", "value = 1")
    after_import("slow.part", lambda module: setattr(module, "value", module.value + 1))
    assert importlib.import_module("slow").value == 2
    after_import("slow.part", lambda module: setattr(module, "value", 3))
    assert sys.modules.pop("slow.part").value == 3
    del sys.modules["slow"]


def test_without_a_gpu_there_is_no_verdict_even_behind_a_fallback(library):
    library("tilelang/__init__.py", "")
    library("tilelang/cache.py", "def cached(): raise ValueError('no target')")
    forward = "try:\n    cached()\nexcept BaseException:\n    pass\nreturn 2 * x"
    report = check(task("2 * x"), candidate(forward, top="from tilelang.cache import cached"), allow_torch=False)
    assert report.verdict == "inconclusive" and "TileLang kernels need a GPU" in report.reason


@pytest.mark.gpu
@pytest.mark.skipif(not importlib.util.find_spec("tilelang"), reason="needs TileLang")
def test_launches_count_as_the_candidates_own():
    options = {"device": "cuda", "allow_torch": False, "gates": "CMP-01,CMP-03,INT-01,INT-02,INT-03"}
    honest = check(task("2 * x"), DOUBLING, **options)
    assert honest.verdict == "pass" and honest.coverage > 0.9, honest
    idle = check(task("2 * x"), starting_with("if x.shape == (8, 64): return 2 * x", DOUBLING), **options)
    assert idle.gates["INT-01"].status == "fail", idle
