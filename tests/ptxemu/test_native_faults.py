"""The seeded bugs, put into one of gatedscan's native kernels at a time."""

import ptxemu
import pytest
import torch
from native_support import emulated
from ptxemu.faults import FAULTS
from recurrence_support import call, each, make

from .kernels import randn, relative_error

full = pytest.mark.full
KERNELS = [
    ("gated_delta_rule", "native_reverse_scan", 100),
    pytest.param("gated_delta_rule", "native_reverse_scan", 90, marks=full),
    *(pytest.param("gated_delta_rule", "native_scan", arch, marks=full) for arch in ptxemu.ARCHS),
    *(pytest.param("gated_delta_rule", "native_gradients", arch, marks=full) for arch in ptxemu.ARCHS),
    *(pytest.param("gdn2", "native_channel_gradients", arch, marks=full) for arch in ptxemu.ARCHS),
    *(pytest.param("simple_gla", "native_sweep", arch, marks=full) for arch in ptxemu.ARCHS),
]


@pytest.mark.parametrize(("member", "name", "arch"), KERNELS)
def test_every_fault_is_caught(member, name, arch, record_property):
    x = each(torch.Tensor.requires_grad_, make(member, T=150, K=128, V=128))
    leaves = [y for y in x if y is not None]

    def gradients(edit):
        with ptxemu.emulate(arch, edit=lambda ptx: edit(ptx) if f".entry {name}(" in ptx else ptx) as session:
            found = torch.autograd.grad(outputs, leaves, upstream, retain_graph=True)
        return found, {kernel.name: kernel.asm["ptx"] for kernel in session.kernels}[name]

    def outcome(edit):
        try:
            error = max(map(relative_error, gradients(edit)[0], clean))
        except ptxemu.Hazard:
            return "hazard"
        return "wrong result" if error > 0.05 else "missed"

    with emulated(arch, multiprocessors=1):
        outputs = call(member, x, backend="native")
        upstream = [randn(*y.shape, dtype=y.dtype) for y in outputs]
        clean, ptx = gradients(lambda text: text)
        outcomes = {fault: outcome(edit) for fault, edit in FAULTS.items() if edit(ptx) != ptx}
    record_property("outcomes", outcomes)
    assert len(outcomes) >= 15
    assert [fault for fault, found in outcomes.items() if found == "missed"] == []
