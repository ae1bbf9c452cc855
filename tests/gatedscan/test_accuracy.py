"""The output, the final state and every gradient against float64."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from native_support import with_native
from recurrence_support import (
    DELTA_RULES,
    GPUS,
    HEAD,
    MEMBERS,
    assert_right,
    call,
    each,
    interpreted,
    make,
    normalising,
    oracle,
    relative_errors,
    results,
)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32], ids=str)
@pytest.mark.parametrize("member", MEMBERS)
def test_ordinary_inputs(member, dtype, device):
    assert_right(member, make(member, B=2, H=2, dtype=dtype, device=device, **HEAD))


@with_native(emulated=False)
@pytest.mark.parametrize("member", MEMBERS)
def test_the_wide_blocks_that_a_full_gpu_gets(member, device, monkeypatch):
    x = make(member, T=200, state=False, device=device, **HEAD)
    if device == "cuda":
        x = make(member, B=3, T=520, H=32, state=False, device=device, **HEAD)
    else:
        monkeypatch.setitem(GPUS, 90, GPUS[90]._replace(multiprocessors=1))
    assert_right(member, x)


# OLMo's; the least; the most; sizes whose rows are not aligned to 16 bytes; Mamba-2's.
@pytest.mark.parametrize(
    ("member", "K", "V"),
    [
        *[(member, 96, 192) for member in ("gated_delta_rule", "kda")],
        *[(member, 16, 16) for member in ("simple_gla", "gdn2")],
        *[(member, 256, 256) for member in ("gla", "gated_delta_rule", "gdn2")],
        *[(member, 20, 50) for member in ("gated_delta_rule", "gdn2")],
        ("simple_gla", 128, 64),
        ("kda", 64, 64),
        ("gated_delta_rule", 32, 32),
    ],
)
def test_head_sizes(member, K, V, device):
    assert_right(member, make(member, H=2, K=K, V=V, device=device))


@with_native()
@pytest.mark.parametrize("member", MEMBERS)
def test_lengths_around_a_chunk(member, device):
    for length in (0, 1, 63, 64, 65):
        assert_right(member, make(member, B=2, T=length, H=2, device=device, **HEAD))


@pytest.mark.parametrize("member", MEMBERS)
def test_an_empty_batch(member, device):
    found = results(lambda x: call(member, x), make(member, B=0, T=5, device=device))
    assert (found["o"].shape, found["final"].shape, found["dq"].shape) == ((0, 5, 1, 32), (0, 1, 32, 32), (0, 5, 1, 32))


@with_native()
@pytest.mark.parametrize("member", MEMBERS)
def test_packed_sequences_with_grouped_heads(member, device):
    """Some are empty, and the first and last tokens are in none. The delta rules normalise, as models have them do."""
    x = make(member, T=270, H=2, HV=4, N=7, device=device, **HEAD)
    options = {"cu_seqlens": torch.tensor([2, 2, 66, 67, 67, 200, 260, 260], dtype=torch.int32, device=device)}
    if member in DELTA_RULES:
        x, options["use_qk_l2norm_in_kernel"] = x._replace(q=x.q * 3, k=x.k * 7), True
    assert_right(member, x, **options)


@pytest.mark.parametrize("form", ["chunk", "fused_recurrent"])
def test_states_with_values_first(form, device):
    x = make("kda", T=70, H=2, K=96, V=192, device=device)
    assert_right("kda", x._replace(state=x.state.mT), form, state_v_first=True)


@with_native(emulated=False)
@pytest.mark.parametrize("member", MEMBERS)
def test_decoding(member, device):
    assert_right(member, make(member, B=2, T=5, H=2, device=device, **HEAD), "fused_recurrent")


@pytest.mark.parametrize("member", ["gated_delta_rule", "gdn2"])
def test_decoding_goes_on_from_a_prefill(member, device):
    x = make(member, B=2, T=70, H=2, device=device, **HEAD)
    _, state = call(member, x.tokens(0, 68))
    for t in (68, 69):
        output, state = call(member, x.tokens(t, t + 1)._replace(state=state), "fused_recurrent")
    wanted, final = oracle(x)
    assert (output - wanted[:, 69:]).norm() < 5e-3 * wanted[:, 69:].norm()
    assert (state - final).norm() < 5e-3 * final.norm()


@with_native()
@pytest.mark.parametrize("scale", [0.0, 1.0, -0.3, 1e-4])
def test_any_scale(scale, device):
    assert_right("kda", make("kda", H=2, device=device, **HEAD), scale=scale)


@pytest.mark.parametrize(("norm", "values", "gradient"), [(0.02, 0.01, 2048), (0.002, 100, 0.01), (100, 1, 0.002)])
def test_float16_has_the_range_for_vectors_of_any_norm(norm, values, gradient, device):
    x = make("gated_delta_rule", H=2, dtype=torch.float16, device=device, **HEAD)
    x = x._replace(q=x.q * norm, k=x.k * norm, v=x.v * values, state=x.state * values)
    x.q[:, 40:50] = x.k[:, 40:50] = 0
    upstream, options = [(x.v / values * gradient), x.state * 0], normalising("gated_delta_rule")
    found = results(lambda y: call("gated_delta_rule", y, **options), x, upstream)
    wanted = results(lambda y: oracle(y, **options), each(torch.Tensor.double, x), [y.double() for y in upstream])
    errors = relative_errors(found, wanted)
    del errors["dq"], errors["dk"]  # They scale with 1 / norm, and truly leave the range of float16.
    assert all(error < 5e-3 for error in errors.values()), errors


@st.composite
def calls(draw):
    member, heads = draw(st.sampled_from(MEMBERS)), draw(st.integers(1, 2))
    lengths = draw(st.lists(st.integers(0, 70), min_size=1, max_size=4))
    sizes = {"K": draw(st.sampled_from([8, 24])), "V": draw(st.sampled_from([8, 40])), "H": heads}
    sizes |= {"HV": heads * draw(st.integers(1, 3)), "state": draw(st.booleans()), "seed": draw(st.integers(0, 99))}
    options = {"use_qk_l2norm_in_kernel": True} if member in DELTA_RULES and draw(st.booleans()) else {}
    if draw(st.booleans()):
        sizes |= {"T": sum(lengths), "N": len(lengths)}
        options["cu_seqlens"] = torch.tensor([0, *lengths]).cumsum(0)
    else:
        sizes |= {"B": len(lengths), "T": lengths[0]}
    x = make(member, dtype=torch.float32, **sizes)
    x = x._replace(g=None if x.g is None else x.g * draw(st.sampled_from([0, 1, 40])))
    return member, x, draw(st.sampled_from(["chunk", "fused_recurrent"])), options


@given(calls())
def test_any_call_in_pytorch(case):
    assert_right(*case[:3], **case[3])


def test_any_call_in_the_kernels():
    @settings(max_examples=25)
    @given(calls())
    def check(case):
        assert_right(*case[:3], **case[3])

    with interpreted():
        check()
