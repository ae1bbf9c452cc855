"""Seeded bugs, as edits of a kernel's PTX: `ptxemu.emulate(arch, edit=FAULTS[name])`.

An edit changes every instruction of its kind, keeps the line numbers, and leaves PTX that ptxas accepts. It returns a
kernel that has no such instruction unchanged.
"""

import re
from collections.abc import Callable

from ptxemu.parse import OPERAND

Edit = Callable[[str], str]
Rewrite = Callable[[str, str, list[str]], str]  # from a guard, an opcode and operands, to the statements in their place

_MMA = r"tcgen05\.mma"
_WGMMA = r"wgmma\.mma_async"
_EITHER_MMA = f"{_MMA}|{_WGMMA}"
_WAIT = r"mbarrier\.try_wait"
_EXPECT = r"mbarrier\.arrive\.expect_tx"
_TMA_LOAD = r"cp\.async\.bulk\.tensor\.\dd\.shared"
_TMA_STORE = r"cp\.async\.bulk\.tensor\.\dd\.global"
_BARRIER = r"bar\.sync"
_B_DESCRIPTOR, _INSTRUCTION_DESCRIPTOR = 2, 3  # operand positions


def _statement(guard: str, opcode: str, operands: list[str]) -> str:
    return f"{guard}{opcode} {', '.join(operands)};"


def _rewriting(opcodes: str, rewrite: Rewrite) -> Edit:
    pattern = re.compile(rf"(@\S+\s+)?(?<![\w.])((?:{opcodes})[^\s;]*)([^;]*);")
    return lambda ptx: pattern.sub(lambda found: rewrite(found[1] or "", found[2], OPERAND.findall(found[3])), ptx)


def _dropping(opcodes: str) -> Edit:
    return _rewriting(opcodes, lambda *statement: "")


def _between(start: str, end: str, edit: Edit) -> Edit:
    """Applies an edit from each `start` through the next `end` in the text."""
    pattern = re.compile(rf"(?:{start}).*?(?:{end})[^;]*;", re.DOTALL)
    return lambda ptx: pattern.sub(lambda found: edit(found[0]), ptx)


def _changing(opcodes: str, position: int, operation: str, constant: int) -> Edit:
    """Passes one operand through an instruction, such as `xor.b64`, with a constant. An address keeps its offset."""
    kind = operation.rpartition(".")[2]

    def rewrite(guard: str, opcode: str, operands: list[str]) -> str:
        value = re.findall(r"[^\s\[\]+]+", operands[position])[0]
        operands[position] = operands[position].replace(value, "fault", 1)
        change = f"mov.{kind} fault, {value}; {operation} fault, fault, {constant};"
        return f"{{ .reg .{kind} fault; {change} {_statement(guard, opcode, operands)} }}"

    return _rewriting(opcodes, rewrite)


def _in_turn(*edits: Edit) -> Edit:
    def edit(ptx: str) -> str:
        for each in edits:
            ptx = each(ptx)
        return ptx

    return edit


def _succeed_at_once(guard: str, opcode: str, operands: list[str]) -> str:
    return f"mov.pred {operands[0]}, -1;"


def _skip_load_waits(ptx: str) -> str:
    """A wait is for an MMA if it is the first after a tcgen05.commit. The others are for TMA."""
    hidden = _between(r"tcgen05\.commit", _WAIT, lambda text: text.replace("try_wait", "kept_wait"))(ptx)
    return _rewriting(_WAIT, _succeed_at_once)(hidden).replace("kept_wait", "try_wait")


def _by_second_warp(guard: str, opcode: str, operands: list[str]) -> str:
    choose = ".reg .b32 thread; .reg .pred fault; mov.u32 thread, %tid.x; setp.eq.u32 fault, thread, 32;"
    return f"{{ {choose} {_statement('@fault ', opcode, operands)} }}"


def _invalidate_too(guard: str, opcode: str, operands: list[str]) -> str:
    return f"{_statement(guard, opcode, operands)} {guard}mbarrier.inval.shared::cta.b64 {operands[2]};"


def _relinquish_first(guard: str, opcode: str, operands: list[str]) -> str:
    return f"{guard}tcgen05.relinquish_alloc_permit.cta_group::1.sync.aligned; {_statement(guard, opcode, operands)}"


def _free_early(ptx: str) -> str:
    """Moves the deallocation up to where the permit is given back, which Triton does right after allocating."""
    freeing = re.search(r"tcgen05\.dealloc[^;]*;", ptx)
    if freeing is None:
        return ptx
    without = _dropping(r"tcgen05\.dealloc")(ptx)
    return _rewriting(r"tcgen05\.relinquish", lambda guard, *rest: guard + freeing[0])(without)


def _transpose_b(guard: str, opcode: str, operands: list[str]) -> str:
    return _statement(guard, opcode, [*operands[:-1], str(1 - int(operands[-1]))])


def _accumulating(always: bool) -> Edit:
    flag = "-1" if always else "0"

    def rewrite(guard: str, opcode: str, operands: list[str]) -> str:
        operands[4 if opcode.startswith("tcgen05") else 3] = "fault"
        return f"{{ .reg .pred fault; mov.pred fault, {flag}; {_statement(guard, opcode, operands)} }}"

    return _rewriting(_MMA if always else _EITHER_MMA, rewrite)


def _swap_inner_coordinates(guard: str, opcode: str, operands: list[str]) -> str:
    operands[1] = re.sub(r"\{([^,}]+), ([^,}]+)", r"{\2, \1", operands[1])
    return _statement(guard, opcode, operands)


SYNCHRONISATION: dict[str, Edit] = {
    "no_wait_for_load": _skip_load_waits,
    "no_wait_for_mma": _between(r"tcgen05\.commit", _WAIT, _rewriting(_WAIT, _succeed_at_once)),
    "no_mma_commit": _dropping(r"tcgen05\.commit"),
    "commit_from_another_warp": _rewriting(r"tcgen05\.commit", _by_second_warp),
    "phase_never_flips": _changing(_WAIT, 2, "and.b32", 0),
    "phase_inverted": _changing(_WAIT, 2, "xor.b32", 1),
    "expects_too_few_bytes": _changing(_EXPECT, 2, "shr.b32", 1),
    "expects_too_many_bytes": _changing(_EXPECT, 2, "add.s32", 16),
    "arrival_count_too_high": _changing(r"mbarrier\.init", 1, "add.s32", 1),
    "mbarrier_not_initialised": _dropping(r"mbarrier\.init"),
    "mbarrier_invalidated_in_flight": _rewriting(_TMA_LOAD, _invalidate_too),
    "no_proxy_fence": _dropping(r"fence\.proxy\.async"),
    "no_barrier_after_shared_stores": _between(
        r"st\.shared|stmatrix", f"{_EITHER_MMA}|{_TMA_STORE}", _dropping(_BARRIER)
    ),
    "no_barrier_after_tensor_stores": _between(r"tcgen05\.wait::st", _MMA, _dropping(_BARRIER)),
    "no_wait_for_tensor_store": _dropping(r"tcgen05\.wait::st"),
    "no_wait_for_tensor_load": _dropping(r"tcgen05\.wait::ld"),
    "no_fence_before_sync": _dropping(r"tcgen05\.fence::before"),
    "no_fence_after_sync": _dropping(r"tcgen05\.fence::after"),
    "no_wait_for_tma_store": _dropping(r"cp\.async\.bulk\.wait_group"),
    "tma_store_wait_leaves_one_more": _rewriting(
        r"cp\.async\.bulk\.wait_group", lambda guard, opcode, left: _statement(guard, opcode, [str(int(left[0]) + 1)])
    ),
    "no_tma_store_commit": _dropping(r"cp\.async\.bulk\.commit_group"),
    "no_wgmma_fence": _dropping(r"wgmma\.fence"),
    "no_wgmma_commit": _dropping(r"wgmma\.commit_group"),
    "no_wait_for_wgmma": _dropping(r"wgmma\.wait_group"),
    "mma_from_every_thread": _rewriting(_MMA, lambda guard, *rest: _statement("", *rest)),
}

TENSOR_MEMORY: dict[str, Edit] = {
    "tensor_memory_leaked": _dropping(r"tcgen05\.dealloc"),
    "tensor_memory_used_after_free": _free_early,
    "allocation_too_small": _changing(r"tcgen05\.(?:de)?alloc", 1, "shr.b32", 1),
    "allocation_after_relinquish": _rewriting(r"tcgen05\.alloc", _relinquish_first),
    "another_warps_lanes": _changing(r"tcgen05\.ld", 1, "xor.b32", 32 << 16),
}

DESCRIPTORS: dict[str, Edit] = {
    "wrong_swizzle": _in_turn(
        _changing(_MMA, _B_DESCRIPTOR, "xor.b64", 6 << 61), _changing(_WGMMA, _B_DESCRIPTOR, "xor.b64", 3 << 62)
    ),
    "wrong_stride_offset": _changing(_EITHER_MMA, _B_DESCRIPTOR, "sub.s64", 32 << 32),
    "wrong_start_address": _changing(_EITHER_MMA, _B_DESCRIPTOR, "xor.b64", 2),
    "hopper_descriptor_on_blackwell": _changing(_MMA, _B_DESCRIPTOR, "xor.b64", 1 << 46),
    "wrong_major": _in_turn(
        _changing(_MMA, _INSTRUCTION_DESCRIPTOR, "xor.b32", 1 << 16), _rewriting(_WGMMA, _transpose_b)
    ),
    "wrong_operand_type": _changing(_MMA, _INSTRUCTION_DESCRIPTOR, "xor.b32", 1 << 7 | 1 << 10),
    "wrong_columns": _changing(_MMA, _INSTRUCTION_DESCRIPTOR, "sub.s32", 2 << 17),
    "wrong_rows": _changing(_MMA, _INSTRUCTION_DESCRIPTOR, "xor.b32", (4 ^ 8) << 24),
    "accumulates_onto_stale_values": _accumulating(always=True),
    "never_accumulates": _accumulating(always=False),
    "tma_coordinates_swapped": _rewriting(_TMA_LOAD, _swap_inner_coordinates),
    "tma_destination_misaligned": _changing(_TMA_LOAD, 0, "add.s32", 64),
}

FAULTS: dict[str, Edit] = SYNCHRONISATION | TENSOR_MEMORY | DESCRIPTORS
