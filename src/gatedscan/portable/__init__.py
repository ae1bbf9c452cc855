"""The Triton back end: which kernels run, in what order, and what passes between them.

    forward     factors, matrices, scan
    backward    factors, scan (for the states), reverse_scan, gradients or channel_gradients, to_key_heads

No two programs write one element, so there are no atomics. A large call takes its sequences in parts, which changes no
bit as long as both passes' scans round alike.
"""

from functools import partial
from itertools import pairwise
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor

from gatedscan.call import L2_EPSILON, Inputs, Settings
from gatedscan.portable import plan
from gatedscan.portable.kernels import channel_gradients, decay, factors, gradients, matrices, recurrent, scans
from gatedscan.portable.launch import Launcher, dense


class Kept(NamedTuple):
    pairs: Tensor  # the chunks' matrices
    starts: Tensor  # float32 states from which the backward pass can start inside a sequence


class Passes(Protocol):
    """A way to run a call in chunks."""

    def kept_shapes(self, x: Inputs, settings: Settings) -> tuple[tuple[int, ...], tuple[int, ...]]: ...

    def forward(self, x: Inputs, settings: Settings) -> tuple[Tensor, Tensor | None, Kept]:
        """The output, the final state if it is wanted, and what the backward pass can use."""

    def backward(
        self, x: Inputs, settings: Settings, kept: Kept | None, d_output: Tensor, d_final: Tensor | None
    ) -> list[Tensor]:
        """A gradient for each input that is given, in their order."""


class Stages:
    """The passes in stages, the last four of which another back end may replace."""

    works_in_place = False  # whether `gradients` may write dq over U, and dv over dR

    def kept_shapes(self, x: Inputs, settings: Settings) -> tuple[tuple[int, ...], tuple[int, ...]]:
        return plan.matrices_shape(x, settings), plan.starts_shape(x, settings)

    def forward(self, x: Inputs, settings: Settings) -> tuple[Tensor, Tensor | None, Kept]:
        launch = Launcher(x, settings)
        launch.named["pairs"] = pairs = _prepare(launch, self, None)
        output, final = launch.results()
        starts = x.v.new_empty(plan.starts_shape(x, settings), dtype=torch.float32)
        arguments: dict[str, Any] = {"output": output, "states": None, "U": None, "bits": _bits(starts)}
        for part, (before, after) in enumerate(pairwise(_relay(launch.named["initial"], starts, final))):
            self.scan(launch, part=part, initial=before, final=after, **arguments)
        return output, final, Kept(pairs, starts)

    def backward(
        self, x: Inputs, settings: Settings, kept: Kept | None, d_output: Tensor, d_final: Tensor | None
    ) -> list[Tensor]:
        launch = Launcher(x, settings)
        pairs, starts = kept or (None, x.v.new_empty(0, dtype=torch.float32))
        launch.named.update(pairs=_prepare(launch, self, pairs), d_output=d_output.contiguous())
        d_initial = None if x.state is None else (starts if len(starts) else x.state).new_empty(x.state.shape)
        found = _through_parts(launch, self, starts, _relay(dense(d_final), torch.empty_like(starts), d_initial))
        for name in "qk":
            found[f"d{name}"] = launch.to_key_heads(name, found[f"d{name}"])
        by_token = [found[f"d{name}"] for name in "qkvgbw" if f"d{name}" in found]
        return by_token if d_initial is None or x.state is None else [*by_token, d_initial.to(x.state.dtype)]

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

    def scan(self, launch: Launcher, **tensors: Any) -> None:
        launch.over_states(scans.scan, **tensors)

    def reverse_scan(self, launch: Launcher, **tensors: Any) -> None:
        launch.over_states(scans.reverse_scan, **tensors)

    def gradients(self, launch: Launcher, **tensors: Any) -> None:
        kernel = channel_gradients.channel_gradients if launch.x.decays_by_channel else gradients.gradients
        launch.over_chunks(kernel, **tensors)


def decode(x: Inputs, settings: Settings) -> tuple[Tensor, Tensor | None]:
    """The forward pass a token at a time, which keeps nothing."""
    launch = Launcher(x, settings)
    output, final = launch.results()
    launch.over_states(recurrent.recurrent, plan.recurrent_config(x), output=output, final=final)
    return output, final


def _through_parts(launch: Launcher, stages: Stages, starts: Tensor, d_ends: list[Tensor | None]) -> dict[str, Tensor]:
    """The gradients by token. `d_ends` has the state's gradients at the parts' ends, from the last to the first."""
    x, named, bits = launch.x, launch.named, _bits(starts)
    by_key, erase, unit = (*x.v.shape[:3], named["K"]), x.b is not None, named["unit"]
    shape = plan.slots(x, launch.settings, named["C"] << bits), named["HV"], named["HALVES"], named["V"], named["K"]
    states, d_states = x.q.new_empty(shape), x.q.new_empty(shape)
    u, d_r, found = _room_for_scans(launch, stages.works_in_place)
    shapes = {"dq": (by_key, x.q.dtype), "dk": (by_key, x.q.dtype)}
    shapes |= {f"d{name}": (gate.shape, gate.dtype) for name, gate in zip("gbw", x[3:]) if gate is not None}

    last = (1 << bits) - 1
    for part, (d_after, d_before) in zip(range(last, -1, -1), pairwise(d_ends), strict=True):
        named.update(part=part, bits=bits, initial=starts[part] if bits else named["initial"])
        named.update(final_unit=unit if part == last else 1.0, initial_unit=1.0 if part else unit)
        # Few sequences leave most of the GPU idle in either scan.
        with launch.meanwhile(partial(stages.scan, launch, output=None, final=None, states=states, U=u)):
            stages.reverse_scan(launch, d_final=d_after, d_initial=d_before, d_states=d_states, dR=d_r)
        if not part:
            named.update(Q=None, E=None, Kd=None)  # Their memory serves the gradients.
        found |= {name: launch.per_token(*kind) for name, kind in shapes.items() if name not in found}
        stages.gradients(
            launch,
            states=states,
            d_states=d_states,
            U=u if erase else named["v"],
            U_stride=named["HV"] * named["V"] if erase else named["v_stride"],
            dR=d_r if erase else None,
            **dict.fromkeys(("dg", "db", "dw")) | found,
        )
    return found


def _room_for_scans(launch: Launcher, in_place: bool) -> tuple[Tensor | None, Tensor, dict[str, Tensor]]:
    """For U and dR, and the gradients that share their memory. Where nothing is erased there is no U, and dR is dv."""
    v = launch.x.v
    found = {"dv": launch.per_token(v.shape, v.dtype)}
    if launch.x.b is None:
        return None, found["dv"], found
    if in_place and launch.named["K"] == launch.named["V"]:
        found["dq"] = launch.per_token(v.shape, v.dtype)
    u = found["dq"] if "dq" in found else v.new_empty(v.shape)
    return u, found["dv"] if in_place else v.new_empty(v.shape), found


def _bits(starts: Tensor) -> int:
    return max(len(starts).bit_length() - 1, 0)


def _relay(first: Tensor | None, room: Tensor, last: Tensor | None) -> list[Tensor | None]:
    """What a scan reads before each part, and writes after the last. They are alike, so one build serves every part."""
    if not len(room):
        return [first, last]
    entry = room[0].zero_() if first is None else room[0].copy_(first)
    return [*room, torch.empty_like(entry) if last is None else last]


def _prepare(launch: Launcher, stages: Stages, kept: Tensor | None) -> Tensor:
    """Names what the scans will read as Q, E and Kd. Returns the matrices, which it makes unless they were kept."""
    x, named = launch.x, launch.named
    if launch.settings.l2norm and x.q.dtype == torch.float16:
        # The kernels fold the norms into other operands, which takes more range than float16 has.
        for name, raw in (("q", x.q.float()), ("k", x.k.float())):
            launch.give(name, (raw * (raw.square().sum(-1, keepdim=True) + L2_EPSILON).rsqrt()).half())
        named["L2NORM"] = False
    launch.make_tables()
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
