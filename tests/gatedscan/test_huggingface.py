"""Small random models of transformers, patched against unpatched."""

import contextlib
import importlib
import pickle
import re
import subprocess
import sys
from pathlib import Path
from unittest import mock

import pytest
import torch
import transformers
from support import ROOT

from gatedscan import dispatch, engine, patch_transformers, portable
from gatedscan.huggingface.patch import STAND_INS

# A keyword that reaches a member unknown would warn every user.
pytestmark = pytest.mark.filterwarnings("error:gatedscan")

MANUAL = (ROOT / "docs" / "transformers.md").read_text()
SOURCES = Path(transformers.__file__).parent / "models"
VOCABULARY, NEW_TOKENS = 97, 6
LENGTH = 70  # One whole chunk, and a part of the next.
TOLERANCE = 1e-4

# Weights of this size make the recurrence matter to the logits, and the greedy text vary.
COMMON = dict(vocab_size=VOCABULARY, hidden_size=32, num_hidden_layers=2, initializer_range=0.2)
COMMON |= dict(pad_token_id=0, bos_token_id=None, eos_token_id=None)
ATTENTION = dict(num_attention_heads=2, num_key_value_heads=2, intermediate_size=32)
HYBRID = dict(ATTENTION, layer_types=["linear_attention", "full_attention"])
# Every token goes to every expert, so that rounding cannot change a choice.
EXPERTS = dict(num_experts=2, num_experts_per_tok=2, moe_intermediate_size=16, shared_expert_intermediate_size=16)
GDN = dict(HYBRID, head_dim=16, linear_num_key_heads=2, linear_num_value_heads=4)
GDN |= dict(linear_key_head_dim=16, linear_value_head_dim=24)
QWEN4 = dict(GDN, hc_lowrank=8, indexer_n_heads=2, indexer_kv_heads=1, indexer_head_dim=16)
QWEN4 |= dict(indexer_budget=128, indexer_compress_ratio=4)
KDA = dict(HYBRID, kv_lora_rank=16, qk_rope_head_dim=8, qk_nope_head_dim=8, v_head_dim=16)
KDA |= dict(mlp_layer_types=["dense", "dense"])
KDA_HEADS = dict(linear_head_dim=16, linear_num_heads=2)
MAMBA = dict(ATTENTION, mamba_n_heads=4, mamba_n_groups=2, mamba_d_state=24, mamba_chunk_size=32)
OLMO = dict(linear_num_key_heads=2, linear_num_value_heads=2, linear_key_head_dim=96, linear_value_head_dim=192)
CONFIGS = {
    "bailing_hybrid": dict(KDA, head_dim=16),
    "bamba": dict(MAMBA, attn_layer_indices=[1]),
    "falcon_h1": dict(MAMBA, mamba_d_ssm=64),
    "glm5_next": dict(KDA, **KDA_HEADS, q_lora_rank=16, qk_rope_head_dim=0, index_head_dim=16, index_n_heads=2),
    "granitemoehybrid": MAMBA | HYBRID | dict(num_local_experts=2, shared_intermediate_size=16),
    "kimi_linear": KDA | KDA_HEADS,
    "lara_mini": GDN | EXPERTS,
    "mamba2": dict(num_heads=4, head_dim=16, n_groups=2, state_size=24, chunk_size=32, time_step_limit=(0.01, 0.3)),
    "nemotron_h": dict(HYBRID, head_dim=16, mamba_num_heads=4, mamba_head_dim=16, n_groups=2, ssm_state_size=24),
    "olmo_hybrid": dict(HYBRID, **OLMO, linear_allow_neg_eigval=True),
    "qwen3_5": GDN,
    "qwen3_5_moe": GDN | EXPERTS,
    "qwen3_next": GDN | EXPERTS,
    "qwen4": QWEN4,
    "qwen4_exp": QWEN4 | EXPERTS,
    "qwen4_moe": QWEN4 | EXPERTS,
    "zamba2": dict(ATTENTION, layers_block_type=["linear_attention", "hybrid"], n_mamba_heads=4, mamba_d_state=24),
}
INSTALLED = tuple(name for name in STAND_INS if (SOURCES / name).is_dir())
ONE_OF_EACH = ("qwen3_next", "kimi_linear", "bamba")
each_kind = pytest.mark.parametrize("name", ONE_OF_EACH)


def modeling(name):
    return importlib.import_module(f"transformers.models.{name}.modeling_{name}")


def build(name, **changes):
    torch.manual_seed(0)
    settings, module = COMMON | CONFIGS[name] | changes, modeling(name)
    if name == "glm5_next":  # It has no class for text alone.
        vision = dict(depth=1, hidden_size=16, num_heads=2, intermediate_size=16, out_hidden_size=32)
        config = transformers.Glm5NextConfig(text_config=settings, vision_config=vision)
        model = module.Glm5NextForConditionalGeneration(config)
    else:
        kind = next(getattr(module, each) for each in module.__all__ if each.endswith("ForCausalLM"))
        model = kind(kind.config_class(**settings))
    with torch.no_grad():  # Most heads start out forgetting within a token, which would hide a lost state.
        for path, parameter in model.named_parameters():
            if path.endswith("A_log"):
                parameter.uniform_(-4, 0)
            elif path.endswith("dt_bias"):
                parameter.uniform_(-2, 0)
            elif path.endswith(".D"):
                parameter.uniform_(0, 1)
    return model


def tokens(rows=2, length=LENGTH):
    return torch.randint(1, VOCABULARY, (rows, length), generator=torch.Generator().manual_seed(1))


def left_padded(ids):
    mask = torch.ones_like(ids)
    mask[0, :5] = 0
    return {"input_ids": ids * mask, "attention_mask": mask}


def train(model, input_ids, **inputs):
    """The logits and every parameter's gradient."""
    model.train().zero_grad()
    logits = model(input_ids, use_cache=False, **inputs).logits
    # Padding predicts nothing.
    counted = inputs.get("attention_mask", torch.ones_like(input_ids)).bool()
    torch.nn.functional.cross_entropy(logits[counted].float(), input_ids.roll(-1, 1)[counted]).backward()
    gradients = {path: parameter.grad for path, parameter in model.named_parameters() if parameter.grad is not None}
    return {"logits": logits.detach()[counted], **gradients}


def generate(model, **inputs):
    """The greedy text, and the logits that chose it."""
    options = dict(max_new_tokens=NEW_TOKENS, do_sample=False, output_logits=True, return_dict_in_generate=True)
    found = model.eval().generate(**inputs, **options)
    return found.sequences.tolist(), {"decoded logits": torch.stack(found.logits)}


def errors(got, wanted):
    """Relative L2, for each tensor."""
    assert got.keys() == wanted.keys()
    gaps = {name: (got[name].double() - wanted[name]).norm().nan_to_num(torch.inf) for name in wanted}
    return {name: 0.0 if gap == 0 else (gap / wanted[name].norm()).item() for name, gap in gaps.items()}


def assert_close(got, wanted, tolerance=TOLERANCE):
    assert not {name: error for name, error in errors(got, wanted).items() if error > tolerance}


@contextlib.contextmanager
def recorded():
    """The form and the length of each call that reaches our engine."""
    calls, run = [], engine.run

    def record(x, settings, recurrent):
        calls.append(("recurrent" if recurrent else "chunk", x.q.shape[1]))
        return run(x, settings, recurrent)

    with mock.patch.object(engine, "run", record):
        yield calls


def is_patched(model):
    with recorded() as calls, torch.no_grad():
        model(tokens(1, 3), use_cache=False)
    return bool(calls)


def compare(model, inputs):
    """Trains and decodes both ways, and returns the errors."""
    layers = sum(path.endswith("A_log") for path, _ in model.named_parameters())
    with recorded() as calls:
        wanted, (text, decoded) = train(model, **inputs), generate(model, **inputs)
        assert layers and not calls
        with patch_transformers():
            got = train(model, **inputs)
            assert calls == [("chunk", LENGTH)] * layers
            calls.clear()
            our_text, our_decoded = generate(model, **inputs)
            assert calls == [("chunk", LENGTH)] * layers + [("recurrent", 1)] * layers * (NEW_TOKENS - 1)
    assert all(wanted[path].any() for path in wanted if path.endswith("A_log"))
    assert our_text == text
    assert len({token for row in text for token in row[LENGTH:]}) > 2
    assert_close(got | our_decoded, wanted | decoded)
    return errors(got | our_decoded, wanted | decoded)


@pytest.mark.parametrize("name", INSTALLED)
def test_logits_gradients_and_greedy_text_are_unchanged(name):
    compare(build(name), left_padded(tokens()))


@pytest.mark.parametrize(
    "name", ["qwen3_next", *(pytest.param(name, marks=pytest.mark.full) for name in ("olmo_hybrid", *ONE_OF_EACH[1:]))]
)
def test_they_are_unchanged_on_each_device(name, device, request):
    inputs = {key: value.to(device) for key, value in left_padded(tokens()).items()}
    with contextlib.ExitStack() as stack:
        stack.enter_context(torch.backends.cudnn.flags(enabled=True, allow_tf32=False))
        passes = [
            stack.enter_context(mock.patch.object(owner, each, wraps=getattr(owner, each)))
            for owner, each in ((dispatch, "for_forward"), (dispatch, "for_backward"), (portable, "decode"))
        ]
        compare(build(name).to(device), inputs)
    in_triton = request.node.callspec.params["device"] != "pytorch"
    assert [each.call_count for each in passes] == ([2, 1, NEW_TOKENS - 1] if in_triton else [0, 0, 0])


@pytest.mark.parametrize("precision", ["bfloat16", "autocast"])
@each_kind
@pytest.mark.parametrize("device", ["pytorch", pytest.param("cuda", marks=pytest.mark.gpu)], indirect=True)
def test_low_precision_is_as_near_to_float32_as_their_own(name, precision, device):
    model, ids = build(name).bfloat16().float().to(device), tokens().to(device)
    wanted = train(model, ids)
    model.to(torch.bfloat16 if precision == "bfloat16" else torch.float32)
    with torch.autocast(device, torch.bfloat16, enabled=precision == "autocast"):
        theirs = errors(train(model, ids), wanted)
        with patch_transformers(), recorded() as calls:
            ours = errors(train(model, ids), wanted)
            assert generate(model, input_ids=ids)[1]["decoded logits"].isfinite().all()
    assert set(calls) == {("chunk", LENGTH), ("recurrent", 1)}
    assert ours["logits"] < 1.5 * theirs["logits"]
    assert sum(ours.values()) < 1.5 * sum(theirs.values())


@pytest.mark.filterwarnings("ignore:`gradient_checkpointing_enable`")  # Older releases have no other name.
@pytest.mark.parametrize("reentrant", [False, True])
@each_kind
def test_gradient_checkpointing(name, reentrant):
    model = build(name)
    wanted = train(model, tokens())
    model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    with patch_transformers(), recorded() as calls:
        assert_close(train(model, tokens()), wanted)
    assert calls == [("chunk", LENGTH)] * 2


@each_kind
def test_a_prompt_in_pieces_continues_from_the_cache(name):
    model, inputs = build(name), left_padded(tokens())
    text, wanted = generate(model, **inputs)
    with patch_transformers(), recorded() as calls:
        our_text, got = generate(model, **inputs, prefill_chunk_size=40)
    assert calls[:2] == [("chunk", 40), ("chunk", LENGTH - 40)]
    assert our_text == text
    assert_close(got, wanted)


@pytest.mark.skipif(not hasattr(transformers.Cache, "get_recurrent_states_to_keep"), reason="no rollback of states")
@each_kind
def test_rejected_guesses_are_rolled_back(name):
    model, ids = build(name), torch.arange(1, VOCABULARY)[None]  # Whatever comes next, the prompt has a guess.
    text, wanted = generate(model, input_ids=ids)
    with patch_transformers(), recorded() as calls:
        our_text, got = generate(model, input_ids=ids, prompt_lookup_num_tokens=3)
    assert sum(length for _, length in calls) > len(text[0])  # Some tokens went in that are not in the text.
    assert our_text == text
    assert_close(got, wanted)


@each_kind
def test_packed_documents_train_as_they_do_apart(name):
    # transformers' own convolution runs across documents, so it is given one tap.
    model = build(name, **{"mamba_d_conv" if name == "bamba" else "linear_conv_kernel_dim": 1})
    documents = tokens(1).split([3, 66, 1], 1)
    packed = transformers.DataCollatorWithFlattening(return_flash_attn_kwargs=True)(
        [{"input_ids": document[0]} for document in documents]
    )
    del packed["labels"]

    def results(logits):
        gradients = torch.autograd.grad(logits.square().sum(), list(model.parameters()))
        return {"logits": logits.detach(), **dict(zip(dict(model.named_parameters()), gradients))}

    wanted = results(torch.cat([model(document, use_cache=False).logits for document in documents], 1))
    with patch_transformers():
        assert_close(results(model(**packed, use_cache=False).logits), wanted)
        assert model(**packed, use_cache=True).logits.isfinite().all()
        del packed["cu_seq_lens_q"]
        assert errors(results(model(**packed, use_cache=False).logits), wanted)["logits"] > 0.01


@each_kind
def test_the_keywords_of_a_trainer_pass_without_a_warning(name):
    options = dict(num_items_in_batch=torch.tensor(9), output_hidden_states=True, return_dict=True, labels=tokens())
    model = build(name)
    wanted = model(tokens(), **options).loss
    with patch_transformers():
        torch.testing.assert_close(model(tokens(), **options).loss, wanted)


def test_training_does_not_escape_into_mamba_ssms_fused_layer():
    fused, model = mock.Mock(spec=[], side_effect=RuntimeError("mamba_ssm ran")), build("mamba2").train()
    with mock.patch.object(modeling("mamba2"), "mamba2_split_conv1d_scan_combined", fused):
        with patch_transformers():
            assert is_patched(model)
        with pytest.raises(RuntimeError, match="mamba_ssm ran"):
            is_patched(model)


@pytest.mark.full
@pytest.mark.parametrize("name", ["qwen3_5", "kimi_linear", "bamba"])
def test_a_compiled_model_follows_the_patch(name):
    graphs = []

    def backend(graph, _):
        graphs.append("gatedscan.forward" in graph.code)
        return graph

    torch.compiler.reset()
    model = build(name)
    model.compile(backend=backend, fullgraph=True)
    wanted = train(model, tokens())
    with patch_transformers():
        assert_close(train(model, tokens()), wanted)
    assert graphs == [False, True]


def test_a_model_built_under_the_patch_uses_it_until_it_is_undone():
    patch = patch_transformers()
    try:
        model = build("qwen3_next")
        assert patch.models == INSTALLED
        assert "qwen3_next" in repr(patch)
        assert is_patched(model)
    finally:
        patch.undo()
    assert not is_patched(model)


def test_a_patch_undoes_only_its_own_work():
    model = build("qwen3_next")
    with pytest.raises(KeyError), patch_transformers() as first:
        with patch_transformers() as second:
            assert second.models == first.models
        assert is_patched(model)
        raise KeyError
    assert not is_patched(model)
    with patch_transformers():
        first.undo()
        assert is_patched(model)


def test_a_model_is_pickled_without_the_patch():
    with patch_transformers():
        model = pickle.loads(pickle.dumps(build("qwen3_next")))
        assert is_patched(model)
    assert not is_patched(model)


def test_a_model_with_a_renamed_function_is_left_alone_with_a_warning(monkeypatch):
    model = build("qwen3_next")
    monkeypatch.delattr(modeling("qwen3_next"), "torch_recurrent_gated_delta_rule")
    with pytest.warns(UserWarning, match="qwen3_next has no torch_recurrent"), patch_transformers() as patch:
        assert set(INSTALLED) - set(patch.models) == {"qwen3_next"}
        assert not is_patched(model)


def test_a_release_with_none_of_the_names_is_refused(monkeypatch):
    for name in INSTALLED:
        monkeypatch.delattr(modeling(name), next(iter(STAND_INS[name])))
    with pytest.raises(ImportError, match=f"nothing to replace in transformers {transformers.__version__}: .* has no"):
        patch_transformers()


def test_an_old_release_is_refused(monkeypatch):
    monkeypatch.setattr(sys.modules["transformers"], "__version__", "5.9.0.dev0")
    with pytest.raises(ImportError, match=r"5\.9\.0\.dev0 is too old.*transformers>=5\.17"):
        patch_transformers()


def test_a_missing_transformers_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "transformers", None)
    with pytest.raises(ModuleNotFoundError, match="needs transformers: pip install"):
        patch_transformers()


@pytest.mark.full
def test_importing_gatedscan_does_not_import_transformers():
    subprocess.run(
        [sys.executable, "-c", "import sys, gatedscan; assert 'transformers' not in sys.modules"], check=True
    )


def listed(heading):
    """The names in the first column of the table under this heading of the manual."""
    section = MANUAL.split(f"## {heading}\n")[1].split("\n## ")[0]
    return {name for cell in re.findall(r"^\|(.*?)\|", section, re.MULTILINE) for name in re.findall(r"`(\w+)`", cell)}


def test_every_recurrent_model_is_covered_or_listed_as_left_out():
    signs = ('"fla"', '"mamba_ssm"', "delta_rule", "_kda", "DeltaNet", "recurrent_state", "ssm_state")
    signs += ("LinearAttention(", "LightningAttention", "Retention", "mLSTM")
    sources = ((path.parent.name, path.read_text()) for path in SOURCES.glob("*/modeling_*.py"))
    found = {name for name, source in sources if any(sign in source for sign in signs)}
    left_out = {name for name in listed("Models left out") if (SOURCES / name).is_dir()}
    assert found - left_out == set(INSTALLED)
    assert left_out <= found


def test_the_manual_lists_the_covered_models():
    assert listed("Models covered") == STAND_INS.keys()


def test_the_example_runs():
    names = {}
    with patch_transformers(), recorded() as calls:  # Undoes the example's patch, should it fail.
        exec(re.search(r"```python\n(.*?)```", MANUAL, re.DOTALL)[1], names)
    assert {form for form, _ in calls} == {"chunk", "recurrent"}
    assert names["text"].shape == (1, 108)
