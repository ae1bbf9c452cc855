"""Host code written for a GPU runs on CPU tensors. This module plays the candidate."""

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from kernelvet.runner.cpu import pretend_cuda
from kernelvet.runner.signals import CannotJudge

GPU = torch.device("cuda", 0)


@pytest.fixture
def pretending():
    with pretend_cuda(90):
        yield


def made_under_a_default_device():
    with torch.device("cuda"):
        return torch.ones(2)


@pytest.mark.parametrize(
    "make",
    [
        lambda: torch.ones(2).cuda(),
        lambda: torch.ones(2).to("cuda:0", torch.float16, non_blocking=True),
        lambda: torch.ones(2).to(device=0),
        lambda: torch.ones(2, pin_memory=True).pin_memory(),
        lambda: torch.empty_like(torch.ones(2), device=GPU),
        lambda: torch.ones(2).new_zeros(2, device="cuda"),
        lambda: torch.randn(2, device="cuda", generator=torch.Generator(device="cuda")),
        lambda: torch.nn.Linear(2, 2, device="cuda").cuda().to(GPU).weight,
        made_under_a_default_device,
    ],
)
def test_tensors_only_seem_to_be_on_the_gpu(pretending, make):
    x = make()
    assert x.is_cuda and x.device == GPU and x.get_device() == 0
    assert eval("x.device.type, torch.cuda.Stream.__name__", {"__name__": "kernelvet.x", "x": x, "torch": torch}) == (
        "cpu",
        "Stream",
    )


def test_everything_is_put_back():
    before = torch.empty, torch.Tensor.to, torch.cuda.is_available, torch.Generator
    with pretend_cuda(90):
        assert torch.cuda.is_available()
    assert before == (torch.empty, torch.Tensor.to, torch.cuda.is_available, torch.Generator)
    assert not torch.ones(1).is_cuda


def test_the_cuda_module(pretending, interpreter):
    with torch.cuda.device(GPU), torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda.current_stream().wait_event(torch.cuda.Event())
        torch.cuda.synchronize()
    assert torch.cuda.get_device_capability() == (9, 0)
    assert torch.cuda.get_device_properties(GPU).multi_processor_count == 132
    with pytest.raises(CannotJudge, match="graphs"):
        torch.cuda.CUDAGraph()
    assert "graphs" in interpreter.gave_up


def test_autocast_defaults_to_half(pretending):
    with torch.autocast("cuda"):
        assert torch.is_autocast_enabled() and (torch.ones(2, 2) @ torch.ones(2, 2)).dtype == torch.float16


def test_it_holds_in_a_backward_pass_and_a_custom_operator_under_a_dispatch_mode(pretending):
    class Watch(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            return func(*args, **(kwargs or {}))

    @torch.library.custom_op("pretend_test::double", mutates_args=(), device_types="cuda")
    def double(x: torch.Tensor) -> torch.Tensor:
        return x * torch.full((), 1 + x.is_cuda, device=x.device)

    class Double(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            return double(x)

        @staticmethod
        def backward(ctx, grad):
            return grad * torch.full((), 1 + grad.is_cuda, device=grad.device)

    x = torch.ones(1, device="cuda", requires_grad=True)
    with Watch():
        y = Double.apply(x)
        assert (y.item(), torch.autograd.grad(y, x)[0].item()) == (2, 2)


def test_torchscript_still_knows_the_factories(pretending):
    def pad(x):
        return x + torch.ones(2, device=x.device)

    assert torch.jit.script(pad)(torch.ones(2)).tolist() == [2, 2]
