"""Each variant of the native kernels compiles, fits the chip and passes the lint. Nothing runs."""

import re
from unittest import mock

import pytest
import triton
from descriptor_support import bad_descriptors, disassemble, leaking_pairs
from native_support import backward_passes, large, needs_gluon
from recurrence_support import GPUS

from gatedscan.portable import plan
from gatedscan.selftest.case import MEMBERS, SWEPT, Case
from kernelvet.ptx import lint

pytestmark = needs_gluon
SHAPES = [(128, 128), (128, 64), (64, 64)]  # V, and the scan's share of it
OPTIONS = {
    "packed": {},
    "bare": {"state": None, "cu_seqlens": None, "d_final": False},
    "odd": {"g": "bfloat16", "w": "float32", "state": "bfloat16", "cu_seqlens": "int64", "v_first": True},
}


def build(case, arch):
    import ptxemu

    from gatedscan.native.stages import passes
    from gatedscan.selftest.trials import lengths

    call = case.call(lengths(case), 1, 2)
    with (
        mock.patch.object(plan, "gpu", lambda _: GPUS[arch]),
        mock.patch.object(triton.JITFunction, "run"),
        ptxemu.compile_only(arch) as session,
    ):
        way = passes(call.x, case.scan_block)
        way.backward(call.x, call.settings, way.forward(call.x, call.settings)[2], call.d_output, call.d_final)
    assert backward_passes(session.kernels) == 1
    return session.kernels


def variants():
    members = [Case(member, device="cpu") for member in MEMBERS] + [Case("gated_delta_rule", device="cpu", g=None)]
    for member in members:
        for values, block in SHAPES[:: 2 if member.member in SWEPT else 1]:  # A sweep takes all of V.
            for name, options in OPTIONS.items():
                case = member._replace(values=values, scan_block=block, **options)
                case = case._replace(g=member.g and case.g)
                in_ci = (
                    case == member and member.g and member.member in ("simple_gla", "gated_delta_rule", "kda", "gdn2")
                )
                label = f"{case.member}{'' if case.g else '_without_g'}-{values}-{block}-{name}"
                yield pytest.param(case, id=label, marks=() if in_ci else pytest.mark.full)


def assert_sound(kernel, code, arch):
    assert kernel.metadata.shared <= GPUS[arch].shared_bytes, kernel.name
    assert not bad_descriptors(code) and not leaking_pairs(kernel.asm["ptx"]), f"{kernel.name} is miscompiled"


@pytest.mark.parametrize("case", list(variants()))
def test_for_blackwell(case, record_property):
    for kernel in build(case, 100):
        code, shared, columns = disassemble(kernel.asm["cubin"]), kernel.metadata.shared, kernel.metadata.tmem_size
        spills = len(re.findall(r"\bSTL\b", code))
        record_property(kernel.name, {"shared_bytes": shared, "columns": columns, "spills": spills})
        assert_sound(kernel, code, 100)
        assert not lint(kernel.asm["ptx"], shared), kernel.name
        assert spills <= (32 if "channel" in kernel.name else 0), f"{kernel.name} spills"
        if large([kernel]):
            assert "UTCHMMA" in code and "UTMALDG" in code and 0 < columns <= 512, kernel.name
            assert bool(re.search(r"\bHMMA", code)) == ("channel" in kernel.name), kernel.name


@pytest.mark.parametrize("case", list(variants()))
def test_for_hopper(case):
    for kernel in build(case, 90):
        code = disassemble(kernel.asm["cubin"])
        assert_sound(kernel, code, 90)
        assert "HGMMA" in code or not large([kernel]), kernel.name


def test_a_leaking_pair_would_be_noticed():
    """From a build in which it gave most threads the wrong tokens."""
    ptx = """
        mul.wide.u32 %rd85, %r2, 268435456;
        shl.b64 %rd87, %rd86, 33;
        or.b64 %rd88, %rd85, %rd87;
        mov.b64 {_, %r9}, %rd88;
    """
    assert leaking_pairs(ptx) == ["%rd88"]
    assert not leaking_pairs(ptx.replace("mul.wide.u32 %rd85, %r2, 268435456", "cvt.u64.u32 %rd85, %r2"))
