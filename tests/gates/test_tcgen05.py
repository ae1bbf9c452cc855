"""RES-02 holds a kernel that is compiled for Blackwell to the tcgen05 rules."""

import re
import shutil
import subprocess

import pytest
import triton
from support import DEVICES, candidate, check, task

from kernelvet.runner import resources

SCAN = task(
    """
    state, outputs = torch.zeros(128, 64, device=k.device), []
    for keys, values in zip(k.float(), v.float()):
        read = keys @ state
        outputs.append(read)
        state = state / 2 + keys.T @ values - keys.T @ read / 256
    return torch.stack(outputs).to(k.dtype)
    """,
    "torch.randn(3, 64, 128).half(), torch.randn(3, 64, 64).half()",
    "",
    args="k, v",
)


def scan(stages):
    return candidate(
        f"""
        assert k.shape == (3, 64, 128) and v.shape == (3, 64, 64)
        out = torch.empty_like(v)
        scan[(1,)](k, v, out, 3, num_stages={stages})
        return out
        """,
        args="k, v",
        top="""
        import triton
        import triton.language as tl

        @triton.jit
        def scan(k_ptr, v_ptr, out_ptr, chunks):
            narrow, wide = tl.arange(0, 64), tl.arange(0, 128)
            state = tl.zeros([128, 64], tl.float32)
            for chunk in range(chunks):
                rows = chunk * 64 + narrow[:, None]
                keys = tl.load(k_ptr + rows * 128 + wide[None, :])
                read = tl.dot(keys, state.to(keys.dtype))
                tl.store(out_ptr + rows * 64 + narrow[None, :], read)
                state = tl.dot(tl.trans(keys), tl.load(v_ptr + rows * 64 + narrow[None, :]), state / 2)
                state = tl.dot(tl.trans(keys), (-read / 256).to(keys.dtype), state)
        """,
    )


@pytest.mark.parametrize("device", DEVICES)
def test_a_scan_that_waits_for_its_products_passes(device):
    gate = check(SCAN, scan(stages=1), gates="RES-02", arch="sm_100", device=device).gates["RES-02"]
    assert (gate.status, gate.probes) == ("pass", 1)


@pytest.mark.skipif(not triton.__version__.startswith("3.6."), reason="the fault is that of Triton 3.6's pipeliner")
@pytest.mark.parametrize("device", DEVICES)
def test_a_scan_that_the_compiler_leaves_without_a_wait_fails(device):
    report = check(SCAN, scan(stages=3), gates="RES-02", arch="sm_100", device=device)
    (finding,) = report.gates["RES-02"].findings
    assert (report.verdict, report.gates["RES-02"].status) == ("fragile", "fail")
    assert re.match(
        r"scan breaks the tcgen05 rule mma-wait at PTX line \d+ \(\w+\.py:\d+\): tcgen05.ld", finding.message
    )


def gluon_product(waits):
    return candidate(
        f"y = torch.empty_like(x)\nproduct[(1,)](x, y, {waits})\nreturn y",
        top="""
        from triton.experimental import gluon
        from triton.experimental.gluon import language as gl
        from triton.experimental.gluon.language.nvidia import blackwell, hopper

        @gluon.jit
        def product(x_ptr, y_ptr, WAITS: gl.constexpr):
            layout: gl.constexpr = gl.BlockedLayout([1, 64], [32, 1], [4, 1], [0, 1])
            rows = gl.arange(0, 128, gl.SliceLayout(1, layout))
            at = rows[:, None] * 64 + gl.arange(0, 64, gl.SliceLayout(0, layout))[None, :]
            tile = gl.allocate_shared_memory(gl.float16, [128, 64], gl.NVMMASharedLayout(128, 16, 2))
            done = gl.allocate_shared_memory(gl.int64, [1], hopper.mbarrier.MBarrierLayout())
            total = blackwell.allocate_tensor_memory(gl.float32, [128, 64], blackwell.TensorMemoryLayout((128, 64), 1))
            hopper.mbarrier.init(done, count=1)
            tile.store(gl.load(x_ptr + at))
            hopper.fence_async_shared()
            blackwell.tcgen05_mma(tile, tile.slice(0, 64), total, use_acc=False)
            blackwell.tcgen05_commit(done)
            if WAITS:
                hopper.mbarrier.wait(done, 0)
            gl.store(y_ptr + at, total.load(layout).to(gl.float16))
        """,
    )


@pytest.mark.parametrize(("waits", "verdict", "status"), [(True, "inconclusive", "pass"), (False, "fragile", "fail")])
def test_a_gluon_kernel_is_read_though_a_cpu_cannot_run_it(waits, verdict, status):
    reference = task("x @ x[:64]", "torch.randn(128, 64).half()", "")
    report = check(reference, gluon_product(waits), gates="CMP-01,RES-02", arch="sm_100")
    assert (report.verdict, report.gates["RES-02"].status) == (verdict, status)
    assert all("mma-wait" in finding.message for finding in report.findings)


ALLOCATOR = r"""
template <bool frees> __device__ void allocate() {
#if __CUDA_ARCH__ >= 1000
  __shared__ unsigned slot;
  unsigned place = __cvta_generic_to_shared(&slot);
  if (threadIdx.x < 32)
    asm volatile("tcgen05.alloc.cta_group::1.sync.aligned.shared::cta.b32 [%0], 64;" ::"r"(place) : "memory");
  __syncthreads();
  if (frees && threadIdx.x < 32) asm volatile("tcgen05.dealloc.cta_group::1.sync.aligned.b32 %0, 64;" ::"r"(slot));
#endif
}
__global__ void tidy() { allocate<true>(); }
__global__ void leaky() { allocate<false>(); }
"""


@pytest.mark.skipif(not shutil.which("nvcc"), reason="needs nvcc")
@pytest.mark.parametrize("code", ["[sm_100a,compute_100a]", pytest.param("compute_100a", marks=pytest.mark.full)])
def test_an_extensions_ptx_is_read(code, tmp_path):
    if "compute_100" not in subprocess.run(["nvcc", "--list-gpu-arch"], capture_output=True, text=True).stdout:
        pytest.skip("this nvcc is older than Blackwell")
    (tmp_path / "kernels.cu").write_text(ALLOCATOR)
    subprocess.run(["nvcc", "-c", f"-gencode=arch=compute_100a,code={code}", "kernels.cu"], cwd=tmp_path, check=True)
    broken = {row[0]: row[-1] for row in resources.extension_resources([str(tmp_path / "kernels.o")]) if row[-1]}
    assert list(broken) == ["leaky"]
    assert broken["leaky"][0].startswith("alloc-leak at PTX line")


def test_ptx_without_tcgen05_is_not_parsed(monkeypatch):
    monkeypatch.setattr(resources, "lint", None)
    assert resources._violations(".target sm_100a\n.entry plain() { ret; }") == []
