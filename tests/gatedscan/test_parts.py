"""A large call takes its sequences in parts, to hold fewer states. Here small calls are made to."""

from unittest import mock

import pytest
import torch
from descriptor_support import disassemble
from hypothesis import given, settings
from hypothesis import strategies as st
from native_support import emulated, needs_gluon, with_native
from recurrence_support import HEAD, MEMBERS, call, each, interpreted, make, normalising, results

from gatedscan.call import Settings
from gatedscan.portable import plan
from gatedscan.portable.kernels import scans
from gatedscan.selftest.case import SWEPT, Case

IN_PARTS = MEMBERS[:4]


def in_parts():
    return mock.patch.multiple(plan, _WORTH_PARTS=0, _CHUNKS_FOR_PARTS=0)


def assert_parts_change_no_bit(member, x, **options):
    def function(y):
        output, final = call(member, y, scale=0.3, **normalising(member), **options)
        return output, output.new_zeros(()) if final is None else final

    whole = results(function, x)
    with in_parts():
        assert plan.starts_shape(x, Settings(options.get("cu_seqlens"), 0.3, backend="portable"))[0] > 1
        torch.testing.assert_close(results(function, x), whole, rtol=0, atol=0)


@pytest.mark.parametrize("device", ["interpreter", pytest.param("cuda", marks=pytest.mark.gpu)], indirect=True)
@pytest.mark.parametrize("packed", [False, True])
@pytest.mark.parametrize("member", SWEPT)
def test_parts_change_no_bit_where_only_the_portable_kernels_take_parts(member, packed, device, request):
    test_parts_change_no_bit(member, packed, device, request)


@with_native(pytorch=False)
@pytest.mark.parametrize("packed", [False, True])
@pytest.mark.parametrize("member", [member for member in IN_PARTS if member not in SWEPT])
def test_parts_change_no_bit(member, packed, device, request):
    options = {"backend": "native" if request.node.callspec.params["device"] in ("native", "emulated") else "portable"}
    if packed:
        x = make(member, T=400, N=4, device=device, **HEAD)
        options["cu_seqlens"] = torch.tensor([0, 30, 30, 330, 400], device=device)
    else:
        x = make(member, B=2, T=150, state=False, device=device, **HEAD)
    assert_parts_change_no_bit(member, x, **options)


@pytest.mark.parametrize(("arch", "backend", "parts"), [(100, "auto", 0), (100, "native", 2), (90, "auto", 2)])
def test_gdn_is_taken_whole_where_its_passes_have_different_scans(arch, backend, parts):
    with in_parts(), interpreted(arch):
        assert plan.starts_shape(make("gated_delta_rule"), Settings(None, 0.3, backend=backend))[0] == parts


def test_the_self_test_tries_the_build_that_parts_take():
    x, settings = make("gla", state=False, **HEAD), Settings(None, 0.3)
    whole = Case.like(x, settings, False, 128)
    with in_parts():
        assert Case.like(x, settings, False, 128) == whole._replace(state="float32", d_final=True) != whole


@pytest.mark.parametrize("backend", ["portable", pytest.param("native", marks=[pytest.mark.full, needs_gluon])])
def test_both_builds_of_a_delta_rules_scan_fuse_the_same_sums(backend):
    """One build hands its states to the other. An interpreter fuses nothing, so only the listings would show this."""
    x = make("gated_delta_rule", T=3, **HEAD)
    with interpreted(90) if backend == "portable" else emulated(90) as run:
        run.compile = True
        results(lambda y: call("gated_delta_rule", y, backend=backend), x)
        portable = [kernel for cache in scans.scan.device_caches.values() for kernel in cache[0].values()]
    built = portable if backend == "portable" else [kernel for kernel in run.kernels if kernel.name == "native_scan"]
    forward, backward = (disassemble(kernel.asm["cubin"]).count("FFMA") for kernel in built)
    assert forward == backward


@settings(max_examples=12)
@given(
    st.sampled_from(IN_PARTS),
    st.lists(st.integers(0, 350), min_size=1, max_size=4),
    st.sampled_from([torch.bfloat16, torch.float32]),
    st.booleans(),
    st.booleans(),
)
def test_whatever_the_lengths_and_the_states(member, lengths, dtype, v_first, final):
    x = make(member, T=sum(lengths) + 3, N=len(lengths), HV=2, K=16, V=16, dtype=dtype)
    options = {"cu_seqlens": torch.tensor([0, *lengths[:-1], lengths[-1] + 3]).cumsum(0), "output_final_state": final}
    options |= {} if member == "linear_attn" else {"state_v_first": v_first}
    with interpreted():
        assert_parts_change_no_bit(member, x._replace(state=x.state.to(dtype)), **options)


@pytest.mark.parametrize("offsets", [[0, 90, 40, 40], [-5, 10, 400, 2**31 - 1], [150, 100, 50, 0]])
@pytest.mark.parametrize("backend", ["portable", pytest.param("native", marks=[pytest.mark.full, needs_gluon])])
def test_offsets_that_make_no_sense_touch_no_memory_but_ours(offsets, backend, monkeypatch):
    """The interpreter and the emulator fail on a stray access."""
    if backend == "native":
        monkeypatch.setattr("gatedscan.native.descriptors._PROBED", 0)  # Spare room would hide one.
    member = "gla" if backend == "native" else "simple_gla"
    x = make(member, N=3, K=128, V=64)
    with in_parts(), emulated() if backend == "native" else interpreted():
        found = results(lambda y: call(member, y, cu_seqlens=torch.tensor(offsets), backend=backend), x)
    assert found["dq"].shape == x.q.shape


def test_the_operator_is_registered_truly():
    arguments = (*each(torch.Tensor.requires_grad_, make("simple_gla")), None, 0.1, False, False, True, "auto", False)
    checks = ("test_schema", "test_faketensor", "test_aot_dispatch_dynamic")
    with in_parts(), interpreted():
        found = torch.library.opcheck(torch.ops.gatedscan.forward, arguments, test_utils=checks)
    assert set(found.values()) == {"SUCCESS"}
