"""The instruction descriptor and the shared-memory descriptors of `tcgen05.mma`, as far as their bits are known."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from kernelvet.ptx.flow import Flow, first_thread
from kernelvet.ptx.rules import Fault
from kernelvet.ptx.syntax import Instruction


class _Kind(NamedTuple):
    inputs: dict[int, str]
    results: dict[int, str] | None  # None for the block-scaled kinds, whose descriptor has no such field
    zeros: tuple[int, ...]  # bits that are reserved, or ask for what this kind cannot do


_NARROW = {0: "e4m3", 1: "e5m2", 3: "e2m3", 4: "e3m2", 5: "e2m1"}
_FOUR_BIT = _Kind({1: "e2m1"}, None, (0, 1, 3, 6, 12, 15, 16, 24, 25, 26))
_KINDS = {
    "f16": _Kind({0: "f16", 1: "bf16"}, {0: "f16", 1: "f32"}, (3, 6, 23, 29)),
    "tf32": _Kind({2: "tf32"}, {1: "f32"}, (3, 6, 23, 29)),
    "f8f6f4": _Kind(_NARROW, {0: "f16", 1: "f32"}, (3, 6, 23, 29)),
    "i8": _Kind({0: "u8", 1: "s8"}, {2: "s32"}, (6, 13, 14, 23, 29)),
    "mxf8f6f4": _Kind(_NARROW, None, (0, 1, 3, 6, 24, 25, 26, 31)),
    "mxf4": _FOUR_BIT,
    "mxf4nvf4": _FOUR_BIT,
}
# Later chips give the reserved bits meanings.
ARCHITECTURES = (100, 101, 103, 110)


def _descriptor(flow: Flow, mma: Instruction) -> int | None:
    return flow.constant(mma, 4 if "sp" in mma.parts else 3)


def shape(flow: Flow, mma: Instruction) -> tuple[int, int] | None:
    """M and N."""
    descriptor = _descriptor(flow, mma)
    return None if descriptor is None else ((descriptor >> 24 & 31) * 16, (descriptor >> 17 & 63) * 8)


def shared_operands(instruction: Instruction) -> Iterator[tuple[str, str]]:
    """The name and the operand of each matrix that an MMA or a copy takes from shared memory."""
    names = ("A", "B") if instruction.name == "tcgen05.mma" else ("the source",)
    for name, operand in zip(names, instruction.operands[1:]):
        if not operand.startswith("["):
            yield name, operand


def check(flow: Flow) -> Iterator[Fault]:
    for mma in flow.find("tcgen05.mma"):
        descriptor, size, kind = _descriptor(flow, mma), shape(flow, mma), mma.qualifier("kind")
        if descriptor is None or size is None or kind not in _KINDS:
            continue
        if problem := _wrong_shape(mma, kind, *size):
            yield Fault("mma-shape", mma, f"instruction descriptor {descriptor:#010x}: {problem}")
        if problem := _wrong_types(descriptor, kind):
            yield Fault("mma-types", mma, f"instruction descriptor {descriptor:#010x}: {problem}")
        if stray := [str(bit) for bit in _KINDS[kind].zeros if descriptor >> bit & 1]:
            problem = f"kind::{kind} needs 0 in bit {', '.join(stray)}"
            yield Fault("mma-reserved", mma, f"instruction descriptor {descriptor:#010x}: {problem}")
    for instruction in flow.find("tcgen05.mma", "tcgen05.cp"):
        for name, operand in shared_operands(instruction):
            value, known = flow.seen_by(flow.read(operand, instruction), first_thread(flow.runners(instruction)))
            if problem := _wrong_layout(int(value[0]), int(known[0])):
                yield Fault("shared-descriptor", instruction, f"the shared-memory descriptor of {name} {problem}")


def _wrong_shape(mma: Instruction, kind: str, m: int, n: int) -> str | None:
    paired, scaled = mma.qualifier("cta_group") == "2", _KINDS[kind].results is None
    rows: Sequence[int]
    columns: Sequence[int]
    if "ws" in mma.parts:
        rows, columns = (32, 64, 128), (64, 128) if "sp" in mma.parts else (64, 128, 256)
    elif paired:
        step = 32 if kind == "i8" else 16
        rows, columns = (256,) if scaled and "sp" in mma.parts else (128, 256), range(step, 257, step)
    else:
        rows = (128,) if scaled else (64, 128)
        columns = (8, 16, 24, *range(32, 257, 16)) if kind == "i8" else range(8, 257, 8)
    for name, size, allowed in (("M", m, rows), ("N", n, columns)):
        if size not in allowed:
            listed = [*allowed[:5], "...", allowed[-1]] if len(allowed) > 6 else allowed
            return f"{name} is {size}, and this form of MMA takes {', '.join(map(str, listed))}"
    return None


def _wrong_types(descriptor: int, kind: str) -> str | None:
    inputs, results, _ = _KINDS[kind]
    a, d = descriptor >> 7 & 7, descriptor >> 4 & 3
    b = descriptor >> 10 & (3 if _KINDS[kind] is _FOUR_BIT else 7)
    for name, code, allowed in (("A", a, inputs), ("B", b, inputs), ("D", d, results)):
        if allowed and code not in allowed:
            choices = ", ".join(f"{number} ({dtype})" for number, dtype in allowed.items())
            return f"the type of {name} is {code}, and kind::{kind} takes {choices}"
    if kind == "f16" and d == 0 and (a or b):
        return "bf16 inputs need an f32 accumulator"
    return None


def _wrong_layout(value: int, known: int) -> str | None:
    if (value ^ 1 << 46) & known & 0b111 << 46:
        return "must have 0b001 in bits 46 to 48, which a descriptor made for Hopper's wgmma lacks"
    if value >> 53 & 0xFF:
        return "must have 0 in bits 53 to 60"
    if known >> 61 == 0b111 and value >> 61 in (3, 5, 7):
        return f"has swizzle mode {value >> 61} in bits 61 to 63; the modes are 0, 1, 2, 4 and 6"
    return None
