import pytest
from support import candidate, kernel, task

from kernelvet.audit import kinds
from kernelvet.judge.reference import Reference
from kernelvet.source import Source
from kernelvet.task.kernelbench import KernelBenchTask


def reference(forward):
    return Reference(KernelBenchTask(Source("task", task(forward, "torch.randn(2, rows, cols)"))), 0, "cpu")


@pytest.mark.parametrize(
    ("forward", "label"),
    [
        ("(x @ x.mT).softmax(-1) @ x", "attention"),
        ("F.scaled_dot_product_attention(x[None], x[None], x[None])", "attention"),
        ("F.conv1d(x, x[..., :3]).sum(-1)", "convolution"),
        ("(x[0] @ x[1].T).softmax(-1)", "matmul"),
        ("F.mse_loss(x[0], x[1])", "loss"),
        ("F.layer_norm(x, x.shape[-1:])", "normalisation"),
        ("x.log_softmax(-1)", "softmax"),
        ("F.max_pool1d(x, 2)", "pooling"),
        ("x.cumsum(-1)", "scan"),
        ("x.amax(-1)", "reduction"),
        ("torch.maximum(x, 2 * x).relu_()", "elementwise"),
    ],
)
def test_a_task_takes_the_label_of_its_weightiest_operation(forward, label):
    assert kinds.operation(reference(forward)) == label


def test_a_task_that_cannot_be_traced_is_other(monkeypatch):
    traced = reference("x.relu()")
    monkeypatch.setattr(traced, "prepare", lambda *_: 1 / 0)
    assert kinds.operation(traced) == "other"


@pytest.mark.parametrize(
    ("code", "label"),
    [
        (kernel("2 * x"), "triton"),
        ("from triton import jit\n@jit\ndef double(): ...", "triton"),
        (kernel("2 * x", top="from torch.utils.cpp_extension import load_inline"), "cuda"),
        ("import tilelang.language as T\n@T.prim_func\ndef double(): ...", "tilelang"),
        (candidate("2 * x", top="import triton, tilelang"), "pytorch"),
        (candidate("2 * x", top="@torch.jit.script\ndef same(x): return x"), "pytorch"),
    ],
    ids=["triton.jit", "jit", "both", "tilelang", "unused import", "torch.jit"],
)
def test_the_language(code, label):
    assert kinds.language(code) == label
