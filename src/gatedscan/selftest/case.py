"""One build of the native kernels, and seeded inputs that call for it."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from gatedscan.call import Inputs, Settings, state_shape
from gatedscan.native.plan import swept
from gatedscan.portable import plan

MEMBERS = ("linear_attn", "simple_gla", "gla", "gated_delta_rule", "kda", "gdn2")
SWEPT = MEMBERS[:2]
_KEYS = 128


class Call(NamedTuple):
    x: Inputs
    settings: Settings
    d_output: Tensor
    d_final: Tensor | None


class Case(NamedTuple):
    """Plain values, so that it can be sent to another process. A tensor is named by its dtype, or None if absent."""

    member: str
    values: int = 128
    scan_block: int = 128
    device: str = "cuda"
    g: str | None = "float32"
    b: str | None = "bfloat16"
    w: str | None = "bfloat16"
    state: str | None = "float32"
    cu_seqlens: str | None = "int32"
    d_final: bool = True
    l2norm: bool = False
    v_first: bool = False

    @classmethod
    def like(cls, x: Inputs, settings: Settings, d_final: bool, scan_block: int) -> "Case":
        if x.decays_by_channel:
            member = "gla" if x.b is None else "kda" if x.w is None else "gdn2"
        else:
            member = "gated_delta_rule" if x.b is not None else "linear_attn" if x.g is None else "simple_gla"
        g, b, w, state, cu_seqlens = (
            None if y is None else str(y.dtype).removeprefix("torch.") for y in (*x[3:], settings.cu_seqlens)
        )
        if not swept(x) and plan.starts_shape(x, settings)[0]:  # Parts hand states on, even if the caller has none.
            state, d_final = "float32", True
        options = (d_final, settings.l2norm, settings.v_first)
        return cls(member, x.v.shape[3], scan_block, str(x.q.device), g, b, w, state, cu_seqlens, *options)

    def call(self, lengths: list[int], heads: int, group: int) -> Call:
        """Unit q and k, and a memory of about twenty tokens. Unless they are packed, all take the first length."""
        generator = torch.Generator(self.device).manual_seed(0)
        tokens = (len(lengths), lengths[0]) if self.cu_seqlens is None else (1, sum(lengths))

        def normal(*shape: int) -> Tensor:
            return torch.randn(shape, generator=generator, device=self.device)

        def per_token(*channels: int) -> Tensor:
            return normal(*tokens, heads * group, *channels)

        q, k = (F.normalize(normal(*tokens, heads, _KEYS), dim=-1).bfloat16() for _ in range(2))
        x = Inputs(q, k, per_token(self.values).bfloat16())
        if self.member != "linear_attn":
            gates = per_token(_KEYS) if self.member in ("gla", "kda", "gdn2") else per_token()
            x = x._replace(g=_cast(F.logsigmoid(gates) / 16, self.g))
        if self.member == "gdn2":
            x = x._replace(b=_cast(per_token(_KEYS).sigmoid(), self.b))
            x = x._replace(w=_cast(per_token(self.values).sigmoid(), self.w))
        elif self.member in ("gated_delta_rule", "kda"):
            x = x._replace(b=_cast(per_token().sigmoid(), self.b))

        offsets = _cast(torch.tensor([0, *lengths], device=self.device).cumsum(0), self.cu_seqlens)
        settings = Settings(offsets, _KEYS**-0.5, self.l2norm, self.v_first)
        states = state_shape(x, settings)
        x = x._replace(state=_cast(normal(*states), self.state))
        return Call(x, settings, per_token(self.values).bfloat16(), normal(*states) if self.d_final else None)


def _cast(x: Tensor, dtype: str | None) -> Tensor | None:
    return None if dtype is None else x.to(getattr(torch, dtype))
