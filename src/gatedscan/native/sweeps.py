"""Launches the native kernels of linear attention and SSD, which have no stages in common with the other members.

    forward     factors, boundaries, sweep
    backward    factors, sweep for dq, boundaries, sweeps for dk and dv, add_shares, to_key_heads

Without a decay there are no factors or shares. The boundaries are only for several segments, or a state at the end.
"""

from typing import Any

import torch
from torch import Tensor

from gatedscan.call import Inputs, Settings, state_shape
from gatedscan.native import descriptors
from gatedscan.native.kernels import segments, shares
from gatedscan.native.kernels.sweep import native_sweep
from gatedscan.portable import Kept, plan
from gatedscan.portable.kernels import factors
from gatedscan.portable.launch import Launcher, dense

SEGMENT = 2048  # tokens. It is fixed, so that no result depends on the batch.
_ROWS = sum(1 << row.value for row in (factors.G_HIGH, factors.G_LOW, factors.UNTIL, factors.TO_Q))
_ROLES = {"o": ("q", "k", "v"), "dq": ("dO", "v", "k"), "dk": ("v", "dO", "q"), "dv": ("k", "q", "dO")}


class Sweeps:
    def kept_shapes(self, x: Inputs, settings: Settings) -> tuple[tuple[int, ...], tuple[int, ...]]:
        """No matrices, and the states between segments."""
        return (0,), _marks_shape(x, settings)

    def forward(self, x: Inputs, settings: Settings) -> tuple[Tensor, Tensor | None, Kept]:
        launch = _launcher(x, settings)
        output, final = launch.results()
        marks = _marks(launch, "k", "v", launch.named["initial"], final)
        _sweep(launch, "o", output, launch.named["initial"], marks)
        return output, final, Kept(x.q.new_empty(0), marks)

    def backward(
        self, x: Inputs, settings: Settings, kept: Kept | None, d_output: Tensor, d_final: Tensor | None
    ) -> list[Tensor]:
        launch, by_key, d_final = _launcher(x, settings), (*x.v.shape[:3], x.q.shape[3]), dense(d_final)
        named, states, dg = launch.named, None, None
        launch.give("dO", d_output.contiguous())
        # A portable forward pass keeps matrices, and other states.
        marks = kept.starts if kept and not len(kept.pairs) else _marks(launch, "k", "v", named["initial"], None)
        if x.g is not None:
            states = descriptors.matrices(launch.per_chunk(named["K"], named["V"]), named["K"])
            named["shares"] = launch.per_chunk(shares.SIZE.value, dtype=torch.float32)
        dq = _sweep(launch, "dq", launch.per_token(by_key, x.q.dtype), named["initial"], marks, states)

        d_initial = None if x.state is None else x.state.new_empty(x.state.shape)
        d_marks = _marks(launch, "q", "dO", d_final, d_initial)
        dk = _sweep(launch, "dk", launch.per_token(by_key, x.q.dtype), d_final, d_marks, states)
        del states  # Their memory serves dv.
        dv = _sweep(launch, "dv", launch.per_token(x.v.shape, x.v.dtype), d_final, d_marks)
        if x.g is not None:
            dg = launch.per_token(x.g.shape, x.g.dtype)
            launch.run(shares.add_shares, named["shares"].shape[:2].numel(), {"num_warps": 1}, dg=dg)
        found = launch.to_key_heads("q", dq), launch.to_key_heads("k", dk), dv, dg, d_initial
        return [y for y in found if y is not None]


def _launcher(x: Inputs, settings: Settings) -> Launcher:
    launch = Launcher(x, settings)
    launch.named.update(table=None, fade=None, shares=None, SEGMENT=SEGMENT)
    launch.named["BLACKWELL"] = plan.gpu(x.q.device).tensor_memory
    if x.g is not None:
        launch.make_tables()
        launch.over_chunks(factors.factors, masks=None, Q=None, E=None, Kd=None)
    return launch


def _marks_shape(x: Inputs, settings: Settings) -> tuple[int, ...]:
    return x.v.shape[0] * x.v.shape[1] // SEGMENT, *state_shape(x, settings)[1:]


def _marks(launch: Launcher, y: str, z: str, outer: Tensor | None, last: Tensor | None) -> Tensor:
    named = launch.named
    marks = launch.x.v.new_empty(_marks_shape(launch.x, launch.settings), dtype=torch.float32)
    if last is not None or named["T"] > SEGMENT:
        block = segments.BLOCK.value
        launch.run(
            segments.native_boundaries,
            named["N"] * named["HV"] * named["K"] * named["V"] // block**2,
            {"num_warps": 4, "num_stages": 1},
            y=descriptors.tokens(named[y], block, named[f"{y}_stride"]),
            z=descriptors.tokens(named[z], block, named[f"{z}_stride"]),
            table=descriptors.vectors(named["table"]),
            fade=None if named["fade"] is None else descriptors.vectors(named["fade"].view(-1, block)),
            outer=outer,
            marks=marks,
            last=last,
            BACKWARDS=y == "q",
        )
    return marks


def _sweep(
    launch: Launcher, role: str, result: Tensor, outer: Tensor | None, marks: Tensor, states: Any = None
) -> Tensor:
    named, width = launch.named, result.shape[3]
    own = role[1] if role in ("dq", "dv") and named["shares"] is not None else None
    arguments: dict[str, Any] = {"own": None, "own_group": 1}
    for place, name in zip(("x", "y", "z", "own"), (*_ROLES[role], own), strict=True):
        if name:
            arguments[place] = _described(named, name)
            arguments[f"{place}_group"] = named["group"] if name in "qk" else 1
    sent = descriptors.tokens(result, width)
    launch.run(
        native_sweep,
        plan.slots(launch.x, launch.settings, SEGMENT) * named["HV"],
        {"num_warps": width // 16, "num_stages": 1, "maxnreg": 255},
        **arguments,
        result=sent,
        states=states,
        table=descriptors.vectors(named["table"]),
        outer=outer,
        marks=marks,
        INNER=named[_ROLES[role][0]].shape[3],
        WIDTH=width,
        ROWS=_ROWS,
        BY_ROW=named["V_FIRST"] != (role in ("dq", "dk")),
        BACKWARDS=role in ("dk", "dv"),
    )
    descriptors.deliver(sent, result)
    return result


def _described(named: dict[str, Any], name: str) -> Any:
    if (key := f"{name}_descriptor") not in named:
        named[key] = descriptors.tokens(named[name], named[name].shape[3], named[f"{name}_stride"])
    return named[key]
