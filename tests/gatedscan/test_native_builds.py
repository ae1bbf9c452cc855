"""Each variant of the native kernels compiles, fits the chip and passes the lint. Nothing runs."""

import re
from unittest import mock

import pytest
import triton
from descriptor_support import bad_descriptors, disassemble
from native_support import needs_gluon
from recurrence_support import GPUS

from gatedscan import portable
from gatedscan.portable import plan
from gatedscan.selftest.case import MEMBERS, Case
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

    from gatedscan.native.stages import Stages

    call = case.call([150, 70], 1, 2)
    with (
        mock.patch.object(plan, "gpu", lambda _: GPUS[arch]),
        mock.patch.object(triton.JITFunction, "run"),
        ptxemu.compile_only(arch) as session,
    ):
        portable.backward(call.x, call.settings, None, call.d_output, call.d_final, Stages(case.scan_block))
    assert len(session.kernels) == 2
    return session.kernels


def variants():
    members = [Case(member, device="cpu") for member in MEMBERS] + [Case("gated_delta_rule", device="cpu", g=None)]
    for member in members:
        for values, block in SHAPES:
            for name, options in OPTIONS.items():
                case = member._replace(values=values, scan_block=block, **options)
                case = case._replace(g=member.g and case.g)
                in_ci = case == member and member.g and member.member in ("gated_delta_rule", "kda", "gdn2")
                label = f"{case.member}{'' if case.g else '_without_g'}-{values}-{block}-{name}"
                yield pytest.param(case, id=label, marks=() if in_ci else pytest.mark.full)


@pytest.mark.parametrize("case", list(variants()))
def test_for_blackwell(case, record_property):
    for kernel in build(case, 100):
        code, shared, columns = disassemble(kernel.asm["cubin"]), kernel.metadata.shared, kernel.metadata.tmem_size
        record_property(kernel.name, {"shared_bytes": shared, "columns": columns})
        assert "UTCHMMA" in code and "UTMALDG" in code and not re.search(r"\bHMMA", code), kernel.name
        assert not re.search(r"\b(STL|LDL)\b", code), f"{kernel.name} spills"
        assert 0 < columns <= 512 and shared <= GPUS[100].shared_bytes, kernel.name
        assert not bad_descriptors(code), f"{kernel.name} is miscompiled"
        assert not lint(kernel.asm["ptx"], shared), kernel.name


@pytest.mark.parametrize("case", list(variants()))
def test_for_hopper(case):
    for kernel in build(case, 90):
        code = disassemble(kernel.asm["cubin"])
        assert "HGMMA" in code and kernel.metadata.shared <= GPUS[90].shared_bytes, kernel.name
        assert not bad_descriptors(code), f"{kernel.name} is miscompiled"
