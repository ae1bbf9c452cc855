"""Applies the rules to each function of a module."""

from __future__ import annotations

import contextlib
import re
from collections.abc import Iterator
from dataclasses import dataclass

from kernelvet.errors import UsageError
from kernelvet.hardware import SHARED_MEMORY
from kernelvet.ptx.blocks import TooTangled
from kernelvet.ptx.flow import Flow
from kernelvet.ptx.rules import Fault, addresses, allocation, descriptors, issue, mbarriers, ordering
from kernelvet.ptx.syntax import Function, Module, parse

_SYNCHRONISING = ("tcgen05.", "mbarrier.", "bar", "fence.", "exit", "trap", "call")
_SYSTEM_CALLS = ("vprintf", "__assertfail", "malloc", "free")


@dataclass(frozen=True)
class Violation:
    rule: str
    line: int  # of the PTX, from 1
    message: str
    kernel: str
    source: str | None = None  # such as "matmul.py:31", if the PTX has line information

    def __str__(self) -> str:
        source = f" ({self.source})" if self.source else ""
        return f"{self.rule} at PTX line {self.line}{source}: {self.message}"


def lint(ptx: str, shared_bytes: int = 0) -> list[Violation]:
    """The rules that the module certainly breaks, in the order of their lines. None found does not prove it right.

    Args:
        ptx: The text of a PTX module, with any number of kernels.
        shared_bytes: The dynamic shared memory with which they are launched.
    """
    if not isinstance(ptx, str):
        raise UsageError(f"ptx is of type {type(ptx).__name__}; pass the module's text as a str")
    if not isinstance(shared_bytes, int) or shared_bytes < 0:
        raise UsageError(f"shared_bytes is {shared_bytes!r}; pass a number of bytes, 0 or more")
    module = parse(ptx)
    harmless = {
        f.name for f in module.functions if not any(i.opcode.startswith(_SYNCHRONISING) for i in f.instructions)
    }
    harmless.update(_SYSTEM_CALLS)
    found: list[Violation] = []
    for function in module.functions:
        found += _excess_shared_memory(module, function, shared_bytes)
        found += _only_a_trap(module, function)
        if any(instruction.opcode.startswith("tcgen05.") for instruction in function.instructions):
            found += _violations(module, function, harmless)
    return sorted(found, key=lambda violation: violation.line)


def _excess_shared_memory(module: Module, function: Function, dynamic: int) -> Iterator[Violation]:
    limit = SHARED_MEMORY.get(module.arch or 0)
    needed = dynamic + sum(variable.size for variable in function.variables)
    if function.is_kernel and limit and needed > limit:
        message = f"it needs {needed:,} bytes of shared memory, and sm_{module.arch} gives a block {limit:,}"
        yield Violation("shared-memory", function.line, message, function.name)


def _only_a_trap(module: Module, function: Function) -> Iterator[Violation]:
    """Triton's kernels have `.reqntid`. The stubs that CUDA libraries keep for other architectures do not."""
    first = function.instructions[0] if function.instructions else None
    if module.arch in issue.ARCHITECTURES and function.block and first and first.opcode == "trap" and not first.guard:
        message = "the kernel is only a trap, which Triton compiles when over 512 columns of tensor memory are needed"
        yield Violation("alloc-total", first.line, message, function.name, _source(module, first.source))


def _violations(module: Module, function: Function, harmless: set[str]) -> Iterator[Violation]:
    """An unrolled loop repeats its faults, so each rule reports a line once, and a wording once."""
    said: set[tuple[str, object]] = set()
    with contextlib.suppress(TooTangled):
        for rule, at, message in _faults(module, function, harmless):
            if said.isdisjoint(keys := [(rule, at.line), (rule, message)]):
                said.update(keys)
                yield Violation(rule, at.line, message, function.name, _source(module, at.source))


def _faults(module: Module, function: Function, harmless: set[str]) -> Iterator[Fault]:
    yield from issue.check_text(module, function)
    if not function.complete:
        return
    flow = Flow(function)
    yield from issue.check(flow)
    yield from allocation.check(flow)
    yield from mbarriers.check(flow)
    if module.arch in descriptors.ARCHITECTURES:
        yield from descriptors.check(flow)
    # The rest reason from what a kernel does not do, so they must see all that it does.
    callees = (next((name for name in call.operands if not name.startswith("(")), "") for call in flow.find("call"))
    if function.is_kernel and harmless.issuperset(callees):
        spans = addresses.Spans(flow)
        yield from allocation.check_kernel(flow)
        yield from addresses.check_kernel(flow, spans)
        yield from mbarriers.check_kernel(flow)
        yield from ordering.check_kernel(flow, spans)


def _source(module: Module, place: tuple[str, str] | None) -> str | None:
    if place is None or place[0] not in module.files or place[1] == "0":
        return None
    name = re.split(r"[/\\]", module.files[place[0]])[-1]
    return f"{name}:{place[1]}"
