"""The native kernels of linear attention and SSD cut sequences into segments. Here the segments are two chunks long."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from native_support import emulated, native_device, needs_gluon  # noqa: F401
from recurrence_support import HEAD, assert_right, call, each, make, oracle, relative_errors, results

from gatedscan import dispatch, portable
from gatedscan.selftest.case import SWEPT

pytestmark = needs_gluon
full = pytest.mark.full


@pytest.fixture(scope="module", autouse=True)
def short_segments():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("gatedscan.native.sweeps.SEGMENT", 128)
        yield


def natively(member, x, upstream=None, **options):
    return results(lambda y: call(member, y, backend="native", **options), x, upstream)


def test_states_cross_segments_both_ways():
    x = make("simple_gla", T=270, **HEAD)
    with emulated(90):
        assert_right("simple_gla", x._replace(g=x.g / 5), backend="native")


@pytest.mark.parametrize("member", SWEPT)
def test_packed_sequences_that_end_on_a_segment_or_beside_one(member, device):
    x = make(member, T=560, HV=2, N=5, K=128, V=64, device=device)
    options = {} if x.g is None else {"state_v_first": True}  # Linear attention has no such option.
    x = x._replace(state=x.state.bfloat16()) if x.g is None else x._replace(g=x.g / 5, state=x.state.mT)
    offsets = torch.tensor([3, 3, 259, 388, 389, 550], device=device)
    assert_right(member, x, backend="native", cu_seqlens=offsets, scale=-0.3, **options)


@pytest.mark.parametrize("member", SWEPT)
def test_a_sequence_has_the_same_bits_alone_and_with_no_state_asked_for(member, device):
    x = make(member, B=2, T=200, state=False, device=device, **HEAD)
    upstream = [x.v.flip(1), torch.zeros(2, 1, 128, 128, device=device)]
    both = natively(member, x, upstream)

    def stateless(y):
        return call(member, y, backend="native", output_final_state=False)[0], y.q.new_zeros(())

    alone = results(stateless, each(lambda y: y[1:], x), [y[1:] for y in upstream])
    assert all(torch.equal(y, both[name][1:]) for name, y in alone.items() if name != "final")


@pytest.mark.parametrize("size", [1e-20, 1.0, 1e20])
def test_dg_keeps_its_precision_under_no_decay_whatever_the_size_of_the_state(size, device):
    """With S in bfloat16 the error would be 2e-3. One key channel is far larger than the others, and read far less."""
    x = make("simple_gla", T=400, device=device, **HEAD)
    x = x._replace(g=x.g * 0, v=x.v * size, state=x.state * size)
    x.k[..., 0] *= 2**30
    x.q[..., 0] /= 2**30
    upstream = [x.v.flip(1) / size, x.state * 0]
    wanted = results(oracle, each(torch.Tensor.double, x), [y.double() for y in upstream])
    assert relative_errors(natively("simple_gla", x, upstream), wanted)["dg"] < 1e-3


@pytest.mark.parametrize("form", ["chunk", "fused_recurrent"])
def test_after_a_forward_pass_that_left_no_marks(form, device, monkeypatch):
    """As in decoding, or under `auto` on Blackwell."""
    monkeypatch.setattr(dispatch, "for_forward", lambda *_: portable.Stages())
    assert_right("linear_attn", make("linear_attn", T=200, device=device, **HEAD), form, backend="native")


@full
@pytest.mark.parametrize("offsets", [[0, 290, 140, 140], [-5, 10, 400, 2**31 - 1], [300, 150, 50, 0]])
def test_offsets_that_make_no_sense_touch_no_memory_but_ours(offsets, monkeypatch):
    monkeypatch.setattr("gatedscan.native.descriptors._PROBED", 0)  # Spare room would hide a stray access.
    x = make("simple_gla", T=300, N=3, K=128, V=64)
    with emulated():
        assert natively("simple_gla", x, cu_seqlens=torch.tensor(offsets))["dq"].shape == x.q.shape


@full
def test_the_operator_is_registered_truly():
    x = each(torch.Tensor.requires_grad_, make("simple_gla", T=140, **HEAD))
    arguments = (*x, None, 0.1, False, False, True, "native", False)
    with emulated():
        found = torch.library.opcheck(torch.ops.gatedscan.forward, arguments, test_utils="test_faketensor")
    assert set(found.values()) == {"SUCCESS"}


@full
@settings(max_examples=8)
@given(st.sampled_from(SWEPT), st.lists(st.integers(0, 300), max_size=2), st.integers(129, 400), st.integers(0, 99))
def test_any_lengths(member, others, length, seed):
    lengths = [*others[:1], length, *others[1:]]
    x = make(member, T=sum(lengths), N=len(lengths), K=128, V=64, seed=seed)
    with emulated(schedule="random", seed=seed):
        assert_right(member, x, backend="native", cu_seqlens=torch.tensor([0, *lengths]).cumsum(0))
