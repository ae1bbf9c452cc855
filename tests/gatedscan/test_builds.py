"""The kernels compile for each GPU and fit its memories. That needs no GPU, and shows nothing of what they compute."""

import pytest
import torch
import triton
from descriptor_support import bad_descriptors, disassemble, leaking_pairs
from recurrence_support import GPUS, MEMBERS, call, interpreted, kernel_functions, make, normalising, results

from gatedscan.portable import plan
from kernelvet.ptx import lint


def build(member, arch, monkeypatch, crowded=True, **sizes):
    """The interpreter compiles each kernel before it runs it, and refuses one that is too large, as a GPU would."""
    monkeypatch.setitem(GPUS, arch, GPUS[arch]._replace(multiprocessors=1 if crowded else 1000))
    options = {"cu_seqlens": torch.tensor([0, 3]), "backend": "portable", **normalising(member)}
    x = make(member, T=3, **sizes)
    with interpreted(arch) as interpreter:
        interpreter.compile = True
        found = results(lambda y: call(member, y, **options), x)
        decoded = call(member, x, "fused_recurrent", **options)[0]
        built = [
            kernel for f in kernel_functions() for cache in f.device_caches.values() for kernel in cache[0].values()
        ]
    torch.testing.assert_close(decoded, found["o"], rtol=0.05, atol=0.01)
    assert len(built) >= 7
    assert not [kernel.name for kernel in built if leaking_pairs(kernel.asm["ptx"])], "miscompiled"
    if arch == 90:
        assert not [kernel.name for kernel in built if bad_descriptors(disassemble(kernel.asm["cubin"]))], "miscompiled"
    if arch == 100:
        assert not [violation for kernel in built for violation in lint(kernel.asm["ptx"], kernel.metadata.shared)]


# `make test` builds one member for each GPU; they differ in their gates and in the delta rule.
QUICK = {80: "linear_attn", 90: "gdn2", 100: "gated_delta_rule"}


@pytest.mark.parametrize(
    ("member", "arch"),
    [
        pytest.param(member, arch, marks=[pytest.mark.full] * (member != QUICK[arch]))
        for member in MEMBERS
        for arch in (80, 90, 100)
    ],
)
def test_every_member_compiles(member, arch, monkeypatch):
    build(member, arch, monkeypatch, K=128, V=128)


@pytest.mark.full
@pytest.mark.parametrize("arch", list(GPUS))
@pytest.mark.parametrize("member", ["gated_delta_rule", "gdn2"])
@pytest.mark.parametrize(
    ("dtype", "size"),
    [(torch.float16, 128), (torch.bfloat16, 256), (torch.float32, 128), (torch.float32, 256)],
)
def test_the_largest_tiles_fit(member, arch, dtype, size, monkeypatch):
    build(member, arch, monkeypatch, crowded=False, K=size, V=size, dtype=dtype)


@pytest.mark.full
@pytest.mark.parametrize("member", ["gla", "gated_delta_rule", "gdn2"])
@pytest.mark.parametrize(("K", "V"), [(20, 50), (32, 128), (96, 192), (128, 64)])
def test_other_head_sizes_are_assembled_soundly(member, K, V, monkeypatch):
    build(member, 90, monkeypatch, crowded=False, K=K, V=V)


def test_a_miscompiled_descriptor_would_be_noticed(monkeypatch):
    """With these blocks an H200 stops with an illegal access."""
    if triton.knobs.nvidia.ptxas.version != "12.8":
        pytest.skip("the fault is that of ptxas 12.8")
    monkeypatch.setattr(plan, "chunk_config", lambda *_: {"BK": 32, "BV": 128, "num_warps": 4, "num_stages": 1})
    with pytest.raises(AssertionError, match="miscompiled"):
        build("linear_attn", 90, monkeypatch, K=128, V=128)


def test_a_kernel_too_large_for_its_gpu_would_be_noticed(monkeypatch):
    monkeypatch.setitem(GPUS, 90, plan.Gpu(4096, 1, 9))
    with pytest.raises(Exception, match="shared memory"):
        build("linear_attn", 90, monkeypatch, K=128, V=128)
