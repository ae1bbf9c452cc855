"""torch.compile, autocast and CUDA graphs."""

import pytest
import torch
from native_support import with_native
from recurrence_support import HEAD, call, each, interpreted, make, results
from torch._subclasses import FakeTensorMode
from torch.utils.flop_counter import FlopCounterMode


def packed(member, device, length=150, seed=0):
    x = make(member, T=length, H=2, HV=4, N=3, device=device, seed=seed, **HEAD)
    return x, torch.tensor([0, 20 + 50 * seed, 100, length], dtype=torch.int32, device=device)


def assert_same(got, wanted):
    torch.testing.assert_close(got, wanted, rtol=0, atol=0)


@pytest.mark.parametrize("recurrent", [False, True])
@pytest.mark.parametrize("final_state", [False, True])
def test_the_operator_is_registered_truly(recurrent, final_state, device):
    x, offsets = packed("kda", device, 101)
    arguments = (*each(torch.Tensor.requires_grad_, x), offsets, 0.1, True, False, final_state, "auto", recurrent)
    checks = ("test_schema", "test_autograd_registration", "test_faketensor")
    assert set(torch.library.opcheck(torch.ops.gatedscan.forward, arguments, test_utils=checks).values()) == {"SUCCESS"}


def test_a_mode_sees_the_operators_and_an_unwatched_call_has_their_bits():
    def counting(name):
        return lambda *_, **__: seen.append(name) or 0

    seen, x = [], make("kda", T=70)
    formulas = {getattr(torch.ops.gatedscan, name): counting(name) for name in ("forward", "backward")}
    with interpreted():
        with FlopCounterMode(display=False, custom_mapping=formulas):
            watched = results(lambda y: call("kda", y), x)
        assert_same(results(lambda y: call("kda", y), x), watched)
        assert_same(call("kda", x)[0], watched["o"])
    assert seen == ["forward", "backward"]


def test_tensors_that_are_not_plain_reach_no_kernel_as_they_are():
    x = make("gla", T=5, dtype=torch.float32)
    with interpreted():
        wanted = call("gla", x)[0]
        assert_same(call("gla", x._replace(v=torch._neg_view(-x.v)))[0], wanted)
        assert_same(torch.vmap(lambda v: call("gla", x._replace(v=v))[0])(torch.stack([-x.v, x.v]))[1], wanted)
        assert call("gla", each(FakeTensorMode().from_tensor, x))[0].shape == wanted.shape


def test_a_gradient_of_zeros_that_has_no_memory():
    x = each(torch.Tensor.requires_grad_, make("gla", T=5))
    with interpreted():
        output, final = call("gla", x)
        assert not any(y.any() for y in torch.autograd.grad(output.sgn().sum() + final.sgn().sum(), [x.q, x.state]))


def test_the_kernels_refuse_a_second_derivative():
    x = each(torch.Tensor.requires_grad_, make("gla", T=3))
    with interpreted(), pytest.raises(RuntimeError, match="no autograd formula"):
        (dq,) = torch.autograd.grad(call("gla", x)[0].sum(), x.q, create_graph=True)
        (dq.sum() + x.k.sum()).backward()


@with_native(emulated=False)
@pytest.mark.parametrize("member", ["simple_gla", "gated_delta_rule", "gdn2"])
def test_one_whole_graph_serves_every_length(member, device):
    options = {} if member == "simple_gla" else {"use_qk_l2norm_in_kernel": True}

    def layer(x, offsets):
        return call(member, x, cu_seqlens=offsets, **options)

    torch.compiler.reset()
    backend = "inductor" if device == "cuda" else "aot_eager"
    compiled = torch.compile(layer, fullgraph=True, dynamic=True, backend=backend)
    for length, stance in ((150, "default"), (300, "fail_on_recompile")):
        x, offsets = packed(member, device, length)
        with torch.compiler.set_stance(stance):
            found = results(lambda y, offsets=offsets: compiled(y, offsets), x)
        assert_same(found, results(lambda y, offsets=offsets: layer(y, offsets), x))


@pytest.mark.parametrize("form", ["chunk", "fused_recurrent"])
def test_the_options_that_run_in_pytorch_compile_too(form):
    def layers(x):
        gates = {"use_gate_in_kernel": True, "A_log": torch.zeros(1), "use_beta_sigmoid_in_kernel": True}
        output, final = call("kda", x, form, scale=0.5, **gates)
        plain = type(x)(x.q.abs(), x.k.abs(), output)
        return call("linear_attn", plain, form, normalize=True, output_final_state=False)[0], final

    torch.compiler.reset()
    x = make("kda", T=20, dtype=torch.float32)
    compiled = torch.compile(layers, fullgraph=True, backend="aot_eager")
    torch.testing.assert_close(results(compiled, x), results(layers, x))


def test_autocast_changes_nothing(device):
    x = make("gated_delta_rule", B=2, H=2, dtype=torch.float32, device=device, **HEAD)
    found = results(torch.autocast(device, torch.bfloat16)(lambda y: call("gated_delta_rule", y)), x)
    assert_same(found, results(lambda y: call("gated_delta_rule", y), x))


@pytest.mark.gpu
@pytest.mark.parametrize(("form", "two_streams"), [("chunk", False), ("chunk", True), ("fused_recurrent", False)])
@pytest.mark.usefixtures("either_backend")
def test_a_cuda_graph_replays_with_other_inputs_and_lengths(form, two_streams, monkeypatch):
    """Capture fails if the host waits for the GPU, or if a stream is not joined."""
    if two_streams:
        monkeypatch.setattr("gatedscan.portable.launch._WORTH_A_STREAM", 0)
    (x, offsets), (other, other_offsets) = packed("kda", "cuda"), packed("kda", "cuda", seed=1)
    upstream = [torch.randn_like(x.v), torch.randn_like(x.state)]

    def step(y, bounds):
        return results(lambda z: call("kda", z, form, cu_seqlens=bounds, use_qk_l2norm_in_kernel=True), y, upstream)

    wanted, graph = step(other, other_offsets), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        found = step(x, offsets)
    for static, fresh in zip((*x, offsets), (*other, other_offsets)):
        if static is not None:
            static.copy_(fresh)
    graph.replay()
    assert_same(found, wanted)
