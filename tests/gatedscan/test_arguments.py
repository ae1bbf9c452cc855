"""fla's options, and the refusal of bad arguments."""

import inspect
import subprocess
import sys

import pytest
import torch
import torch.nn.functional as F
from recurrence_support import MEMBERS, call, each, interpreted, make, oracle, relative_errors, results

import gatedscan

FORMS = ("chunk", "fused_recurrent")


def assert_matches(ours, truth, x):
    errors = relative_errors(results(ours, x), results(truth, x))
    assert max(errors.values()) < 1e-9, errors


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize(("member", "bound"), [("gated_delta_rule", None), ("kda", None), ("kda", -5), ("gdn2", -3)])
def test_the_gate_can_be_activated_in_the_call(member, bound, form):
    x = make(member, T=20, H=2, K=4, V=4, dtype=torch.float64)
    rate, bias = torch.tensor([0.5, 2.0]).double(), torch.linspace(-1, 1, x.g[0, 0].numel()).double()

    def truth(y):
        shifted, a = y.g + bias.view(y.g.shape[2:]), rate.view(2, *[1] * (y.g.dim() - 3))
        return oracle(y._replace(g=-a * F.softplus(shifted) if bound is None else bound * (a * shifted).sigmoid()))

    options = {"use_gate_in_kernel": True, "A_log": rate.log(), "dt_bias": bias}
    options |= {"lower_bound": bound} if bound else {}
    assert_matches(lambda y: call(member, y, form, **options), truth, x)


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("top", [1, 2])
def test_beta_can_be_activated_in_the_call(form, top):
    options = {"use_beta_sigmoid_in_kernel": True, "allow_neg_eigval": top == 2}
    x = make("kda", T=20, dtype=torch.float64)
    assert_matches(lambda y: call("kda", y, form, **options), lambda y: oracle(y._replace(b=top * y.b.sigmoid())), x)


def test_g_gamma_is_the_same_gate_at_every_token():
    x, gamma = make("linear_attn", H=2, dtype=torch.float64), torch.tensor([-0.1, -2.0]).double()
    truth = x._replace(g=gamma.expand(1, 150, 2))
    torch.testing.assert_close(call("simple_gla", x, g_gamma=gamma), oracle(truth))


def test_decoding_a_delta_rule_adds_gk_to_g_and_takes_beta_as_one():
    x, per_head = make("kda", T=9, dtype=torch.float32), make("simple_gla", T=9).g
    found = gatedscan.fused_recurrent_gated_delta_rule(x.q, x.k, x.v, g=per_head, gk=x.g, initial_state=x.state)
    wanted = oracle(x._replace(g=x.g + per_head[..., None], b=torch.ones_like(x.b)))[0]
    torch.testing.assert_close(found, (wanted.float(), None))


@pytest.mark.parametrize("form", FORMS)
def test_normalised_linear_attention_averages_the_values_and_resumes(form, device):
    x = make("linear_attn", T=100, H=2, state=False, dtype=torch.float32, device=device)
    x = x._replace(q=x.q.abs(), k=x.k.abs())
    weights = torch.einsum("bihk,bjhk->bhij", x.q.double(), x.k.double()).tril()
    wanted = torch.einsum("bhij,bjhv->bihv", weights / weights.sum(-1, keepdim=True), x.v.double())
    first, state = call("linear_attn", x.tokens(0, 70), form, normalize=True)
    rest, (_, key_sum) = call("linear_attn", x.tokens(70, 100)._replace(state=state), form, normalize=True)
    torch.testing.assert_close(torch.cat([first, rest], 1), wanted.float())
    torch.testing.assert_close(key_sum, x.k.sum(1, keepdim=True))


def test_normalised_linear_attention_has_the_gradients_of_its_formula(device):
    def truth(y):
        output, final = oracle(y)
        return output / oracle(y._replace(v=torch.ones_like(y.v)))[0], final

    def ours(y):
        output, (final, _) = call("linear_attn", y, normalize=True)
        return output, final

    x = make("linear_attn", T=100, H=2, state=False, dtype=torch.float32, device=device)
    x = x._replace(q=x.q.abs(), k=x.k.abs())
    assert max(relative_errors(results(ours, x), results(truth, each(torch.Tensor.double, x))).values()) < 1e-4
    with pytest.raises(ValueError, match="initial_state has 1 parts"):
        ours(x._replace(state=(None,)))


def test_an_unknown_keyword_is_ignored_with_a_warning():
    x = make("kda", T=3)
    with pytest.warns(UserWarning, match="no option use_cache"):
        torch.testing.assert_close(call("kda", x, use_cache=True), call("kda", x))


def test_the_kernels_refuse_forward_mode_and_do_not_return_zeros():
    x = make("gla", T=3)
    with interpreted(), pytest.raises(NotImplementedError, match="forward-mode"):
        torch.func.jvp(lambda q: call("gla", x._replace(q=q))[0], (x.q,), (x.q,))


@pytest.mark.parametrize("length", [1, 9])
def test_the_output_can_be_changed_in_place_and_activations_offloaded(length, device):
    x = make("gla", T=length, dtype=torch.float32, device=device, K=128, V=128)
    wanted = results(lambda y: (2 * (both := call("gla", y))[0], both[1]), x)
    with torch.autograd.graph.save_on_cpu():
        found = results(lambda y: ((both := call("gla", y))[0].mul_(2), both[1]), x)
    torch.testing.assert_close(found, wanted)


def test_the_old_name_for_the_state_layout_works_and_warns():
    x = make("kda", T=3, V=8, state=False)
    with pytest.warns(DeprecationWarning, match="state_v_first"):
        assert call("kda", x, transpose_state_layout=True)[1].shape == (1, 1, 8, 32)


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("member", ["gated_delta_rule", "kda"])
def test_the_keywords_that_transformers_passes_are_spelled_out(member, form):
    passed = {"g", "beta", "initial_state", "output_final_state", "use_qk_l2norm_in_kernel", "cu_seqlens"}
    assert passed <= inspect.signature(getattr(gatedscan, f"{form}_{member}")).parameters.keys()


X = make("kda", T=6, H=2, K=8, V=4)
BAD = [
    ({"q": X.q.tolist()}, TypeError, "q must be a tensor, not list"),
    ({"q": X.q[0]}, ValueError, r"q has shape \[6, 2, 8\]; it must be \[B, T, H, K\]"),
    ({"q": X.q.long()}, TypeError, "q is torch.int64; it must be torch.bfloat16 or"),
    ({"k": X.k.float()}, TypeError, "k is torch.float32 and q is torch.bfloat16"),
    ({"k": X.k[:, :5]}, ValueError, r"k has shape \[1, 5, 2, 8\]; it must be \[B, T, H, K\] = \[1, 6, 2, 8\]"),
    ({"v": X.v.transpose(1, 2)}, ValueError, r"v has shape \[1, 2, 6, 4\]"),
    ({"v": X.v.new_zeros(1, 6, 3, 4)}, ValueError, "v has 3 heads; that must be a multiple of q's 2"),
    ({"v": X.v.new_zeros(1, 6, 2, 257)}, ValueError, "v has heads of size 257; the size must be 1 to 256"),
    ({"v": X.v.to("meta")}, ValueError, "v is on meta and q is on cpu"),
    ({"g": X.b}, ValueError, r"g has shape \[1, 6, 2\]; it must be \[B, T, HV, K\] = \[1, 6, 2, 8\]"),
    ({"g": None}, TypeError, "g must be a tensor, not NoneType"),
    ({"beta": X.g}, ValueError, r"beta has shape .* it must be \[B, T, HV\]"),
    ({"initial_state": X.state.mT}, ValueError, r"initial_state has shape .* \[N, HV, K, V\] = \[1, 2, 8, 4\]"),
    (
        {"initial_state": X.state, "cu_seqlens": torch.tensor([0, 2, 6])},
        ValueError,
        r"state .* = \[2, 2, 8, 4\]",
    ),
    ({"cu_seqlens": [0, 6]}, TypeError, "cu_seqlens must be a tensor"),
    ({"cu_seqlens": torch.tensor([0.0, 6.0])}, TypeError, "cu_seqlens is torch.float32; it must be torch.int32 or"),
    ({"cu_seqlens": torch.tensor([0])}, ValueError, r"cu_seqlens has shape \[1\]"),
    ({"cu_seqlens": torch.tensor([0, 4, 2])}, ValueError, "cu_seqlens must never fall.* 4 exceeds 2"),
    ({"cu_seqlens": torch.tensor([0, 7])}, ValueError, "cu_seqlens must .* T = 6; 7 exceeds 6"),
    ({"cu_seqlens": torch.tensor([0, 6]), "cu_seqlens_cpu": torch.tensor([0, 9])}, ValueError, "cu_seqlens_cpu must"),
    ({"scale": torch.tensor(1.0)}, TypeError, "scale must be a number"),
    ({"scale": torch.nan}, ValueError, "scale is nan"),
    ({"use_gate_in_kernel": True}, ValueError, "needs A_log"),
    ({"use_gate_in_kernel": True, "A_log": torch.zeros(3)}, ValueError, "A_log has 3 elements.* needs 2"),
    ({"allow_neg_eigval": True}, ValueError, "needs use_beta_sigmoid_in_kernel"),
    ({"cp_context": object()}, NotImplementedError, "cp_context"),
    ({"return_intermediate_states": True}, NotImplementedError, "return_intermediate_states"),
    ({"head_first": True}, NotImplementedError, "head_first"),
    ({"state_v_first": True, "transpose_state_layout": True}, ValueError, "pass only state_v_first"),
]


@pytest.mark.parametrize(("change", "error", "message"), BAD, ids=[message for *_, message in BAD])
def test_a_bad_argument_is_named(change, error, message):
    with pytest.raises(error, match=message):
        gatedscan.chunk_kda(**{"q": X.q, "k": X.k, "v": X.v, "g": X.g, "beta": X.b} | change)


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("member", MEMBERS)
def test_every_function_checks_every_tensor(member, form):
    x = make(member, B=2, T=6, H=2, K=8, V=4)
    for name in (name for name in x._fields[1:] if getattr(x, name) is not None):
        with pytest.raises(ValueError, match=rf"^\w*{name}\w* has shape"):
            call(member, x._replace(**{name: getattr(x, name)[:1]}), form)
    with pytest.raises(ValueError, match="pack the sequences into a batch of 1"):
        call(member, x, form, cu_seqlens=torch.tensor([0, 6]))


@pytest.mark.parametrize("option", [{"reverse": True}, {"gv": X.v}], ids=["reverse", "gv"])
def test_decoding_refuses_what_is_not_this_recurrence(option):
    with pytest.raises(NotImplementedError, match=next(iter(option))):
        gatedscan.fused_recurrent_gla(X.q, X.k, X.v, **option)


def test_importing_loads_neither_the_verifier_nor_the_kernels():
    code = "import sys, gatedscan; print({'kernelvet', 'fla', 'gatedscan.portable'} & set(sys.modules))"
    assert subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout == "set()\n"
