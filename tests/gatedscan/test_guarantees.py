"""What holds bit for bit."""

import pytest
import torch
from native_support import with_native
from recurrence_support import HEAD, MEMBERS, call, each, make, normalising, oracle, results

from gatedscan.call import Inputs


def assert_same(got, wanted):
    assert not [name for name in wanted if not torch.equal(got[name], wanted[name])]


def packed(member, device):
    x = make(member, T=200, H=2, HV=4, N=3, device=device, **HEAD)
    return x, {"cu_seqlens": torch.tensor([0, 30, 180, 200], dtype=torch.int32, device=device), **normalising(member)}


@with_native()
@pytest.mark.parametrize("member", MEMBERS)
def test_a_later_token_changes_no_earlier_output(member, device):
    """The later tokens are larger, and their gates steeper, so that a shared scale or reference row would show."""
    x, other = (make(member, H=2, device=device, seed=seed, **HEAD) for seed in (0, 1))
    other = other._replace(q=other.q * 50, v=other.v * 1000, g=None if x.g is None else other.g * 3000)
    before = call(member, x)[0]
    for cut in (1, 15, 64, 103):
        spliced = (y if y is None else torch.cat([y[:, :cut], z[:, cut:]], 1) for y, z in zip(x[:6], other))
        after = call(member, Inputs(*spliced, x.state))[0]
        assert torch.equal(after[:, :cut], before[:, :cut])
        assert not torch.equal(after[:, cut], before[:, cut])


def assert_overflow_stays_late(member, dtype, device):
    x = make(member, B=2, T=70, H=2, dtype=dtype, device=device, **HEAD)
    before = call(member, x)[0]
    for name, factor in (("k", 50), ("k", 1e38), ("v", 1e38), ("g", -3e38), ("b", 1e38)):
        if getattr(x, name) is not None:
            y = getattr(x, name).clone()
            y[:, 21:] = (y[:, 21:].double() * factor).clamp(torch.finfo(y.dtype).min, torch.finfo(y.dtype).max)
            after, wanted = call(member, x._replace(**{name: y}))[0], oracle(x._replace(**{name: y}))[0]
            assert torch.equal(after[:, :21], before[:, :21]), name
            assert not after[~(wanted.abs() < 2.0 * torch.finfo(dtype).max)].isfinite().any(), name


@with_native()
@pytest.mark.parametrize("member", ["gla", "gated_delta_rule", "gdn2"])
def test_a_later_overflow_changes_no_earlier_output_and_is_not_hidden(member, device):
    assert_overflow_stays_late(member, torch.bfloat16, device)


@pytest.mark.parametrize("dtype", [torch.float16, torch.float32], ids=str)
@pytest.mark.parametrize("member", ["gla", "gated_delta_rule", "gdn2"])
def test_nor_does_it_in_other_dtypes(member, dtype, device):
    assert_overflow_stays_late(member, dtype, device)


@with_native()
@pytest.mark.parametrize("member", MEMBERS)
def test_a_nan_shows_and_stays_in_its_sequence_and_head(member, device):
    x, options = packed(member, device)
    clean = results(lambda y: call(member, y, **options), x)
    for name in (name for name in "qkvgbw" if getattr(x, name) is not None):
        spoilt = getattr(x, name).clone()
        spoilt[0, 120].view(-1)[0] = torch.nan
        found = results(lambda y: call(member, y, **options), x._replace(**{name: spoilt}))
        assert found["o"][0, 120, 0].isnan().any(), name
        assert torch.equal(found["o"][0, :94], clean["o"][0, :94]), name  # The second sequence's first 64 tokens too.
        for result, y in found.items():
            same = y == clean[result]
            if result in ("final", "dstate"):
                same[1, :2] = True
            else:
                same[0, 30:180, : 1 if result in ("dq", "dk") or name not in "qk" else 2] = True
            assert same.all(), (name, result)


@with_native()
@pytest.mark.parametrize("member", ["simple_gla", "kda"])
@pytest.mark.parametrize("as_if_large", [False, True])
def test_tokens_in_no_sequence_give_zeros_whatever_they_hold(member, as_if_large, device, monkeypatch):
    if as_if_large:
        monkeypatch.setattr("gatedscan.portable.launch._WORTH_MARGINS", 0)
    empty = torch.Tensor.new_empty
    monkeypatch.setattr(torch.Tensor, "new_empty", lambda *sizes, **kind: empty(*sizes, **kind).fill_(1))
    x, options = packed(member, device)
    options["cu_seqlens"][0], options["cu_seqlens"][-1] = 7, 190
    outside = [*range(7), *range(190, x.q.shape[1])]
    for y in x[:6]:
        if y is not None:
            y[:, outside] = torch.nan
    found = results(lambda y: call(member, y, **options), x)
    assert all(y.isfinite().all() for y in found.values())
    assert not any(y[:, outside].any() for name, y in found.items() if name not in ("final", "dstate"))


@with_native()
@pytest.mark.parametrize("member", ["simple_gla", "gated_delta_rule", "gdn2"])
def test_views_give_what_their_copies_give(member, device):
    x = make(member, B=2, T=70, H=2, device=device, **HEAD)
    wanted = results(lambda y: call(member, y), x)
    q, k, v = (y.unflatten(2, (2, 128)) for y in torch.cat([y.flatten(2) for y in x[:3]], 2).chunk(3, 2))
    for views in (
        x._replace(q=q, k=k, v=v),  # slices of one projection
        each(lambda y: y.transpose(1, 2).contiguous().transpose(1, 2), x),  # heads before tokens
        each(lambda y: y.movedim(1, -1).contiguous().movedim(-1, 1), x),  # as a convolution leaves them
        each(lambda y: torch.cat([y, y], 1)[:, : y.shape[1]], x),  # the start of a longer buffer
    ):
        found = results(lambda y: call(member, y), views)
        torch.testing.assert_close(found, wanted)


@pytest.mark.gpu
@pytest.mark.parametrize("member", MEMBERS)
@pytest.mark.usefixtures("either_backend")
def test_runs_repeat_on_a_full_gpu_and_do_not_depend_on_the_batch(member):
    x = make(member, B=12, T=520, H=32, state=False, device="cuda", **HEAD)
    upstream = [torch.randn_like(x.v), torch.randn(12, 32, 128, 128, device="cuda")]
    first = results(lambda y: call(member, y), x, upstream)
    for _ in range(10):
        assert_same(results(lambda y: call(member, y), x, upstream), first)
    alone = results(lambda y: call(member, y), each(lambda y: y[5:6], x), [y[5:6] for y in upstream])
    assert_same(alone, {name: y[5:6] for name, y in first.items()})


@with_native(emulated=False)
@pytest.mark.parametrize("member", ["linear_attn", "gdn2"])
def test_inputs_are_left_as_they_were(member, device):
    x = make(member, H=2, device=device, **HEAD)
    before = each(torch.clone, x)
    results(lambda y: call(member, y), x)
    call(member, x, "fused_recurrent")
    assert all(y is None or torch.equal(y, z) for y, z in zip(x, before))
