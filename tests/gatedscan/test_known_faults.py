"""One test for each kind of fault that other kernels for this family have shipped with.

Leaks from the future, races and miscompiled launches are the business of test_guarantees.py and test_accuracy.py.
"""

import itertools

import pytest
import torch
import torch.nn.functional as F
from native_support import with_native
from recurrence_support import (
    DECAYING,
    DELTA_RULES,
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

from gatedscan.call import Inputs


@with_native()
@pytest.mark.parametrize("member", DECAYING)
def test_steep_gates_neither_overflow_nor_cancel_in_dg(member, device):
    x = make(member, B=2, H=2, device=device, **HEAD)
    for gate in (-3, -6, -20):
        # A few terms then make up most of some gradients, so their rounding does not average out.
        assert_right(member, x._replace(g=torch.full_like(x.g, gate)), tolerance=1e-2)


@with_native()
@pytest.mark.parametrize("member", DECAYING)
def test_a_huge_or_infinite_gate_resets_the_state_and_spares_its_neighbours(member, device):
    x = make(member, H=2, device=device, **HEAD)
    resets = [0, 37, 38, 64, 127]
    for gate in (-1e6, -3e38, -torch.inf):
        x.g[:, resets] = gate
        assert_right(member, x)
        assert not results(lambda y: call(member, y), x)["dg"][:, resets].any()


@with_native()
@pytest.mark.parametrize("member", DECAYING)
def test_the_first_gate_has_no_gradient_when_the_state_is_empty(member, device):
    x = make(member, H=2, device=device, **HEAD)
    found = results(lambda y: call(member, y), x._replace(g=x.g * 100, state=x.state * 0))["dg"]
    assert not found[:, 0].any()
    assert found[:, 1].any()


@with_native()
@pytest.mark.parametrize("member", ["simple_gla", "gla"])
def test_dg_stays_sharp_when_nothing_decays(member, device):
    """It is then nearly all the product of a state and its gradient, which must not be rounded to 16 bits."""
    x = make(member, T=1024, device=device, **HEAD)
    x = x._replace(g=x.g * 0)
    wanted = results(oracle, each(torch.Tensor.double, x))
    assert relative_errors(results(lambda y: call(member, y), x), wanted)["dg"] < 1e-3


def assert_inverse_holds(member, beta, device, dtype, tolerance):
    """A power series gives errors far above 1 here. The problem itself magnifies rounding some fifty times."""
    x = make(member, T=256, H=2, dtype=dtype, device=device, **HEAD)
    keys = F.normalize(x.k[:, :1].float() + 0.02 * x.k, dim=-1).to(dtype)
    assert_right(member, x._replace(k=keys, g=x.g / 100, b=torch.full_like(x.b, beta)), tolerance=tolerance)


@with_native()
@pytest.mark.parametrize("beta", [0.99, 1.98])
@pytest.mark.parametrize("member", DELTA_RULES)
def test_the_inverse_holds_for_near_identical_keys(member, beta, device):
    assert_inverse_holds(member, beta, device, torch.bfloat16, 0.1)


@pytest.mark.parametrize("beta", [0.99, 1.98])
@pytest.mark.parametrize("member", DELTA_RULES)
def test_the_inverse_holds_in_float32_too(member, beta, device):
    assert_inverse_holds(member, beta, device, torch.float32, 2e-4)


@with_native()
@pytest.mark.parametrize("member", ["simple_gla", "kda"])
def test_history_that_has_decayed_is_not_dropped(member, device):
    """Early values so large that they still rule the output after a decay of e^-30."""
    x = make(member, T=300, H=2, device=device, **HEAD)
    x.v[:, :8] *= 1e18
    x = x._replace(g=torch.full_like(x.g, -0.1))
    got, wanted = call(member, x)[0][:, -8:], oracle(x)[0][:, -8:]
    assert (got - wanted).norm() < 1e-2 * wanted.norm()


@with_native()
@pytest.mark.parametrize("member", ["gla", "gated_delta_rule"])
def test_gradients_that_are_broadcast_or_reach_only_the_state(member, device):
    x = make(member, B=2, T=2, H=2, device=device, **HEAD)
    for loss in (lambda o, _: o.sum(), lambda _, state: state.sum()):
        found = []
        for function, y in ((lambda z: call(member, z), x), (oracle, each(torch.Tensor.double, x))):
            leaves = each(lambda z: z.detach().requires_grad_(), y)
            given = {name: z for name, z in leaves._asdict().items() if z is not None}
            found.append(torch.autograd.grad(loss(*function(leaves)), list(given.values()), materialize_grads=True))
        assert max(relative_errors(*(dict(zip(given, y)) for y in found)).values()) < 1e-2


@pytest.mark.parametrize("member", MEMBERS)
def test_sequences_that_are_all_empty_pass_their_states_through(member, device):
    x = make(member, T=0, H=2, HV=4, N=3, device=device, **HEAD)
    assert_right(member, x, cu_seqlens=torch.zeros(4, dtype=torch.int32, device=device), tolerance=1e-6)


@pytest.mark.parametrize("offsets", [[0, 90, 40, 150], [-5, 10, 400, 2**31 - 1], [150, 100, 50, 0]])
def test_offsets_that_make_no_sense_touch_no_memory_but_ours(offsets):
    """The host cannot check them without waiting for the GPU. The interpreter fails on any stray access."""
    with interpreted():
        found = results(lambda x: call("kda", x, cu_seqlens=torch.tensor(offsets)), make("kda", N=3))
    assert found["o"].shape == (1, 150, 1, 32)


def assert_end_right(member, x, found, upstream, bounds):
    """The last heads of the last sequence, of a call too large for the oracle."""

    def part(y, name):
        return y[-1:, -2:] if name in ("state", "final", "dstate") else y[:, bounds[-2] :, -2:]

    alone = Inputs(*(None if y is None else part(y, name).double() for name, y in x._asdict().items()))
    arriving = [part(y, name).double() for y, name in zip(upstream, ("o", "final"))]
    wanted = results(lambda y: oracle(y, **normalising(member)), alone, arriving)
    errors = relative_errors({name: part(y, name) for name, y in found.items()}, wanted)
    assert max(errors.values()) < 5e-3, errors


def packed_call(member, lengths, heads):
    """Inputs that repeat every 1,021 tokens and 7 sequences, since so many random numbers take long to make."""
    bounds = [0, *itertools.accumulate(lengths)]
    tokens, sequences = torch.arange(bounds[-1], device="cuda") % 1021, torch.arange(len(lengths), device="cuda") % 7
    x = make(member, T=1021, H=heads, state=False, device="cuda", **HEAD)
    before, arriving = (make("linear_attn", T=1021, H=heads, N=7, device="cuda", seed=seed, **HEAD) for seed in (1, 2))
    x = each(lambda y: y[:, tokens], x)._replace(state=before.state[sequences])
    upstream = [arriving.v[:, tokens], arriving.state[sequences]]
    offsets = torch.tensor(bounds, dtype=torch.int32, device="cuda")
    return (
        x,
        results(lambda y: call(member, y, cu_seqlens=offsets, **normalising(member)), x, upstream),
        upstream,
        bounds,
    )


@pytest.mark.gpu
@pytest.mark.full
@pytest.mark.parametrize("member", ["gated_delta_rule", "kda"])
@pytest.mark.parametrize(
    ("lengths", "heads"),
    [([3, 0, 2] * 700 + [70], 32), ([1238, 1199, 1240, 1216, 1187, 1203, 519], 48)],
    ids=["past 65,535 sequence-heads", "lengths that hung a peer"],
)
@pytest.mark.usefixtures("either_backend")
def test_many_sequences(member, lengths, heads):
    assert_end_right(member, *packed_call(member, lengths, heads))


@pytest.fixture
def enough_memory(gibibytes):
    torch.cuda.empty_cache()
    if torch.cuda.mem_get_info()[0] < gibibytes << 30:
        pytest.skip(f"needs {gibibytes} GiB of free GPU memory")


@pytest.mark.gpu
@pytest.mark.full
@pytest.mark.parametrize(("member", "gibibytes"), [("gated_delta_rule", 76), ("gdn2", 112)])
@pytest.mark.usefixtures("enough_memory", "either_backend")
def test_offsets_past_two_to_the_31(member):
    options = normalising(member)
    x, found, upstream, bounds = packed_call(member, [2**17] * 4 + [70, 150], 32)
    assert x.q.numel() > 2**31
    assert_end_right(member, x, found, upstream, bounds)
    offsets = torch.tensor(bounds[-2:], dtype=torch.int32, device="cuda")
    decoded = call(member, x._replace(state=x.state[5:]), "fused_recurrent", cu_seqlens=offsets, **options)[0][:, -150:]
    assert (decoded - found["o"][:, -150:]).float().norm() < 1e-2 * decoded.float().norm()
