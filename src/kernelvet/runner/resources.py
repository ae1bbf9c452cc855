"""Reading registers, spills and on-chip memory from compiled kernels."""

from __future__ import annotations

import re
import subprocess
import tempfile
from collections.abc import Iterable
from typing import Any

import triton
from triton.backends.compiler import GPUTarget

# The fields of `Resources`, in order.
Row = tuple[str, int, int, int, int, int]

_USAGE = re.compile(r"Function (\S+):\s+REG:(\d+) STACK:(\d+) SHARED:(\d+)")


def _usage(path: str) -> list[tuple[str, int, int, int]]:
    command = [triton.knobs.nvidia.cuobjdump.path, "--dump-resource-usage", path]
    listing = subprocess.run(command, capture_output=True, text=True, check=False).stdout
    return [
        (name, int(registers), int(stack), int(shared)) for name, registers, stack, shared in _USAGE.findall(listing)
    ]


def triton_resources(launched: Iterable[Any], arch: int | None) -> list[Row]:
    """A kernel that was compiled for another architecture than `arch` is compiled again."""
    rows = []
    for launch in launched:
        kernel = getattr(launch, "compiled", launch)
        if kernel is None or "cubin" not in kernel.asm:
            continue
        if arch and kernel.metadata.target.arch != arch:
            options = {name: getattr(kernel.metadata, name) for name in ("num_warps", "num_stages", "num_ctas")}
            kernel = triton.compile(kernel.src, target=GPUTarget("cuda", arch, 32), options=options)
        with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
            file.write(kernel.asm["cubin"])
            file.flush()
            usage = _usage(file.name)
        metadata = kernel.metadata
        columns = getattr(metadata, "tmem_size", 0) or 0
        for _, registers, stack, _ in usage[:1]:
            rows.append((str(kernel.name), registers, stack, int(metadata.shared), columns, 32 * metadata.num_warps))
    return rows


def extension_resources(libraries: Iterable[str]) -> list[Row]:
    return [
        (_unmangled(name), registers, stack, shared, 0, 0)
        for library in libraries
        for name, registers, stack, shared in _usage(library)
    ]


def _unmangled(symbol: str) -> str:
    match = re.match(r"_Z(\d+)", symbol)
    return symbol[match.end() : match.end() + int(match[1])] if match else symbol
