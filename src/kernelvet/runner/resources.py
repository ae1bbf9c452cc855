"""Reading registers, spills, on-chip memory and breaches of the tcgen05 rules from compiled kernels."""

from __future__ import annotations

import functools
import re
import subprocess
import tempfile
from collections.abc import Iterable
from typing import Any

import triton
from triton.backends.compiler import GPUTarget

from kernelvet.ptx import Violation, lint

# The fields of `Resources`, in order.
Row = tuple[str, int, int, int, int, int, tuple[str, ...]]

_USAGE = re.compile(r"Function (\S+):\s+REG:(\d+) STACK:(\d+) SHARED:(\d+)")
_BLACKWELL = re.compile(r"arch = sm_1[01]\d")
_MOST_VIOLATIONS = 8  # for one kernel


def _dump(what: str, path: str) -> str:
    command = [triton.knobs.nvidia.cuobjdump.path, f"--dump-{what}", path]
    return subprocess.run(command, capture_output=True, text=True, errors="replace", check=False).stdout


@functools.lru_cache(maxsize=32)
def _violations(ptx: str) -> list[Violation]:
    """The gate weighs shared memory itself, since it knows the architecture that was asked for."""
    return [violation for violation in lint(ptx) if violation.rule != "shared-memory"] if "tcgen05." in ptx else []


def _worded(violations: Iterable[Violation]) -> tuple[str, ...]:
    return tuple(map(str, violations))[:_MOST_VIOLATIONS]


def _usage(listing: str) -> list[tuple[str, int, int, int]]:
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
            usage = _usage(_dump("resource-usage", file.name))
        metadata = kernel.metadata
        columns = getattr(metadata, "tmem_size", 0) or 0
        threads, broken = 32 * metadata.num_warps, _worded(_violations(kernel.asm.get("ptx", "")))
        for _, registers, stack, _ in usage[:1]:
            rows.append((str(kernel.name), registers, stack, int(metadata.shared), columns, threads, broken))
    return rows


def extension_resources(libraries: Iterable[str]) -> list[Row]:
    rows = []
    for library in libraries:
        listing = _dump("resource-usage", library)
        modules = _dump("ptx", library).split("Fatbin ptx code:") if _BLACKWELL.search(listing) else []
        # Lines are counted from each module's `.version`, not from the listing's heading.
        violations = [found for text in modules for found in _violations(text[max(0, text.find(".version")) :])]
        usage = _usage(listing)
        # A device function, or a kernel that is there only as PTX, has no figures.
        unlisted = {violation.kernel for violation in violations} - {name for name, *_ in usage}
        for name, registers, stack, shared in [*usage, *((name, 0, 0, 0) for name in sorted(unlisted))]:
            broken = _worded(violation for violation in violations if violation.kernel == name)
            rows.append((_unmangled(name), registers, stack, shared, 0, 0, broken))
    return rows


def _unmangled(symbol: str) -> str:
    match = re.match(r"_Z(\d+)", symbol)
    return symbol[match.end() : match.end() + int(match[1])] if match else symbol
