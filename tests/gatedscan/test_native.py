"""The native backward against float64. Without a GPU its PTX runs in the emulator, which also looks for races."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from native_support import backward_passes, emulated, large, native_device, needs_gluon  # noqa: F401
from recurrence_support import (
    DELTA_RULES,
    MEMBERS,
    assert_right,
    call,
    each,
    errors,
    make,
    normalising,
    oracle,
    relative_errors,
    results,
)

pytestmark = needs_gluon
IN_CI = ("simple_gla", "gated_delta_rule", "gdn2")  # between them, every kernel
full = pytest.mark.full


def three_chunks(member, V=128, **sizes):
    return make(member, T=150, K=128, V=V, **sizes)


@pytest.mark.parametrize("member", [pytest.param(name, marks=() if name in IN_CI else full) for name in MEMBERS])
def test_the_blackwell_code_gives_every_gradient(member, record_property):
    """With a ragged tail and an initial state. So few programs use every buffer again, and both sizes of scan."""
    with emulated(100, multiprocessors=1 + MEMBERS.index(member) % 2) as session:
        found = errors(member, three_chunks(member), backend="native", **normalising(member))
    record_property("errors", found)
    assert max(found.values()) <= 5e-3, found
    launches = 4 if member in DELTA_RULES else 2 if member == "gla" else 6
    assert ["tcgen05.mma" in kernel.asm["ptx"] for kernel in large(session.kernels)] == [True] * launches


@full
@pytest.mark.parametrize(("arch", "V"), [(100, 128), (100, 64), (90, 128), (90, 64)])
@pytest.mark.parametrize("member", MEMBERS)
def test_no_schedule_changes_a_bit(member, arch, V):
    x, found = three_chunks(member, V), []
    for schedule in ("late", "early", "random"):
        with emulated(arch, multiprocessors=1, schedule=schedule):
            found.append(results(lambda y: call(member, y, backend="native", **normalising(member)), x))
    torch.testing.assert_close(found[1:], found[:1] * 2, rtol=0, atol=0)


@pytest.mark.parametrize("V", [64, 128])
@pytest.mark.parametrize("member", MEMBERS)
def test_ordinary_inputs(member, V, device):
    assert_right(member, three_chunks(member, V, B=2, device=device), backend="native")


def test_a_delta_rule_without_decay(device):
    x = three_chunks("gated_delta_rule", device=device)._replace(g=None)
    found = results(lambda y: call("gated_delta_rule", y, g=None, backend="native"), x)
    assert max(relative_errors(found, results(oracle, each(torch.Tensor.double, x))).values()) <= 5e-3


@pytest.mark.parametrize("member", ["gated_delta_rule", "gdn2"])
def test_states_with_values_first_and_gates_of_other_dtypes(member, device):
    x = three_chunks(member, 64, device=device)
    x = x._replace(g=x.g.half(), state=x.state.mT.bfloat16())
    x = x._replace(w=x.w.float()) if member == "gdn2" else x._replace(b=x.b.float())
    assert_right(member, x, backend="native", state_v_first=True)


@pytest.mark.parametrize("member", ["simple_gla", "gdn2"])
def test_inputs_that_tma_cannot_address(member, device):
    """Tensors that start at an odd element, tokens an odd distance apart, and one token repeated by a stride of 0."""
    x = make(member, T=70, K=128, V=128, device=device)
    x = x._replace(k=(x.k[:, :1] / 4).expand_as(x.k))
    wanted = results(lambda y: call(member, y, backend="native"), each(torch.Tensor.contiguous, x))

    def shifted(y):
        return torch.cat([y.new_zeros(1), y.flatten()])[1:].view(y.shape)

    spaced = torch.nn.functional.pad(x.q, (0, 3))[..., :128]
    for views in (each(shifted, x), x._replace(q=spaced)):
        torch.testing.assert_close(results(lambda y: call(member, y, backend="native"), views), wanted)


@given(st.integers(1, 1500), st.integers(0, 2000), st.sampled_from([0, 128, 131, 136, 384]))
def test_a_ragged_descriptor_holds_the_same_values_in_memory_that_tma_may_probe(tokens, start, stride):
    """Neither the emulator nor Hopper would show the fault that Blackwell is known to give without that room."""
    from gatedscan.native import descriptors

    x = (
        torch.randn(start + tokens * max(stride, 128))
        .bfloat16()
        .as_strided((1, tokens, 1, 128), (0, stride, 0, 1), start)
    )
    found = descriptors.tokens(x, 128, stride)
    base = found.base
    assert torch.equal(base, x) and (tokens == 1 or found.strides[-2] == base.stride(1))
    assert base.untyped_storage().nbytes() - 2 * base.storage_offset() >= 256 << 10


def test_large_aligned_views_are_not_copied():
    from gatedscan.native import descriptors

    x = torch.zeros(1, 1024, 3, 128, dtype=torch.bfloat16)[:, :, 1:2]
    assert descriptors.tokens(x, 128, 384).base.data_ptr() == x.data_ptr()


@full
@pytest.mark.parametrize("offsets", [[0, 90, 40, 40], [-5, 10, 400, 2**31 - 1], [150, 100, 50, 0]])
@pytest.mark.parametrize("member", IN_CI)
def test_offsets_that_make_no_sense_touch_no_memory_but_ours(member, offsets, monkeypatch):
    """The emulator fails on any stray access. Sequences that overlap are left out: they do race, on our own memory."""
    monkeypatch.setattr("gatedscan.native.descriptors._PROBED", 0)  # Spare room would hide one.
    options = {"backend": "native", "cu_seqlens": torch.tensor(offsets)}
    with emulated() as session:
        results(lambda x: call(member, x, **options), three_chunks(member, 64, N=3))
    assert backward_passes(session.kernels) == 1


@st.composite
def calls(draw):
    member, lengths = draw(st.sampled_from(MEMBERS)), draw(st.lists(st.integers(0, 140), max_size=2))
    lengths.insert(draw(st.integers(0, len(lengths))), draw(st.integers(20, 140)))
    sizes = {"V": draw(st.sampled_from([64, 128])), "HV": draw(st.integers(1, 2)), "seed": draw(st.integers(0, 99))}
    x = make(member, T=sum(lengths), N=len(lengths), K=128, **sizes)
    options = {"use_qk_l2norm_in_kernel": draw(st.booleans())} if member in DELTA_RULES else {}
    gpu = {"multiprocessors": draw(st.integers(1, 5)), "schedule": "random", "seed": sizes["seed"]}
    return member, x, options | {"cu_seqlens": torch.tensor([0, *lengths]).cumsum(0)}, gpu


@full
@settings(max_examples=10)
@given(calls())
def test_any_packed_call(case):
    member, x, options, gpu = case
    with emulated(**gpu):
        assert_right(member, x, backend="native", **options)
