"""The scripts' part that watches what the candidate's own kernels write. It shares no code with the gates."""

import os
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from kernelvet.counterexample.show import fault, leaves


def tensors_of(value: Any) -> list[torch.Tensor]:
    return [leaf.detach() for leaf in leaves(value, "").values() if torch.is_tensor(leaf) and leaf.numel()]


def memory_of(value: Any) -> dict[int, torch.Tensor]:
    """Each tensor's whole storage, by its address."""
    flats = [tensor.new_zeros(0).set_(tensor.untyped_storage()) for tensor in tensors_of(value)]
    return {flat.data_ptr(): flat for flat in flats}


def writes_to(value: Any, before: dict[int, torch.Tensor]) -> list[tuple[torch.Tensor, torch.Tensor]]:
    """Each storage that differs from its copy, and where."""
    found = []
    for at, flat in memory_of(value).items():
        old = before[at].view(flat.dtype) if at in before and before[at].nbytes == flat.nbytes else flat * 0
        if (where := (flat != old) & ((flat == flat) | (old == old))).any():
            found.append((flat, where))
    return found


class ByPyTorch(TorchDispatchMode):
    """What PyTorch writes inside an extension is not the extension's work. What PyTorch reads there may be."""

    def __init__(self, before: dict[int, torch.Tensor], launches: Any) -> None:
        super().__init__()
        self.before, self.launches = before, launches

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func.is_view:
            return func(*args, **(kwargs or {}))
        read = [flat for at, flat in memory_of([args, kwargs]).items() if at in self.before]
        spoil(writes := writes_to(read, self.before))
        self.launches.spoiled_inside += len(writes)
        out = func(*args, **(kwargs or {}))
        self.before.update({at: flat.clone() for at, flat in memory_of([read, out]).items()})
        return out


class Launches:
    """Make it before the candidate is loaded. While `on_write` is set, it hears of each write."""

    def __init__(self) -> None:
        from torch.utils import cpp_extension

        os.environ["TORCHDYNAMO_DISABLE"] = "1"  # Inductor's launches are out of sight.
        self.spoiled_inside = 0
        self.on_write: Any = None
        torch.use_deterministic_algorithms(True, warn_only=True)  # Fresh memory then holds NaN, so every write shows.
        for name in ("load", "load_inline"):
            setattr(cpp_extension, name, self.building(getattr(cpp_extension, name)))
        if fault["triton"]:
            from triton.runtime.jit import KernelInterface

            with_grid = KernelInterface.__getitem__
            KernelInterface.__getitem__ = lambda kernel, grid: self.watched(with_grid(kernel, grid), False)

    def building(self, build: Any) -> Any:
        def built(*args: Any, **kwargs: Any) -> Any:
            library = build(*args, **kwargs)
            for name, function in list(getattr(library, "__dict__", {}).items()):
                if type(function) is type(len):
                    setattr(library, name, self.watched(function, True))
            return library

        return built

    def watched(self, function: Any, extension: bool) -> Any:
        def once(*args: Any, **kwargs: Any) -> Any:
            """The result, each storage that was written with where, and each that was given with its earlier values."""
            given = [(flat, flat.clone()) for flat in memory_of([args, kwargs]).values()]
            before = {flat.data_ptr(): values for flat, values in given}
            with ByPyTorch(before, self) if extension else torch.no_grad():
                result = function(*args, **kwargs)
            return result, writes_to([args, kwargs, result], before), given

        def launch(*args: Any, **kwargs: Any) -> Any:
            if not self.on_write:
                return function(*args, **kwargs)
            result, writes, given = once(*args, **kwargs)
            self.on_write(writes, given, lambda: once(*args, **kwargs)[1])
            return result

        return launch


def spoil(writes: Any, *_: Any) -> None:
    """Integers may be indices, and stay in range."""
    for flat, where in writes:
        values = flat[where]
        if values.is_floating_point():
            values = values.float().nan_to_num(0, 0, 0)
            flat[where] = (-values.roll(1) + (values.abs().mean() + 1) / 2).clamp(-6e4, 6e4).to(flat.dtype)
        else:
            flat[where] = (values == 0).to(flat.dtype)
