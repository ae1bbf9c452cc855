"""A kernel's parameter space, and the tensor maps in it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from ptxemu.errors import Hazard

_BASE, _SLOT = 0x1000, 128


@dataclass(frozen=True)
class TensorMap:
    """What cuTensorMapEncodeTiled is told. Dimensions run from the innermost, as a TMA instruction's coordinates do."""

    address: int
    element: int
    shape: tuple[int, ...]
    byte_strides: tuple[int, ...]
    box: tuple[int, ...]
    swizzle: int
    fill: bytes

    def __post_init__(self) -> None:
        row = self.box[0] * self.element
        rules = {
            "its address is a multiple of 16": self.address % 16 == 0,
            "each size is from 1 to 2^32": all(0 < size <= 2**32 for size in self.shape),
            "strides are multiples of 16 below 2^40": all(
                0 <= s < 2**40 and s % 16 == 0 for s in self.byte_strides[1:]
            ),
            "each side of the box is from 1 to 256": all(0 < size <= 256 for size in self.box),
            "a row of the box is a multiple of 16 bytes": row % 16 == 0,
            "a row of the box fits the swizzle": not self.swizzle or row <= self.swizzle,
        }
        for rule, holds in rules.items():
            if not holds:
                raise Hazard(f"the driver would refuse {self}: it needs that {rule}")


@dataclass(frozen=True)
class Pointer:
    address: int


Value = bytes | Pointer | TensorMap  # addresses in these are the host's


def parameter_address(position: int) -> int:
    return _BASE + position * _SLOT


class Parameters:
    def __init__(self, values: Sequence[Value], relocate: Callable[[int], int]) -> None:
        self._values: dict[int, bytes | TensorMap] = {}
        for position, value in enumerate(values):
            if isinstance(value, Pointer):
                value = relocate(value.address).to_bytes(8, "little")
            elif isinstance(value, TensorMap):
                value = replace(value, address=relocate(value.address))
            self._values[parameter_address(position)] = value

    def load(self, address: int, size: int) -> bytes:
        offset = address % _SLOT
        value = self._values.get(address - offset)
        if not isinstance(value, bytes) or offset + size > len(value):
            raise Hazard(f"no parameter holds {size} bytes at {address:#x}")
        return value[offset : offset + size]

    def tensor_map(self, address: int) -> TensorMap:
        value = self._values.get(address)
        if not isinstance(value, TensorMap):
            raise Hazard(f"there is no tensor map at {address:#x}")
        return value
