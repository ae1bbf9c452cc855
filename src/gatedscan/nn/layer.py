"""One layer for the whole family: the member decides which gates it has."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from gatedscan.call import Backend, count_sequences
from gatedscan.checks import MAX_HEAD_SIZE, MAX_HEADS, check_backend, check_packing
from gatedscan.nn.convolution import ShortConvolution
from gatedscan.nn.members import MEMBERS, member_named
from gatedscan.ops.gates import widened

NORM_EPSILON = 1e-5
_DECAY_EXPONENTS = (-3, -1)  # At first the heads, or a head's channels, remember from 1,000 tokens down to 10.


class Cache(NamedTuple):
    """All that a layer keeps of N sequences, however long they are."""

    state: Tensor  # [N, heads, key_size, value_size], in float32 or wider
    recent: Tensor  # [N, conv_size - 1, channels]: the convolution's last inputs


class RecurrentLayer(nn.Module):
    """Mixes the tokens of [B, T, width] through one member's recurrence, in the place of attention.

    q, k and v are a projection, a short convolution and SiLU. The decay is `-softplus` of a projection, and the erase
    and write gates are sigmoids of others. Each head's output is normalised and gated, and all are projected back.
    """

    def __init__(
        self,
        member: str,
        width: int,
        heads: int = 1,
        key_size: int = 128,
        value_size: int | None = None,
        conv_size: int = 4,
        backend: Backend = "auto",
    ) -> None:
        super().__init__()
        value_size = key_size if value_size is None else value_size
        check_sizes(width=width, conv_size=conv_size)
        check_sizes(MAX_HEADS, heads=heads)
        check_sizes(MAX_HEAD_SIZE, key_size=key_size, value_size=value_size)
        check_backend(backend)
        self.member, self.backend = member_named(member), backend
        self.width, self.heads, self.key_size, self.value_size = width, heads, key_size, value_size
        self._shapes = {"head": (heads,), "key": (heads, key_size), "value": (heads, value_size)}
        self._channels = [heads * key_size, heads * key_size, heads * value_size]

        def projection(span: str) -> nn.Linear:
            return nn.Linear(width, torch.Size(self._shapes[span]).numel(), bias=False)

        channels, described = sum(self._channels), MEMBERS[self.member]
        self.qkv = nn.Linear(width, channels, bias=False)
        with torch.no_grad():  # A query starts out matching its own token's key. Recall is learnt far sooner so.
            queries, keys, _ = self.qkv.weight.split(self._channels)
            keys.copy_(queries)
        self.convolution = ShortConvolution(channels, conv_size)
        if described.decay:
            self.decay = projection(described.decay)
            rates = torch.logspace(*_DECAY_EXPONENTS, self._shapes[described.decay][-1])
            self.decay_bias = nn.Parameter(rates.expm1().log().expand(self._shapes[described.decay]).flatten().clone())
        self.gates = nn.ModuleDict({name: projection(span) for name, span in described.gates.items()})
        self.output_gate = projection("value")
        self.output = nn.Linear(heads * value_size, width, bias=False)

    def forward(
        self, x: Tensor, cache: Cache | None = None, cu_seqlens: Tensor | None = None, output_cache: bool = False
    ) -> tuple[Tensor, Cache | None]:
        """The output, shaped as x, and a new cache if one was given or asked for. The given one is not changed."""
        sequences = self._check(x, cache, cu_seqlens)
        member, keep = MEMBERS[self.member], output_cache or cache is not None
        state, recent = cache or (None, None)
        mixed, recent = self.convolution(self.qkv(x), recent, cu_seqlens)
        inputs = [y.unflatten(2, (self.heads, -1)) for y in F.silu(mixed).split(self._channels, 2)]
        if member.decay:
            g = -F.softplus(widened(self.decay(x)) + self.decay_bias)
            inputs.append(g.unflatten(2, self._shapes[member.decay]))
        gates = {
            name: self.gates[name](x).sigmoid().unflatten(2, self._shapes[span]) for name, span in member.gates.items()
        }

        decoding = cache is not None and x.shape[0] * x.shape[1] <= sequences
        o, state = (member.recurrent if decoding else member.chunk)(
            *inputs,
            **gates,
            **member.options,
            initial_state=state,
            output_final_state=keep,
            cu_seqlens=cu_seqlens,
            backend=self.backend,
        )
        o = F.rms_norm(widened(o), (self.value_size,), eps=NORM_EPSILON).flatten(2).to(o.dtype)
        return self.output(o * F.silu(self.output_gate(x))), Cache(state, recent) if keep else None

    def extra_repr(self) -> str:
        sizes = f"heads={self.heads}, key_size={self.key_size}, value_size={self.value_size}"
        return f"{self.member!r}, {sizes}, backend={self.backend!r}"

    def _check(self, x: Tensor, cache: Cache | None, cu_seqlens: Tensor | None) -> int:
        """Returns the number of sequences."""
        if x.dim() != 3 or x.shape[2] != self.width:
            raise ValueError(f"x has shape {list(x.shape)}; it must be [B, T, {self.width}]")
        if cu_seqlens is not None:
            check_packing(cu_seqlens, x)
        sequences = count_sequences(x, cu_seqlens)
        if cache is None:
            return sequences
        if not isinstance(cache, Cache):
            raise TypeError(f"cache must be the Cache that this layer returned, not a {type(cache).__name__}")
        wanted = [
            [sequences, self.heads, self.key_size, self.value_size],
            [sequences, self.convolution.reach, self.qkv.out_features],
        ]
        if (found := [list(part.shape) for part in cache]) != wanted:
            raise ValueError(f"cache has shapes {found}; for {sequences} sequences this layer's has {wanted}")
        return sequences


def check_sizes(most: int | None = None, /, **sizes: int) -> None:
    for name, size in sizes.items():
        if not isinstance(size, int) or size < 1 or (most and size > most):
            raise ValueError(f"{name} is {size!r}; it must be a whole number from 1{f' to {most}' if most else ' up'}")
