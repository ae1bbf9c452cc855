"""The limits of NVIDIA architectures, and of a GPU's memory."""

from __future__ import annotations

import re

from kernelvet.errors import UsageError

DEFAULT_ARCH = 90
TENSOR_MEMORY_COLUMNS = 512
REGISTERS_PER_BLOCK = 65536
# The most shared memory that one block may opt in to, in bytes.
SHARED_MEMORY = {
    arch: kibibytes * 1024
    for arch, kibibytes in {80: 163, 86: 99, 87: 163, 89: 99, 90: 227, 100: 227, 103: 227, 120: 99, 121: 99}.items()
}
# What a probe past 2^31 elements takes, largest first: three tensors or one, of 32 bits or 16.
_HUGE_PROBES = [count * 2**31 * itemsize for count in (3, 1) for itemsize in (4, 2)]


def room_for(needed: int, total: int) -> int | None:
    """The bytes that must be free to take so many and leave the neighbours some. None if the GPU is too small."""
    return needed + total // 8 if needed <= total * 3 // 4 else None


def room_for_huge_probes(total: int) -> int:
    """For the largest that the GPU can hold."""
    return next(filter(None, (room_for(needed, total) for needed in _HUGE_PROBES)), 0)


def parse_arch(name: str) -> int:
    """90 for `sm_90`, `sm90a` or `9.0`."""
    match = re.fullmatch(r"(?:sm_?)?(\d+)\.?(\d)[af]?", name.strip().lower())
    if not match or int(match[1] + match[2]) not in SHARED_MEMORY:
        raise UsageError(f"arch is {name!r}; use one of {', '.join(f'sm_{arch}' for arch in SHARED_MEMORY)}")
    return int(match[1] + match[2])
