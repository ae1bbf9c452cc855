"""Inputs for every member, and one way to compare any back end with the oracle."""

import contextlib
import sys
from unittest import mock

import torch
import torch.nn.functional as F
import triton

import gatedscan
from gatedscan import engine, reference
from gatedscan.call import Inputs, Settings
from gatedscan.portable import plan

MEMBERS = ("linear_attn", "simple_gla", "gla", "gated_delta_rule", "kda", "gdn2")
DECAYING, DELTA_RULES = MEMBERS[1:], MEMBERS[3:]
HEAD = {"K": 128, "V": 128}  # Most tests share this size, and so their compiled kernels.
TOLERANCE = {torch.bfloat16: 5e-3, torch.float16: 1e-3, torch.float32: 1e-5, torch.float64: 1e-12}
GPUS = {
    80: plan.Gpu(166_912, 108, 8),
    86: plan.Gpu(101_376, 84, 8),
    90: plan.Gpu(232_448, 132, 9),
    100: plan.Gpu(232_448, 148, 10),
}


def make(member, B=1, T=150, H=1, HV=None, K=32, V=32, dtype=torch.bfloat16, N=None, state=True, device="cpu", seed=0):
    """Ordinary inputs: unit q and k, and a memory of about twenty tokens."""
    generator, HV = torch.Generator().manual_seed(seed), HV or H

    def randn(*shape):
        return torch.randn(shape, generator=generator).to(device)

    q, k = (F.normalize(randn(B, T, H, K), dim=-1).to(dtype) for _ in range(2))
    x = Inputs(q, k, randn(B, T, HV, V).to(dtype), state=randn(B if N is None else N, HV, K, V) if state else None)
    if member in DECAYING:
        x = x._replace(g=F.logsigmoid(randn(B, T, HV, *[K] * (member in ("gla", "kda", "gdn2")))) / 16)
    if member == "gdn2":
        x = x._replace(b=randn(B, T, HV, K).sigmoid().to(dtype), w=randn(B, T, HV, V).sigmoid().to(dtype))
    elif member in DELTA_RULES:
        x = x._replace(b=randn(B, T, HV).sigmoid().to(dtype))
    return each(lambda y: y.double(), x) if dtype == torch.float64 else x


def each(change, x):
    return Inputs(*(None if y is None else change(y) for y in x))


def call(member, x, form="chunk", package=gatedscan, **options):
    """The public function, called as a model would."""
    gates = {"gk" if (form, member) == ("fused_recurrent", "gla") else "g": x.g}
    gates |= {"b": x.b, "w": x.w} if member == "gdn2" else {"beta": x.b}
    options = {name: gate for name, gate in gates.items() if gate is not None} | options
    if member == "linear_attn":
        options.setdefault("normalize", False)
    options.setdefault("output_final_state", True)
    return getattr(package, f"{form}_{member}")(x.q, x.k, x.v, initial_state=x.state, **options)


def normalising(member):
    """The delta rules' option to normalise q and k, which every model sets."""
    return {"use_qk_l2norm_in_kernel": True} if member in DELTA_RULES else {}


def oracle(x, cu_seqlens=None, scale=None, use_qk_l2norm_in_kernel=False, state_v_first=False):
    scale = x.q.shape[3] ** -0.5 if scale is None else scale
    return reference.recurrence(x, Settings(cu_seqlens, scale, use_qk_l2norm_in_kernel, state_v_first))


def results(function, x, upstream=None):
    """The output, the final state and every gradient, by name. The same gradients arrive in every dtype."""
    x = each(lambda y: y.detach().requires_grad_(), x)
    outputs = function(x)
    generator = torch.Generator().manual_seed(1)
    upstream = upstream or [torch.randn(y.shape, generator=generator).bfloat16().to(y) for y in outputs]
    leaves = {f"d{name}": y for name, y in x._asdict().items() if y is not None}
    live = [(y, d) for y, d in zip(outputs, upstream) if y.requires_grad]
    found = torch.autograd.grad(
        [y for y, _ in live], list(leaves.values()), [d for _, d in live], materialize_grads=True
    )
    return {"o": outputs[0].detach(), "final": outputs[1].detach(), **dict(zip(leaves, found))}


def relative_errors(got, wanted):
    """Relative L2. Where the truth is all zeros, anything else is an infinite error. So is a NaN."""
    assert {name: y.shape for name, y in got.items()} == {name: y.shape for name, y in wanted.items()}
    gaps = {name: (got[name].double() - wanted[name]).norm().nan_to_num(torch.inf) for name in wanted}
    return {name: 0.0 if gap == 0 else (gap / wanted[name].norm()).item() for name, gap in gaps.items()}


def errors(member, x, form="chunk", backend="auto", **options):
    wanted = results(lambda y: oracle(y, **options), each(lambda y: y.double(), x))
    return relative_errors(results(lambda y: call(member, y, form, backend=backend, **options), x), wanted)


def assert_right(member, x, form="chunk", tolerance=None, **options):
    found = errors(member, x, form, **options)
    assert all(error <= (tolerance or TOLERANCE[x.q.dtype]) for error in found.values()), found


def kernel_functions():
    modules = [module for name, module in sys.modules.items() if name.startswith("gatedscan.")]
    return {value for module in modules for value in vars(module).values() if isinstance(value, triton.JITFunction)}


def _forget_kernels():
    for function in kernel_functions():
        function.device_caches.clear()


@contextlib.contextmanager
def interpreted(arch=90):
    """Sends CPU tensors to the Triton kernels, as planned for this GPU, in kernelvet's interpreter."""
    from kernelvet.runner import cpu

    interpreter = cpu.install(arch, GPUS[arch].shared_bytes, contextlib.nullcontext)
    _forget_kernels()
    try:
        with (
            mock.patch.object(engine, "_kernels_serve", lambda q: True),
            mock.patch.object(plan, "gpu", lambda _: GPUS[arch]),
        ):
            yield interpreter
    finally:
        interpreter.uninstall()
        _forget_kernels()
    assert not [stray.describe() for stray in interpreter.stray]
