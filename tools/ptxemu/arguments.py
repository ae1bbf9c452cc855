"""Turns a launch's Python arguments into kernel parameters, as Triton's launcher does."""

from typing import Any

import torch

from ptxemu.compiler import Kernel
from ptxemu.errors import Unsupported
from ptxemu.machine.global_memory import Span
from ptxemu.machine.parameters import Pointer, TensorMap, Value

_FLOATS = {"fp16": torch.float16, "bf16": torch.bfloat16, "fp32": torch.float32, "fp64": torch.float64}
_SWIZZLES = (0, 32, 64, 128)
_SCRATCH_POINTERS = 2


def _integer(value: int, size: int) -> bytes:
    return (int(value) % 256**size).to_bytes(size, "little")


def _floating(value: float, dtype: torch.dtype) -> bytes:
    return torch.tensor([value], dtype=dtype, device="cpu").view(torch.uint8).numpy().tobytes()


class Arguments:
    """The value of each parameter, and the memory that the kernel may touch."""

    def __init__(self, kernel: Kernel, arguments: dict[str, Any]) -> None:
        if kernel.metadata.global_scratch_size or kernel.metadata.num_ctas != 1:
            raise Unsupported(f"{kernel.name} needs clusters or scratch memory (descriptors made on the device)")
        self.values: list[Value] = []
        self.spans: list[Span] = []
        self._encodings = iter(kernel.metadata.tensordesc_meta or ())
        for name, value in arguments.items():
            self._add(name, kernel.src.signature[name], value)
        self.values += [_integer(0, 8)] * _SCRATCH_POINTERS

    def _add(self, name: str, kind: Any, value: Any) -> None:
        if isinstance(kind, tuple):
            for field, field_kind, item in zip(getattr(value, "_fields", range(len(value))), kind, value):
                self._add(f"{name}.{field}", field_kind, item)
        elif kind == "constexpr":
            return
        elif kind.startswith("tensordesc"):
            self._add_descriptor(name, value)
        elif kind.startswith("*"):
            self.values.append(Pointer(self._address(name, value)))
        elif kind in _FLOATS:
            self.values.append(_floating(value, _FLOATS[kind]))
        elif kind[0] in "iu" and kind[1:].isdigit():
            self.values.append(_integer(value, max(int(kind[1:]) // 8, 1)))
        else:
            raise Unsupported(f"the argument {name} has the type {kind}")

    def _address(self, name: str, tensor: Any) -> int:
        if not isinstance(tensor, torch.Tensor) or tensor.device.type != "cpu":
            found = f"is on {tensor.device}" if isinstance(tensor, torch.Tensor) else f"is a {type(tensor).__name__}"
            raise Unsupported(f"the emulator takes CPU tensors, and {name} {found}")
        self.spans.append(Span.of(name, tensor))
        return tensor.data_ptr()

    def _add_descriptor(self, name: str, descriptor: Any) -> None:
        encoding = next(self._encodings)
        if encoding["fp4_padded"]:
            raise Unsupported(f"{name} is a descriptor of padded 4-bit numbers")
        element = encoding["elem_size"]
        tensor_map = TensorMap(
            address=self._address(name, descriptor.base),
            element=element,
            shape=tuple(descriptor.shape)[::-1],
            byte_strides=tuple(stride * element for stride in descriptor.strides)[::-1],
            box=tuple(encoding["block_size"])[::-1],
            swizzle=_SWIZZLES[encoding["swizzle"]],
            fill=_floating(torch.nan, descriptor.base.dtype) if descriptor.padding == "nan" else bytes(element),
        )
        self.values.append(tensor_map)
        self.values += [_integer(size, 4) for size in descriptor.shape]
        self.values += [_integer(stride, 8) for stride in descriptor.strides]
