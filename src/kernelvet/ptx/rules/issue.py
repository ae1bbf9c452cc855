"""Who may issue a tcgen05 instruction: which targets, which groups of blocks and which threads."""

from __future__ import annotations

from collections.abc import Iterator

from kernelvet.ptx.flow import WHOLE_WARP, Flow
from kernelvet.ptx.rules import Fault
from kernelvet.ptx.syntax import Function, Module
from kernelvet.ptx.values import WARP

ARCHITECTURES = range(100, 120)


def check_text(module: Module, function: Function) -> Iterator[Fault]:
    """What needs no knowledge of values or paths."""
    used = [i for i in function.instructions if i.opcode.startswith("tcgen05.")]
    if used and module.arch and not (module.arch in ARCHITECTURES and module.suffix in ("a", "f")):
        message = f"tcgen05 needs a target such as sm_100a or sm_100f, and this is sm_{module.arch}{module.suffix}"
        yield Fault("target", used[0], message)
    grouped = [(i, group) for i in used if (group := i.qualifier("cta_group"))]
    for instruction, group in grouped:
        first, usual = grouped[0]
        if group != usual:
            message = f"cta_group::{group} here and cta_group::{usual} at line {first.line}; a kernel must keep to one"
            yield Fault("cta-group", instruction, message)
            break


def check(flow: Flow) -> Iterator[Fault]:
    for instruction in flow.find("tcgen05."):
        if "aligned" not in instruction.parts:
            continue
        threads = flow.launched(instruction)
        for warp in range(flow.function.most_threads // WARP):
            lanes = threads >> warp * WARP & WHOLE_WARP
            if lanes not in (0, WHOLE_WARP):
                message = f"{instruction.name} needs a whole warp, and only {lanes.bit_count()} of warp {warp}'s 32"
                yield Fault("whole-warp", instruction, f"{message} threads can run it")
                break
