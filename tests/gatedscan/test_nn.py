"""The layers and the language model. Most tests are in float64, where a leak cannot hide in rounding."""

import itertools
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from recurrence_support import MEMBERS, interpreted, oracle
from support import DEVICES

from gatedscan import engine
from gatedscan.call import Inputs
from gatedscan.nn import Cache, LanguageModel, RecurrentLayer, members

WIDTH = 6
every_member = pytest.mark.parametrize("member", MEMBERS)
conv_sizes = st.integers(1, 5)
# Up to 5 tokens are within the convolution's reach, and 70 are more than a chunk.
lengths = st.integers(0, 5) | st.integers(6, 70)


def scrambled(module):
    """A new layer's q and k are nearly equal, which would hide a mix-up of the two."""
    with torch.no_grad():
        for weight in module.parameters():
            weight += torch.randn_like(weight) / 3
    return module.double()


def layer(member, **options):
    torch.manual_seed(0)
    return scrambled(RecurrentLayer(member, WIDTH, **{"heads": 2, "key_size": 4, "value_size": 3} | options))


def model(member, **options):
    torch.manual_seed(0)
    return scrambled(LanguageModel(member, 16, vocabulary=50, heads=2, key_size=4, **options))


def noise(batch, length):
    return torch.randn(batch, length, WIDTH, dtype=torch.float64)


def offsets(sizes, start=0):
    return torch.tensor([start, *sizes]).cumsum(0)


def assert_same(found, wanted):
    torch.testing.assert_close(found, wanted, rtol=1e-9, atol=1e-9)


@every_member
def test_a_layer_is_its_formula(member):
    mixer, x = layer(member), noise(2, 9)
    weights = dict(mixer.named_parameters())

    def projected(name, by_head=False):
        y = x @ weights[f"{name}.weight"].T
        return y if by_head else y.unflatten(2, (2, -1))

    padded, taps = F.pad(projected("qkv", True).mT, (3, 0)), weights["convolution.weight"].T[:, None]
    mixed = F.silu(F.conv1d(padded, taps, groups=22).mT)
    inputs = Inputs(*(y.unflatten(2, (2, -1)) for y in mixed.split([8, 8, 6], 2)))
    if member != "linear_attn":
        logits = projected("decay", member in ("simple_gla", "gated_delta_rule"))
        inputs = inputs._replace(g=F.logsigmoid(-logits - weights["decay_bias"].view(logits.shape[2:])))
    if member == "gdn2":
        inputs = inputs._replace(b=projected("gates.b").sigmoid(), w=projected("gates.w").sigmoid())
    elif member in ("gated_delta_rule", "kda"):
        inputs = inputs._replace(b=projected("gates.beta", True).sigmoid())
    o, _ = oracle(inputs, use_qk_l2norm_in_kernel=inputs.b is not None)
    o = o / (o.square().mean(3, keepdim=True) + 1e-5).sqrt() * F.silu(projected("output_gate"))

    found, cache = mixer(x)
    assert_same(found, o.flatten(2) @ weights["output.weight"].T)
    assert cache is None
    assert all(gradient.any() for gradient in torch.autograd.grad(found.sum(), list(weights.values())))


@every_member
@settings(max_examples=12)
@given(conv_sizes, lengths, st.integers(1, 70))
def test_a_later_token_changes_no_earlier_bit(member, conv_size, before, after):
    mixer, x = layer(member, conv_size=conv_size), noise(1, before + after)
    first, second = (mixer(y)[0] for y in (x, torch.cat([x[:, :before], 9 * noise(1, after)], 1)))
    assert torch.equal(first[:, :before], second[:, :before])
    assert not torch.equal(first[:, before], second[:, before])


@every_member
@settings(max_examples=12)
@given(conv_sizes, lengths, st.lists(st.just(1) | lengths, min_size=1, max_size=4))
def test_prefill_and_decoding_equal_one_pass(member, conv_size, prompt, later):
    mixer, x = layer(member, conv_size=conv_size), noise(2, 1 + prompt + sum(later)).requires_grad_()
    wanted, final = mixer(x, output_cache=True)
    pieces, cache = [], None
    for piece in x.split([prompt, *later, 1], 1):
        y, cache = mixer(piece, cache, output_cache=cache is None)
        pieces.append(y)
    found, upstream = torch.cat(pieces, 1), torch.randn_like(wanted)
    assert_same((found, cache), (wanted, final))
    assert_same(*(torch.autograd.grad(y, [x, *mixer.parameters()], upstream) for y in (found, wanted)))


@every_member
@settings(max_examples=12)
@given(conv_sizes, st.lists(lengths, min_size=1, max_size=4), st.booleans(), st.integers(0, 2), st.integers(1, 2))
def test_packed_sequences_equal_separate_ones(member, conv_size, sizes, cached, lead, trail):
    """With tokens at both ends that are in no sequence, and get zeros."""
    mixer, x = layer(member, conv_size=conv_size), noise(1, lead + sum(sizes) + trail).requires_grad_()
    cache = mixer(noise(len(sizes), 5), output_cache=True)[1] if cached else None
    bounds = offsets(sizes, lead)
    found, final = mixer(x, cache, bounds.int(), output_cache=True)

    alone = [
        mixer(x[:, start:end], cache and Cache(*(part[n : n + 1] for part in cache)), output_cache=True)
        for n, (start, end) in enumerate(itertools.pairwise(bounds))
    ]
    wanted = F.pad(torch.cat([y for y, _ in alone], 1), (0, 0, lead, trail))
    assert_same((found, final), (wanted, Cache(*map(torch.cat, zip(*(kept for _, kept in alone))))))
    upstream, leaves = torch.randn_like(wanted), [x, *mixer.parameters()]
    options = {"retain_graph": True, "materialize_grads": True}
    assert_same(*(torch.autograd.grad(y, leaves, upstream, **options) for y in (found, wanted)))


@every_member
def test_not_even_a_nan_leaves_its_document(member):
    mixer, x = layer(member), noise(1, 12)
    x[:, 4:6] = torch.nan
    y, cache = mixer(x.requires_grad_(), cu_seqlens=offsets([4, 2, 1, 5]), output_cache=True)
    for result in (y, *torch.autograd.grad(y.sum(), x)):
        assert result[0].isnan().any(1).nonzero().flatten().tolist() == [4, 5]
    assert [part.flatten(1).isnan().any(1).tolist() for part in cache] == [[False, True, False, False]] * 2


@pytest.mark.parametrize("bounds", [[0, 9, 4, 4], [-5, 3, 400, 2**31 - 1], [12, 8, 4, 0]])
def test_the_convolution_keeps_to_its_memory_whatever_the_offsets(bounds):
    """A GPU's offsets are not checked, and an index out of range would end its CUDA context."""
    y, recent = layer("gla").convolution(torch.ones(1, 12, 22), None, torch.tensor(bounds))
    assert (y.shape, recent.shape) == ((1, 12, 22), (3, 3, 22))


def test_a_cache_is_small_and_can_be_used_twice():
    mixer = layer("kda")
    (_, cache), token = mixer(noise(1, 100), output_cache=True), noise(1, 1)
    assert all(part.untyped_storage().nbytes() == part.nbytes for part in cache)
    assert torch.equal(mixer(token, cache)[0], mixer(token, cache)[0])


@every_member
def test_only_decoding_is_recurrent_and_the_backend_is_passed_on(member):
    mixer = layer(member, backend="portable")
    with mock.patch.object(engine, "run", wraps=engine.run) as run:
        _, cache = mixer(noise(3, 7), output_cache=True)
        mixer(noise(3, 1), cache)
        mixer(noise(1, 3), cache, offsets([1, 1, 1]))
        mixer(noise(3, 2), cache)
    assert [call.args[2] for call in run.call_args_list] == [False, True, True, False]
    assert {call.args[1].backend for call in run.call_args_list} == {"portable"}


@pytest.mark.full
@pytest.mark.parametrize("place", DEVICES)
@every_member
def test_the_kernels_serve_packed_prefill_and_decoding(member, place):
    """On a CPU, the portable kernels are interpreted."""

    def outputs(mixer, x):
        prefilled, cache = mixer(x[:, :75], cu_seqlens=offsets([70, 0, 5]).to(x.device), output_cache=True)
        return prefilled, mixer(x[0, 75:, None], cache)[0]

    mixer, x = layer(member, key_size=16, value_size=16), noise(1, 78)
    wanted = outputs(mixer, x)
    with interpreted() if place == "cpu" else torch.no_grad():
        found = outputs(mixer.to(place, torch.float32), x.to(place, torch.float32))
    torch.testing.assert_close(found, wanted, rtol=1e-3, atol=1e-3, check_device=False, check_dtype=False)


@every_member
@pytest.mark.parametrize("autocast", [False, True])
def test_in_bfloat16_the_decay_and_the_state_stay_wide(member, autocast):
    dtype = torch.float32 if autocast else torch.bfloat16
    mixer, x = layer(member).to(dtype), noise(1, 5).to(dtype)
    with torch.autocast("cpu", enabled=autocast), mock.patch.object(engine, "run", wraps=engine.run) as run:
        y, cache = mixer(x, output_cache=True)
    inputs = run.call_args.args[0]
    assert {part.dtype for part in (y, *inputs._replace(g=None)) if part is not None} == {torch.bfloat16}
    assert {part.dtype for part in (cache.state, inputs.g) if part is not None} == {torch.float32}


@every_member
def test_generation_is_the_likeliest_token_of_a_whole_pass(member):
    language, prompt = model(member), torch.randint(50, (3, 4))
    text = torch.cat([prompt, language.generate(prompt, 8)], 1)
    assert torch.equal(text[:, 4:], language(text)[0][:, 3:-1].argmax(2))
    assert len(text[:, 4:].unique()) > 5


def test_packed_prompts_generate_what_each_would_alone():
    language, prompts, sizes = model("gdn"), torch.randint(50, (1, 12)), [7, 1, 4]
    wanted = torch.cat([language.generate(prompt, 5) for prompt in prompts.split(sizes, 1)])
    assert torch.equal(language.generate(prompts, 5, offsets(sizes)), wanted)


def test_a_saved_model_loads(tmp_path):
    language, tokens = model("gdn2"), torch.randint(50, (1, 9))
    torch.save(language.state_dict(), tmp_path / "weights.pt")
    other = LanguageModel("gdn2", 16, vocabulary=50, heads=2, key_size=4).double()
    other.load_state_dict(torch.load(tmp_path / "weights.pt"))
    assert torch.equal(other(tokens)[0], language(tokens)[0])


@pytest.mark.parametrize(
    ("member", "names"),
    {
        "linear_attn": ["linear", "Linear attention", "linear-attn"],
        "simple_gla": ["ssd", "SSD", "mamba2", "Mamba-2", "Simple GLA"],
        "gla": ["GLA", " gla "],
        "gated_delta_rule": ["gdn", "GDN", "GatedDeltaNet", "gated-delta-rule"],
        "kda": ["KDA", "kimi delta attention"],
        "gdn2": ["GDN-2", "gdn_2", "GDN\N{EN DASH}2", "Gated DeltaNet 2"],
    }.items(),
)
def test_members_are_named_as_people_type_them(member, names):
    assert {members.member_named(name) for name in (member, *names)} == {member}


def cache_of(batch):
    return layer("kda")(noise(batch, 2), output_cache=True)[1]


@pytest.mark.parametrize(
    ("misuse", "error", "words"),
    [
        (lambda: layer("gdn3"), ValueError, "no member is called 'gdn3'; choose"),
        (lambda: layer(None), ValueError, "no member is called None"),
        (lambda: layer("kda", heads=0), ValueError, "heads is 0"),
        (lambda: layer("kda", conv_size=2.0), ValueError, "conv_size is 2.0"),
        (lambda: layer("kda", key_size=257), ValueError, "key_size is 257; .* 1 to 256"),
        (lambda: layer("kda", backend="fast"), ValueError, "backend must be"),
        (lambda: layer("kda", backend="native")(noise(1, 2)), NotImplementedError, "Hopper or Blackwell"),
        (lambda: layer("kda")(noise(1, 2)[0]), ValueError, r"must be \[B, T, 6\]"),
        (lambda: layer("kda")(noise(2, 2), cu_seqlens=offsets([2, 2])), ValueError, "batch of 1"),
        (lambda: layer("kda")(noise(1, 2), cu_seqlens=offsets([3])), ValueError, "3 exceeds 2"),
        (lambda: layer("kda")(noise(1, 2), cu_seqlens=[0, 2]), TypeError, "must be a tensor"),
        (lambda: layer("kda")(noise(3, 1), cache_of(2)), ValueError, "for 3 sequences"),
        (lambda: layer("kda")(noise(1, 1), [cache_of(1)]), TypeError, "not a list"),
        (lambda: model("kda", depth=0), ValueError, "depth is 0"),
        (lambda: model("kda")(torch.ones(1, 3)), ValueError, "must be int64"),
        (lambda: model("kda")(torch.ones(1, 1).long(), [cache_of(1)]), ValueError, "each of 2 layers"),
        (lambda: model("kda").generate(torch.ones(1, 0).long(), 2), ValueError, "prompt is empty"),
        (lambda: model("kda").generate(torch.ones(1, 3).long(), 2, offsets([3, 0])), ValueError, "prompt is empty"),
        (lambda: model("kda").generate(torch.ones(1, 3).long(), 0), ValueError, "count is 0"),
    ],
)
def test_misuse_is_refused_by_name(misuse, error, words):
    with pytest.raises(error, match=words):
        misuse()
