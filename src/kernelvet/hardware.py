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
CHECK_BYTES = 2 * 2**30  # of a GPU's memory, for a judge and its runner


def huge_probe_bytes(itemsize: int, far: bool) -> int:
    """What a probe past 2^31 elements takes: one tensor for views that lie far apart, and else three at once."""
    return (1 if far else 3) * 2**31 * itemsize


def room_for(needed: int, memory: int) -> int | None:
    """What must be free to take so many bytes and leave the neighbours some. None if `memory` cannot hold that."""
    wanted = needed * 4 // 3
    return wanted if wanted + CHECK_BYTES <= memory else None


def largest_huge_probe(memory: int) -> int:
    """The bytes of the largest that fits, or 0."""
    needs = (huge_probe_bytes(itemsize, far) for itemsize in (2, 4) for far in (True, False))
    return max((needed for needed in needs if room_for(needed, memory)), default=0)


def room_for_huge_probes(memory: int) -> int:
    return room_for(largest_huge_probe(memory), memory) or 0


def parse_arch(name: str) -> int:
    """90 for `sm_90`, `sm90a` or `9.0`."""
    match = re.fullmatch(r"(?:sm_?)?(\d+)\.?(\d)[af]?", name.strip().lower())
    if not match or int(match[1] + match[2]) not in SHARED_MEMORY:
        raise UsageError(f"arch is {name!r}; use one of {', '.join(f'sm_{arch}' for arch in SHARED_MEMORY)}")
    return int(match[1] + match[2])
