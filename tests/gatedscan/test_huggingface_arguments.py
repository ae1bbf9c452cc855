"""Each stand-in against the function of transformers that it replaces, which is given one document at a time."""

import inspect
import itertools
import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from transformers.models.kimi_linear import modeling_kimi_linear
from transformers.models.mamba2 import modeling_mamba2
from transformers.models.qwen3_next import modeling_qwen3_next

from gatedscan.huggingface import delta_rules, mamba2
from gatedscan.huggingface.patch import STAND_INS

pytestmark = pytest.mark.filterwarnings("error:gatedscan")

MODULES = {"qwen3_next": modeling_qwen3_next, "kimi_linear": modeling_kimi_linear, "mamba2": modeling_mamba2}
FUNCTIONS = [(model, name) for model in MODULES for name in STAND_INS[model] if "combined" not in name]
DELTA_RULES = FUNCTIONS[:4]
seeds, sizes, heads = st.integers(0, 2**16), st.sampled_from([1, 5, 16]), st.integers(1, 2)
documents = st.lists(st.sampled_from([1, 2, 7, 65]), min_size=1, max_size=3)
packings = st.sampled_from(["cu_seqlens", "cu_seq_lens_q", "seq_idx"])


def both(model, name):
    return STAND_INS[model][name], getattr(MODULES[model], name)


def strided(B, T, H, size):
    """As a slice of a convolution's output is: time runs fastest, and there are gaps."""
    return (torch.randn(B, H, size, T + 3) / 3)[..., :T].movedim(3, 1)


def delta_inputs(model, B=1, T=9, H=2, group=1, K=5, V=4):
    """q, k, v, g and beta, which reaches 2."""
    HV = H if model == "kimi_linear" else H * group
    g = -torch.rand(B, T, HV, *[K] * (model == "kimi_linear")) / 4
    return [strided(B, T, H, K), strided(B, T, H, K), strided(B, T, HV, V), g, 2 * torch.rand(B, T, HV)]


def mamba_inputs(B=1, T=9, H=2, group=2, K=5, V=4):
    """x, dt, A, B and C."""
    HV = H * group
    return [strided(B, T, HV, V), torch.rand(B, T, HV), -torch.rand(HV), strided(B, T, H, K), strided(B, T, H, K)]


def assert_same(ours, theirs, inputs):
    """The results, and the gradients through all of them."""

    def results(function):
        leaves = [x.detach().requires_grad_() for x in inputs]
        outputs = function(*leaves)
        outputs = [outputs] if isinstance(outputs, torch.Tensor) else list(outputs)
        loss = sum(y.sin().sum() for y in outputs if y is not None)
        return [*outputs, *torch.autograd.grad(loss, leaves, materialize_grads=True)]

    torch.testing.assert_close(results(ours), results(theirs), rtol=1e-3, atol=1e-3)


def packed(keyword, lengths):
    if keyword == "seq_idx":
        return {keyword: torch.arange(len(lengths)).repeat_interleave(torch.tensor(lengths))[None].int()}
    return {keyword: torch.tensor([0, *itertools.accumulate(lengths)], dtype=torch.int32)}


@given(st.sampled_from(DELTA_RULES), seeds, heads, st.sampled_from([1, 9, 65]), heads, sizes, sizes, st.data())
def test_the_delta_rules_take_their_arguments(function, seed, B, T, group, K, V, data):
    torch.manual_seed(seed)
    has_state, final, l2norm = data.draw(st.tuples(*[st.booleans()] * 3))
    q, k, v, g, beta = delta_inputs(function[0], B, T, 2, group, K, V)
    k = k if l2norm else k / k.norm(dim=-1, keepdim=True).clamp(min=1)

    def call(function, repeats):
        return lambda q, k, v, g, beta, state: function(
            *(x.repeat_interleave(repeats, 2) for x in (q, k)),
            v,
            g=g,
            beta=beta,
            initial_state=state if has_state else None,
            output_final_state=final,
            use_qk_l2norm_in_kernel=l2norm,
        )

    ours, theirs = both(*function)
    inputs = [q, k, v, g, beta, torch.randn(B, v.shape[2], K, V)]
    assert_same(call(ours, 1), call(theirs, v.shape[2] // 2), inputs)  # Older releases repeat the keys in the layer.


@given(seeds, heads, st.sampled_from([1, 9, 65]), heads, heads, sizes, sizes, st.data())
def test_the_mamba2_scan_takes_its_arguments(seed, B, T, H, group, K, V, data):
    torch.manual_seed(seed)
    optional = {"D": torch.randn(H * group), "dt_bias": torch.rand(H * group)}
    optional["initial_states"] = torch.randn(B, H * group, V, K)
    optional = {name: x for name, x in optional.items() if data.draw(st.booleans())}
    options = {name: data.draw(st.booleans()) for name in ("dt_softplus", "return_final_states")}
    options["dt_limit"] = data.draw(st.sampled_from([(0.0, math.inf), (0.8, 1.1)]))

    def call(function):
        return lambda *xs: function(*xs[:5], chunk_size=16, z=None, **dict(zip(optional, xs[5:])), **options)

    inputs = [*mamba_inputs(B, T, H, group, K, V), *optional.values()]
    assert_same(*map(call, both("mamba2", "mamba2_chunk_scan")), inputs)


@given(seeds, heads, heads, heads, sizes, sizes, st.sets(st.sampled_from(["D", "z", "dt_bias"])), st.booleans())
def test_the_mamba2_step_takes_its_arguments_and_overwrites_the_state(seed, B, H, group, K, V, chosen, softplus):
    torch.manual_seed(seed)
    (x, dt, A, keys, queries), HV = mamba_inputs(B, 1, H, group, K, V), H * group
    optional = {"D": torch.randn(HV, V), "z": torch.randn(B, HV, V), "dt_bias": torch.rand(HV, 1).expand(HV, V)}
    options = {name: optional[name] for name in chosen}
    inputs = (x[:, 0], dt.mT.expand(B, HV, V), A[:, None, None].expand(HV, V, K), keys[:, 0], queries[:, 0])
    states = torch.randn(B, HV, V, K).repeat(2, 1, 1, 1, 1)
    functions = both("mamba2", "mamba2_selective_state_update")
    outputs = [function(state, *inputs, dt_softplus=softplus, **options) for function, state in zip(functions, states)]
    torch.testing.assert_close((outputs[0], states[0]), (outputs[1], states[1]), rtol=1e-4, atol=1e-4)


def check_documents_stay_apart(function, keyword, lengths, device="cpu"):
    ours, theirs = both(*function)
    is_mamba, T = function[0] == "mamba2", sum(lengths)
    inputs = mamba_inputs(T=T) if is_mamba else delta_inputs(function[0], T=T)
    options = {"initial_state": None, "output_final_state": True, "use_qk_l2norm_in_kernel": True}
    options = {"chunk_size": 16, "return_final_states": True} if is_mamba else options
    packing = {name: x.to(device) for name, x in packed(keyword, lengths).items()}

    def apart(*xs):
        pieces = zip(*([x] * len(lengths) if x.dim() == 1 else x.split(lengths, 1) for x in xs))
        outputs, states = zip(*(theirs(*piece, **options) for piece in pieces))
        return torch.cat(outputs, 1), states[-1] if keyword == "seq_idx" else torch.cat(states)

    assert_same(lambda *xs: ours(*xs, **options, **packing), apart, [x.to(device) for x in inputs])


@given(st.sampled_from(FUNCTIONS[:5]), packings, documents, seeds)
def test_packed_documents_stay_apart(function, keyword, lengths, seed):
    torch.manual_seed(seed)
    check_documents_stay_apart(function, keyword, lengths)


@pytest.mark.full
@pytest.mark.parametrize("keyword", ["cu_seq_lens_q", "seq_idx"])
@pytest.mark.parametrize("function", FUNCTIONS[:5:2], ids=MODULES)
def test_packed_documents_stay_apart_on_each_device(function, keyword, device):
    torch.manual_seed(0)
    check_documents_stay_apart(function, keyword, [3, 66, 1], device)


def test_no_tokens_hand_the_state_on(device):
    state, none = torch.randn(1, 2, 4, 4, device=device), torch.zeros(1, 0, dtype=torch.int32, device=device)
    found = []
    for model, function in (("qwen3_next", delta_rules.chunk_gated_delta_rule), ("kimi_linear", delta_rules.chunk_kda)):
        inputs = (x.to(device) for x in delta_inputs(model, T=0, K=4))
        found.append(function(*inputs, initial_state=state, output_final_state=True, seq_idx=none))
    inputs = (x.to(device) for x in mamba_inputs(T=0, group=1, K=4))
    found.append(mamba2.chunk_scan(*inputs, 16, initial_states=state, return_final_states=True))
    for output, final in found:
        assert output.shape == (1, 0, 2, 4)
        assert final.equal(state)


@pytest.mark.parametrize("function", DELTA_RULES)
@pytest.mark.parametrize("narrow", range(3))
def test_mixed_dtypes_meet_in_the_widest(function, narrow):
    torch.manual_seed(0)
    inputs = delta_inputs(function[0])
    inputs[narrow] = inputs[narrow].bfloat16()
    options = {"initial_state": None, "output_final_state": True, "use_qk_l2norm_in_kernel": True}
    torch.testing.assert_close(*(each(*inputs, **options) for each in both(*function)))


def test_mamba2_gates_a_whole_prompt_by_z():
    inputs, z = mamba_inputs(), torch.randn(1, 9, 4, 4)
    wanted = modeling_mamba2.mamba2_chunk_scan(*inputs, 16) * z * z.sigmoid()
    torch.testing.assert_close(mamba2.chunk_scan(*inputs, 16, z=z), wanted, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize(("model", "name"), FUNCTIONS)
def test_every_parameter_of_theirs_is_known(model, name):
    ours, theirs = both(model, name)
    parameters = inspect.signature(getattr(theirs, "forward", theirs)).parameters.keys() - {"kwargs"}
    passed_on = {"chunk_size", "initial_state", "output_final_state", "use_qk_l2norm_in_kernel"}
    assert parameters - inspect.signature(ours).parameters.keys() <= (set() if model == "mamba2" else passed_on)


def test_a_further_keyword_is_obeyed_refused_or_warned_of():
    inputs, call = delta_inputs("qwen3_next"), delta_rules.chunk_gated_delta_rule
    torch.testing.assert_close(call(*inputs, scale=2.0)[0], 2 * call(*inputs, scale=1.0)[0])
    with pytest.raises(NotImplementedError, match="cp_context"):
        call(*inputs, cp_context=object())
    with pytest.warns(UserWarning, match="no option novelty"):
        call(*inputs, novelty=1)
    with pytest.warns(UserWarning, match="no option novelty"):
        mamba2.chunk_scan(*mamba_inputs(), 16, novelty=1)


def test_what_cannot_be_translated_is_refused_by_name():
    x, dt, A, B, C = inputs = mamba_inputs(T=1)
    step = (torch.zeros(1, 4, 4, 5), x[:, 0], dt.mT.expand(1, 4, 4), A[:, None, None].expand(4, 4, 5), B[:, 0], C[:, 0])
    with pytest.raises(NotImplementedError, match="one A for each head"):
        mamba2.state_update(*step[:3], -torch.rand(4, 4, 5), *step[4:])
    with pytest.raises(NotImplementedError, match="state_batch_indices"):
        mamba2.state_update(*step, state_batch_indices=torch.tensor([0]))
    with pytest.raises(NotImplementedError, match="return_varlen_states"):
        mamba2.chunk_scan(*inputs, 16, return_varlen_states=True)
    with pytest.raises(ValueError, match=r"seq_idx has shape \[1, 2\]"):
        mamba2.chunk_scan(*inputs, 16, **packed("seq_idx", [2]))
    with pytest.raises(NotImplementedError, match="seq_idx with use_gate_in_kernel"):
        delta_rules.chunk_kda(*delta_inputs("kimi_linear"), use_gate_in_kernel=True, **packed("seq_idx", [9]))
