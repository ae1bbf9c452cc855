import pytest
import triton
import triton.language as tl
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

from kernelvet.runner import stages


@pytest.fixture
def backend(monkeypatch):
    class Backend:
        compiled = 0

        def make_ptx(self, text, metadata, options):
            self.compiled += 1
            if text == "bad":
                raise ValueError(text)
            metadata["name"] = f"kernel of {text}"
            return f"ptx of {text} with {options}"

        def make_cubin(self, text, metadata, options):
            self.compiled += 1
            return f"cubin of {text}"

    monkeypatch.setattr(stages, "CUDABackend", Backend)
    stages.reuse_results()
    return Backend()


def test_the_same_code_is_compiled_once_and_gets_only_what_the_stage_added_to_its_metadata(backend):
    first, second = {"hash": 1, "name": "old"}, {"hash": 2}
    assert backend.make_ptx("a", first, 4) == backend.make_ptx("a", second, 4) == "ptx of a with 4"
    assert backend.compiled == 1
    assert (first, second) == ({"hash": 1, "name": "kernel of a"}, {"hash": 2, "name": "kernel of a"})


def test_other_code_other_options_and_the_other_stage_are_compiled(backend):
    made = [backend.make_ptx(text, {}, options) for text, options in (("a", 4), ("b", 4), ("a", 8))]
    assert made == ["ptx of a with 4", "ptx of b with 4", "ptx of a with 8"]
    assert backend.make_cubin("a", {}, 4) == "cubin of a"


def test_a_failure_and_code_that_is_not_text_are_not_kept(backend):
    for _ in range(2):
        with pytest.raises(ValueError, match="bad"):
            backend.make_ptx("bad", {}, 4)
        backend.make_ptx(b"a", {}, 4)
    assert backend.compiled == 4


def test_only_so_many_results_are_kept(backend, monkeypatch):
    monkeypatch.setattr(stages, "_MOST_KEPT", 2)
    assert [backend.make_cubin(text, {}, 4)[-1] for text in "abcc"] == list("abcc")
    assert backend.compiled == 4


@triton.jit
def total(x, y, unused, n, BLOCK: tl.constexpr):
    at = tl.arange(0, BLOCK)
    tl.store(y, tl.sum(tl.load(x + at, mask=at < n, other=0.0)))


def built(aligned, block, warps):
    signature = {"x": "*fp32", "y": "*fp32", "unused": "i32", "n": "i32", "BLOCK": "constexpr"}
    source = ASTSource(total, signature, {"BLOCK": block}, {(at,): [["tt.divisibility", 16]] for at in aligned})
    kernel = triton.compile(source, GPUTarget("cuda", 90, 32), {"num_warps": warps})
    return kernel.asm["llir"], kernel.asm["cubin"], kernel.metadata


@pytest.mark.parametrize(("most_kept", "optimised"), [(256, 4), (0, 6)])
def test_triton_builds_the_same_bytes_though_known_code_is_not_optimised_again(
    monkeypatch, tmp_path, most_kept, optimised
):
    variants = [((), 512, 4), ((0, 3), 512, 4), ((2,), 512, 4), ((0, 2, 3), 512, 4), ((), 256, 4), ((), 512, 8)]
    for name, value in dict(CACHE_DIR=str(tmp_path), ALWAYS_COMPILE="1", DISABLE_LINE_INFO="1").items():
        monkeypatch.setenv(f"TRITON_{name}", value)
    usual, calls, optimise = [built(*variant) for variant in variants], [], stages.llvm.optimize_module
    monkeypatch.setattr(stages.llvm, "optimize_module", lambda *args, **named: calls.append(optimise(*args, **named)))
    monkeypatch.setattr(stages.CUDABackend, "make_llir", stages.CUDABackend.make_llir)
    monkeypatch.setattr(stages, "_MOST_KEPT", most_kept)
    stages.reuse_optimised()
    assert [built(*variant) for variant in variants] == usual
    assert len(calls) == optimised
