"""Which backward pass runs, and what is refused."""

import contextlib
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import pytest
import torch
import triton
from hypothesis import given
from hypothesis import strategies as st
from native_support import EMULATED_TRIALS, needs_gluon
from recurrence_support import HEAD, MEMBERS, call, each, interpreted, make, results
from torch._subclasses import FakeTensorMode
from torch.fx.experimental.symbolic_shapes import ShapeEnv

import gatedscan
from gatedscan import dispatch
from gatedscan.selftest import process
from gatedscan.selftest.case import Case


@pytest.fixture(autouse=True)
def forgetful(monkeypatch):
    monkeypatch.setattr(dispatch, "_matched", {})


@contextlib.contextmanager
def gpu(arch):
    """No kernel runs, but the native ones are compiled and listed."""
    import ptxemu

    with (
        interpreted(arch),
        mock.patch.object(dispatch, "_interpreted", lambda: False),
        mock.patch.object(triton.JITFunction, "run"),
        ptxemu.compile_only(max(arch, 90)) as session,
    ):
        yield session


def backward(x=None, member="linear_attn", **options):
    results(lambda y: call(member, y, **options), x or make(member, T=3, **HEAD))
    return gatedscan.last_backend()


def trial_ends(monkeypatch, code):
    monkeypatch.setattr(process, "_COMMAND", [sys.executable, "-c", code])


@pytest.mark.parametrize("form", ["chunk", "fused_recurrent"])
@pytest.mark.parametrize("member", MEMBERS)
def test_every_function_takes_a_backend(member, form):
    x = make(member, T=3)
    assert torch.equal(call(member, x, form, backend="portable")[0], call(member, x, form)[0])
    with pytest.raises(NotImplementedError, match="Hopper or Blackwell GPU"):
        call(member, x, form, backend="native")
    for wrong in ("triton", "", None, ["auto"]):
        with pytest.raises(ValueError, match='backend must be "auto", "portable" or "native"'):
            call(member, x, form, backend=wrong)


@needs_gluon
@pytest.mark.parametrize(
    ("arch", "backend", "used"),
    [(90, "auto", "native"), (90, "portable", "portable"), (100, "native", "native"), (100, "portable", "portable")],
)
def test_the_backend_that_ran_can_be_asked_for(arch, backend, used):
    with gpu(arch) as session:
        assert backward(backend=backend) == used
    assert bool(session.kernels) == (used == "native")


def test_an_interpreter_gets_the_portable_kernels():
    with interpreted(90):
        assert backward() == "portable"


@pytest.mark.gpu
@needs_gluon
def test_a_hopper_gpu_gets_the_native_kernels():
    if torch.cuda.get_device_capability() != (9, 0):
        pytest.skip("needs a Hopper GPU")
    assert backward(make("linear_attn", B=2, H=2, device="cuda", **HEAD)) == "native"


@needs_gluon
def test_the_normaliser_does_not_keep_linear_attention_from_the_native_kernels():
    x = make("linear_attn", T=3, state=False, **HEAD)
    x.v.requires_grad_()
    with gpu(90):
        gatedscan.chunk_linear_attn(x.q.requires_grad_(), x.k, x.v, backend="native")[0].sum().backward()
    assert gatedscan.last_backend() == "native"


@needs_gluon
@pytest.mark.parametrize(
    ("arch", "change", "cause"),
    [
        (80, {}, "compute capability 9 .* or 10 .*, not 8"),
        (100, {"K": 64}, "not K = 64 and V = 128"),
        (100, {"V": 256}, "not K = 128 and V = 256"),
        (100, {"dtype": torch.float16}, "bfloat16, not torch.float16"),
        (100, {"b": torch.float32}, "b in bfloat16"),
        (100, {"triton": "3.7.0"}, "Triton 3.6, not 3.7.0"),
        (100, {"triton": "3.60.0"}, "Triton 3.6, not 3.60.0"),
    ],
)
def test_what_is_not_served_goes_to_the_portable_kernels_or_is_refused_at_once(arch, change, cause, monkeypatch):
    sizes = HEAD | change
    monkeypatch.setattr(triton, "__version__", sizes.pop("triton", triton.__version__))
    monkeypatch.setattr(process, "run", None)  # No self-test is needed.
    gate = sizes.pop("b", torch.bfloat16)
    x = make("gdn2", T=3, **sizes)
    x = x._replace(b=x.b.to(gate))
    with gpu(arch) as session:
        assert backward(x, "gdn2") == "portable"
        with pytest.raises(NotImplementedError, match=cause):
            call("gdn2", x, backend="native")
    assert not session.kernels


@needs_gluon
@pytest.mark.parametrize("member", MEMBERS)
def test_a_graph_of_the_native_kernels_serves_other_batches_and_lengths(member):
    """Short of those that are taken in parts."""
    sizes = ShapeEnv()
    fake = FakeTensorMode(shape_env=sizes)
    x = make(member, B=3, T=150, H=2, **HEAD)
    x = each(lambda y: fake.from_tensor(y, static_shapes=False), x)
    with gpu(90), fake:
        torch.ops.gatedscan.forward(*x, None, 0.1, False, False, True, "auto", False)
    batch, length = (size.node._expr for size in x.q.shape[:2])
    for other in ({batch: 3, length: 70}, {batch: 64, length: 1000}, {batch: 2, length: 1500}, {length: 5000}):
        assert all(guard.expr.subs(other).subs(sizes.backed_var_to_val) for guard in sizes.guards), other


@needs_gluon
def test_the_sweeps_have_no_norm_so_they_take_no_call_that_wants_one():
    x = make("simple_gla", T=3, **HEAD)
    with gpu(90), pytest.raises(NotImplementedError, match="without the L2 norm"):
        torch.ops.gatedscan.forward(*x, None, 0.1, True, False, True, "native", False)


@needs_gluon
def test_a_batch_past_what_tma_can_index_is_refused():
    x = make("linear_attn", T=1, state=False, **HEAD)
    x = x._replace(**{name: getattr(x, name).expand(1, 2**23, 32, 128) for name in "qkv"})
    with gpu(100), pytest.raises(NotImplementedError, match="split the batch"):
        call("linear_attn", x, backend="native")


@needs_gluon
def test_blackwell_is_native_once_each_build_has_matched_the_portable_kernels(monkeypatch):
    tried = []
    monkeypatch.setattr(process, "run", lambda trial, case: tried.append(case) or {"fault": None})
    with gpu(100):
        for length, values in ((3, 128), (100, 128), (3, 64)):
            assert backward(make("linear_attn", T=length, K=128, V=values)) == "native"
    assert [case.values for case in tried] == [128, 64]


@needs_gluon
@pytest.mark.parametrize(
    ("code", "cause"),
    [
        ("""print('gatedscan-trial: {"fault": "dq is off by 1"}')""", "dq is off by 1"),
        ("raise RuntimeError('CUDA error: illegal instruction\\nadvice')", "status 1: .*illegal instruction"),
        ("import os; os.abort()", "status -6"),
        ("print('result: ok')", "status 0"),
    ],
)
def test_blackwell_falls_back_with_a_warning_if_the_self_test_fails(code, cause, monkeypatch):
    trial_ends(monkeypatch, code)
    with gpu(100) as session, pytest.warns(UserWarning, match=cause) as warned:
        assert [backward(), backward()] == ["portable", "portable"]
    assert len(warned) == 1 and not session.kernels


def test_a_trial_that_hangs_is_ended(monkeypatch):
    trial_ends(monkeypatch, "import time; time.sleep(999)")
    assert process.run("compare", Case("gla"), time_limit=0.2) == {"fault": "it did not end within 0.2 s"}


@pytest.mark.filterwarnings("error")
def test_a_build_is_tried_once_whatever_the_threads_and_the_warning_filter(monkeypatch):
    tried = []
    monkeypatch.setattr(process, "run", lambda trial, case: tried.append(case) or time.sleep(0.1) or {"fault": "no"})
    with ThreadPoolExecutor(4) as pool:
        asked = [pool.submit(dispatch._matches_portable, Case("gla")) for _ in range(4)]
    assert len(tried) == 1
    assert [one.result() for one in asked if not one.exception()] == [False] * 3
    assert sum(isinstance(one.exception(), UserWarning) for one in asked) == 1


@needs_gluon
@pytest.mark.parametrize("bug", [pytest.param(False, marks=pytest.mark.full), True])
def test_the_real_self_test_tells_a_sound_build_from_a_wrong_one(bug, monkeypatch, recwarn):
    """The bug rounds to the wrong 16-bit format, which is no hazard: only the comparison can show it."""
    edit = "lambda ptx: ptx.replace('cvt.rn.bf16x2.f32', 'cvt.rn.f16x2.f32')" if bug else "None"
    trial_ends(monkeypatch, EMULATED_TRIALS.format(edit=edit))
    with gpu(100):
        assert backward() == ("portable" if bug else "native")
    assert any("is off by" in str(warning.message) for warning in recwarn) == bug


@pytest.mark.gpu
@needs_gluon
def test_the_self_test_on_a_gpu_leaves_the_random_numbers_alone(monkeypatch):
    monkeypatch.setattr(dispatch, "_on_blackwell", lambda x: True)
    x = make("gated_delta_rule", B=2, device="cuda", **HEAD)
    before = torch.get_rng_state(), torch.cuda.get_rng_state()
    assert backward(x, "gated_delta_rule") == "native"
    assert all(map(torch.equal, before, (torch.get_rng_state(), torch.cuda.get_rng_state())))


dtypes = st.sampled_from(["float32", "bfloat16", "float16"])


@given(
    st.builds(
        Case,
        st.sampled_from(MEMBERS),
        st.sampled_from([64, 128]),
        st.just(64),
        st.just("cpu"),
        dtypes,
        dtypes,
        dtypes,
        st.none() | dtypes,
        st.sampled_from([None, "int32", "int64"]),
        *[st.booleans()] * 3,
    )
)
def test_a_self_test_is_made_like_the_call_that_it_stands_for(case):
    def shape(made):
        tensors = (*made.x, made.settings.cu_seqlens, made.d_final)
        return [None if y is None else (y.dtype, y.shape) for y in tensors], made.settings[1:]

    original = case.call([3, 2], 1, 2)
    copy = Case.like(original.x, original.settings, original.d_final is not None, case.scan_block)
    assert shape(copy.call([3, 2], 1, 2)) == shape(original)
