"""The kernels compile for each GPU and fit its memories. That needs no GPU, and shows nothing of what they compute."""

import pytest
import torch
from recurrence_support import GPUS, MEMBERS, call, interpreted, make, normalising, results

from gatedscan.portable import plan


def build(member, arch, monkeypatch, crowded=True, **sizes):
    """The interpreter compiles each kernel before it runs it, and refuses one that is too large, as a GPU would."""
    monkeypatch.setitem(GPUS, arch, GPUS[arch]._replace(multiprocessors=1 if crowded else 1000))
    options = {"cu_seqlens": torch.tensor([0, 3]), **normalising(member)}
    x = make(member, T=3, **sizes)
    with interpreted(arch) as interpreter:
        interpreter.compile = True
        found = results(lambda y: call(member, y, **options), x)
        decoded = call(member, x, "fused_recurrent", **options)[0]
    torch.testing.assert_close(decoded, found["o"], rtol=0.05, atol=0.01)


@pytest.mark.parametrize("arch", [80, 90, 100])
@pytest.mark.parametrize("member", MEMBERS)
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


def test_a_kernel_too_large_for_its_gpu_would_be_noticed(monkeypatch):
    monkeypatch.setitem(GPUS, 90, plan.Gpu(4096, 1))
    with pytest.raises(Exception, match="shared memory"):
        build("linear_attn", 90, monkeypatch, K=128, V=128)
