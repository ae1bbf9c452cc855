"""The Triton back end: which kernels run, in what order, and what passes between them.

    forward     factors, matrices, scan
    backward    factors, scan (for the states), reverse_scan, gradients or channel_gradients, to_key_heads

Only the matrices are kept between the two. No two programs write one element, so there are no atomics.
"""

from typing import Any

import torch
from torch import Tensor

from gatedscan.call import L2_EPSILON, Inputs, Settings, state_shape
from gatedscan.portable import plan
from gatedscan.portable.kernels import channel_gradients, decay, factors, gradients, heads, matrices, recurrent, scans
from gatedscan.portable.launch import Launcher, dense


class Stages:
    """The stages that another back end may replace."""

    def prepare(self, launch: Launcher, pairs: Tensor | None) -> None:
        """Fills in the factors, and the chunks' matrices if there is room for them."""
        named = launch.named
        named["masks"] = None
        if launch.x.decays_by_channel:
            spans = decay.LEVEL.value + named["LEVELS"]
            named["masks"] = launch.x.q.new_empty(spans, decay.KINDS.value, named["C"], named["C"], dtype=torch.int16)
            launch.run(decay.fill_masks, spans, {"num_warps": 4, "num_stages": 1})
        launch.over_chunks(factors.factors)
        if pairs is not None:
            launch.over_chunks(matrices.matrices, pairs=pairs)

    def reverse_scan(self, launch: Launcher, **tensors: Any) -> None:
        launch.over_states(scans.reverse_scan, **tensors)

    def gradients(self, launch: Launcher, **tensors: Any) -> None:
        kernel = channel_gradients.channel_gradients if launch.x.decays_by_channel else gradients.gradients
        launch.over_chunks(kernel, **tensors)


def forward(x: Inputs, settings: Settings, stages: Stages) -> tuple[Tensor, Tensor | None, Tensor | None]:
    """The output, the final state if it is wanted, and the chunks' matrices."""
    launch = Launcher(x, settings)
    pairs = _prepare(launch, stages, None)
    output, final = _results(launch)
    launch.over_states(scans.scan, pairs=pairs, output=output, final=final, states=None, U=None)
    return output, final, pairs


def decode(x: Inputs, settings: Settings) -> tuple[Tensor, Tensor | None, Tensor | None]:
    """The same a token at a time, which makes no matrices."""
    launch = Launcher(x, settings)
    output, final = _results(launch)
    launch.over_states(recurrent.recurrent, plan.recurrent_config(x), output=output, final=final)
    return output, final, None


def backward(
    x: Inputs, settings: Settings, pairs: Tensor | None, d_output: Tensor, d_final: Tensor | None, stages: Stages
) -> list[Tensor]:
    """A gradient for each input that is given, in their order."""
    launch = Launcher(x, settings)
    named, erase = launch.named, x.b is not None
    named.update(pairs=_prepare(launch, stages, pairs), d_output=d_output.contiguous())

    states, d_states = (launch.per_chunk(named["HALVES"], named["V"], named["K"]) for _ in range(2))
    u = x.v.new_empty(x.v.shape) if erase else None
    dv = launch.per_token(x.v.shape, x.v.dtype)
    d_r = x.v.new_empty(x.v.shape) if erase else dv
    d_initial = None if x.state is None else x.state.new_empty(x.state.shape)
    # Few sequences leave most of the GPU idle in either scan.
    with launch.meanwhile(scans.scan, output=None, final=None, states=states, U=u):
        stages.reverse_scan(launch, d_final=dense(d_final), d_initial=d_initial, d_states=d_states, dR=d_r)
    named.update(Q=None, E=None, Kd=None)  # Their memory serves the gradients.

    dq, dk = (launch.per_token((*x.v.shape[:3], named["K"]), x.q.dtype) for _ in range(2))
    dg, db, dw = (None if gate is None else launch.per_token(gate.shape, gate.dtype) for gate in (x.g, x.b, x.w))
    stages.gradients(
        launch,
        states=states,
        d_states=d_states,
        U=u if erase else named["v"],
        U_stride=named["HV"] * named["V"] if erase else named["v_stride"],
        dR=d_r if erase else None,
        **{"dq": dq, "dk": dk, "dv": dv, "dg": dg, "db": db, "dw": dw},
    )
    del states, d_states, u, d_r
    found = (_to_key_heads(launch, "q", dq), _to_key_heads(launch, "k", dk), dv, dg, db, dw, d_initial)
    return [gradient for gradient in found if gradient is not None]


def _results(launch: Launcher) -> tuple[Tensor, Tensor | None]:
    x, settings = launch.x, launch.settings
    final = x.v.new_empty(state_shape(x, settings), dtype=torch.float32) if settings.final_state else None
    return launch.per_token(x.v.shape, x.v.dtype), final


def _prepare(launch: Launcher, stages: Stages, kept: Tensor | None) -> Tensor:
    """Names what the scans will read as Q, E and Kd. Returns the matrices, which it makes unless they were kept."""
    x, named = launch.x, launch.named
    if launch.settings.l2norm and x.q.dtype == torch.float16:
        # The kernels fold the norms into other operands, which takes more range than float16 has.
        for name, raw in (("q", x.q.float()), ("k", x.k.float())):
            launch.give(name, (raw * (raw.square().sum(-1, keepdim=True) + L2_EPSILON).rsqrt()).half())
        named["L2NORM"] = False
    named["table"] = launch.per_chunk(factors.ROWS.value, named["C"], dtype=torch.float32)
    named["fade"] = None if x.g is None else launch.per_chunk(named["K"], dtype=torch.float32)
    if x.decays_by_channel:
        shape, stride = (*x.v.shape[:3], named["K"]), named["HV"] * named["K"]
        named.update(Q=x.q.new_empty(shape), Kd=x.q.new_empty(shape), E=None if x.b is None else x.q.new_empty(shape))
        named.update(Q_stride=stride, Kd_stride=stride, scan_group=1)
    else:
        named.update(Q=named["q"], Kd=named["k"], E=None)
        named.update(Q_stride=named["q_stride"], Kd_stride=named["k_stride"], scan_group=named["group"])
    pairs = x.q.new_empty(launch.matrices_shape) if kept is None else kept
    stages.prepare(launch, pairs if kept is None else None)
    return pairs


def _to_key_heads(launch: Launcher, name: str, parts: Tensor) -> Tensor:
    x, named = launch.x, launch.named
    if named["group"] == 1 and not launch.settings.l2norm:
        return parts
    gradient, config, vectors = x.q.new_empty(x.q.shape), plan.heads_config(x), x.q.shape[:3].numel()
    launch.give("x", getattr(x, name))
    own = {"parts": parts, "gradient": gradient, "L2NORM": launch.settings.l2norm}
    launch.run(heads.to_key_heads, -(-vectors // config["ROWS"]), config, vectors=vectors, **own)
    return gradient
