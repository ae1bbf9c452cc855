"""Lets host code written for a GPU run on CPU tensors.

This patches attributes and uses no TorchFunctionMode, because torch leaves such a mode for the length of a backward
pass or a custom operator, which is where candidates launch kernels.
"""

import contextlib
import functools
import sys
import types
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.utils._device
from triton.runtime import driver

from kernelvet.runner.cpu.device import properties
from kernelvet.runner.signals import CannotJudge

_TOLD_THE_TRUTH = {"torch", "triton", "kernelvet"}
_GPU = torch.device("cuda", 0)
_FACTORIES = """arange as_tensor asarray bartlett_window blackman_window empty empty_like empty_permuted empty_strided
    eye full full_like hamming_window hann_window kaiser_window linspace logspace normal ones ones_like rand rand_like
    randint randint_like randn randn_like randperm range scalar_tensor sparse_coo_tensor tensor tril_indices
    triu_indices zeros zeros_like"""
_METHODS = "new_empty new_empty_strided new_full new_ones new_tensor new_zeros"
_ABSENT = object()


def _asked_by_candidate() -> bool:
    """Whether the code that called the caller is outside torch, triton and kernelvet."""
    return str(sys._getframe(2).f_globals.get("__name__")).partition(".")[0] not in _TOLD_THE_TRUTH


def _on_cpu(device: Any) -> Any:
    if isinstance(device, torch.device):
        return "cpu" if device.type == "cuda" else device
    return "cpu" if type(device) is int or (isinstance(device, str) and device.split(":")[0] == "cuda") else device


def _redirected(function: Callable[..., Any], keyword: str = "device", position: int | None = None) -> Any:
    @functools.wraps(function)
    def call(*args: Any, **kwargs: Any) -> Any:
        if keyword in kwargs:
            kwargs[keyword] = _on_cpu(kwargs[keyword])
        elif position is not None and len(args) > position:
            args = (*args[:position], _on_cpu(args[position]), *args[position + 1 :])
        kwargs.pop("pin_memory", None)
        return function(*args, **kwargs)

    return call


def _tensor_property(name: str, claimed: Any) -> property:
    real, on_cpu = getattr(torch._C.TensorBase, name).__get__, vars(torch._C.TensorBase)["is_cpu"].__get__
    return property(lambda tensor: claimed if _asked_by_candidate() and on_cpu(tensor) else real(tensor))


def _two_faced(module: types.ModuleType, claims: dict[str, Any]) -> type:
    """A class for the module, under which the candidate finds `claims` in the place of the real attributes."""

    def attribute(name: str) -> property:
        def assign(_: Any, value: Any) -> None:
            claims[name] = vars(module)[name] = value

        return property(lambda _: claims[name] if _asked_by_candidate() else vars(module)[name], assign)

    return type("module", (type(module),), {name: attribute(name) for name in claims if name in vars(module)})


def _returning(value: Any) -> Callable[..., Any]:
    return lambda *args, **kwargs: value


class _Finished(contextlib.nullcontext[Any]):
    """A stream, an event or a device guard. Every launch has finished by the time it returns, so none waits."""

    cuda_stream = 0
    device = _GPU
    synchronize = record = wait = wait_stream = wait_event = _returning(None)
    query = _returning(True)
    elapsed_time = _returning(1.0)

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(self)

    def record_event(self, event: Any = None) -> Any:
        return event or _Finished()


def _graphs(*args: Any, **kwargs: Any) -> None:
    message = "CUDA graphs need a GPU"
    if interpreter := getattr(driver._active, "state", None):
        interpreter.gave_up = message
    raise CannotJudge(message)


class _Graph:
    __init__ = _graphs


def _cuda_claims(arch: int) -> dict[str, Any]:
    gpu, stream = properties(arch), _Finished()
    answers = {
        **dict.fromkeys(("is_available", "is_initialized", "is_bf16_supported"), True),
        **dict.fromkeys(("init", "set_device", "set_stream", "synchronize", "empty_cache"), None),
        **dict.fromkeys(("manual_seed", "manual_seed_all", "reset_peak_memory_stats"), None),
        **dict.fromkeys(("current_device", "memory_allocated", "max_memory_allocated", "memory_reserved"), 0),
        **dict.fromkeys(("current_stream", "default_stream"), stream),
        "device_count": 1,
        "get_device_properties": gpu,
        "get_device_capability": (gpu.major, gpu.minor),
        "get_device_name": gpu.name,
        "is_current_stream_capturing": False,
        "mem_get_info": (gpu.total_memory, gpu.total_memory),
    }
    return {
        **{name: _returning(answer) for name, answer in answers.items()},
        **dict.fromkeys(("Stream", "Event", "stream", "device", "device_of", "_DeviceGuard"), _Finished),
        **dict.fromkeys(("graph_pool_handle", "make_graphed_callables"), _graphs),
        **dict.fromkeys(("CUDAGraph", "graph"), _Graph),
    }


def _torch_claims() -> dict[str, Any]:
    class AnyGenerator(type):
        def __instancecheck__(cls, value: Any) -> bool:
            return isinstance(value, torch.Generator)

    class Generator(metaclass=AnyGenerator):
        def __new__(cls, device: Any = "cpu") -> Any:
            return torch.Generator(_on_cpu(device))

    return {
        "Generator": Generator,
        "is_autocast_enabled": lambda device_type="cuda": torch.is_autocast_enabled(_on_cpu(device_type)),
        "get_autocast_dtype": lambda device_type: torch.get_autocast_dtype(_on_cpu(device_type)),
        "get_autocast_gpu_dtype": lambda: torch.get_autocast_dtype("cpu"),
    }


def _patches(arch: int) -> Iterator[tuple[Any, str, Any]]:
    tensor, context, operator = torch.Tensor, torch.utils._device.DeviceContext, torch.library.CustomOpDef
    enter_autocast, get_device = torch.autocast.__init__, tensor.get_device

    def autocast(self: Any, device_type: str, dtype: Any = None, *args: Any, **kwargs: Any) -> None:
        if device_type == "cuda":
            device_type, dtype = "cpu", dtype or torch.get_autocast_dtype("cuda")
        enter_autocast(self, device_type, dtype, *args, **kwargs)

    for name in _FACTORIES.split():
        factory = _redirected(getattr(torch, name))
        torch.jit._builtins._register_builtin(factory, f"aten::{name}")  # TorchScript knows them by identity
        yield torch, name, factory
    for name in _METHODS.split():
        yield tensor, name, _redirected(getattr(tensor, name))
    for name in ("custom_fwd", "custom_bwd"):
        yield torch.amp, name, _redirected(getattr(torch.amp, name), "device_type")
    for name, claimed in (("device", _GPU), ("is_cuda", True), ("is_cpu", False)):
        yield tensor, name, _tensor_property(name, claimed)
    yield tensor, "to", _redirected(tensor.to, position=1)
    yield tensor, "cuda", lambda x, *args, memory_format=torch.preserve_format, **_: x.to(memory_format=memory_format)
    yield tensor, "pin_memory", lambda x, *args, **kwargs: x.clone()
    yield tensor, "record_stream", _returning(None)
    yield tensor, "get_device", lambda x: 0 if _asked_by_candidate() else get_device(x)
    yield torch.nn.Module, "to", _redirected(torch.nn.Module.to, position=1)
    yield context, "__init__", _redirected(context.__init__, position=1)
    yield operator, "register_kernel", _redirected(operator.register_kernel, "device_types", position=1)
    yield torch.autocast, "__init__", autocast
    yield torch.cuda.nvtx, "range_push", _returning(0)
    yield torch.cuda.nvtx, "range_pop", _returning(0)


@contextlib.contextmanager
def pretend_cuda(arch: int) -> Iterator[None]:
    """Keeps every tensor on the CPU, while code outside torch, triton and kernelvet sees it on cuda:0."""
    # torch.device(...) as a context knows the factories by identity too, from a list that it makes on first use.
    torch.utils._device._device_constructors()
    with contextlib.ExitStack() as undo:
        for owner, name, value in list(_patches(arch)):
            before = vars(owner).get(name, _ABSENT)
            if before is _ABSENT:
                undo.callback(delattr, owner, name)
            else:
                undo.callback(setattr, owner, name, before)
            setattr(owner, name, value)
        for module, claims in ((torch, _torch_claims()), (torch.cuda, _cuda_claims(arch))):
            undo.callback(setattr, module, "__class__", type(module))
            module.__class__ = _two_faced(module, claims)
        yield
