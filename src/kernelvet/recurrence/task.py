"""The gated linear recurrence as a KernelBench task. Its constants choose the member and the sizes.

    S = exp(g_t)[:, None] * S     u = w_t * v_t - S^T (b_t * k_t)     S = S + k_t u^T     o_t = S^T q_t / sqrt(K)

It is written a chunk at a time, because its steps and their dtypes tell the oracle what rounding is honest. Terms may
cancel within a chunk, and a product's operands may be rounded to the inputs' dtype, as tensor cores need. The state
keeps 32 bits, and sums of gates lose nothing.
"""

import itertools

import torch
import torch.nn.functional as F
from torch import Tensor, nn

MEMBER = "kda"
PACKED = False  # one batch entry, cut into sequences by cu_seqlens
NORMALISE = False  # the function divides q and k by their norms
STATEFUL = True  # it is given an initial state, and returns the final one
HEAD = torch.Size((128, 128))  # K and V. Bare numbers would be sizes, and be shrunk to pay for long sequences.
CHUNK = 64
_RESET = -1e4  # exp() of this is 0 in float64, so -inf means no more
_OUTPUT, _FINAL = "output[0]", "output[1]"

sequences = 2
group = 1  # value heads to a key head
heads = 2
length = 150


class Model(nn.Module):
    def forward(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        g: Tensor | None,
        beta: Tensor | None,
        b: Tensor | None,
        w: Tensor | None,
        initial_state: Tensor | None,
        cu_seqlens: Tensor | None,
    ) -> tuple[Tensor, ...]:
        wide = torch.promote_types(v.dtype, torch.float32)
        q, k = (x.to(wide) for x in (q, k))
        if NORMALISE:
            q, k = (x * (x.square().sum(-1, keepdim=True) + 1e-6).rsqrt() for x in (q, k))
        q, k = (x.repeat_interleave(v.shape[2] // x.shape[2], 2) for x in (q / q.shape[3] ** 0.5, k))
        g = v.new_zeros(v.shape[:3]) if g is None else g
        g = (g if g.dim() == 4 else g[..., None]).double().clamp(min=_RESET)
        if beta is not None:
            b = w = beta[..., None]
        tokens = (q, k, v, g) if b is None or w is None else (q, k, w * v, g, b * k)

        outputs, finals = [], []
        for own, span in _sequences(cu_seqlens):
            state = q.new_zeros(len(q), v.shape[2], *HEAD) if initial_state is None else initial_state[own].to(wide)
            for chunk in zip(*(x[:, span].transpose(1, 2).split(CHUNK, 2) for x in tokens)):
                if chunk[0].shape[2]:
                    output, state = _chunk(state, *chunk)
                    outputs.append(output)
            finals.append(state)
        output = torch.cat(outputs, 2).transpose(1, 2)
        return (output, torch.cat(finals)) if STATEFUL else (output,)

    def within_chunks(self, inputs: dict[str, Tensor], spoilt: dict[str, Tensor]) -> dict[str, Tensor]:
        """A non-finite result may fill its head's chunk of the output, or its state, or its sequence's gradients."""
        allowed = {name: torch.zeros_like(mask) for name, mask in spoilt.items()}
        if STATEFUL:
            allowed[_FINAL] |= spoilt[_FINAL].any((2, 3), keepdim=True)
        key_heads = inputs["q"].shape[2]
        for own, span in _sequences(inputs.get("cu_seqlens")):
            for may, does in zip(*(masks[_OUTPUT][:, span].split(CHUNK, 1) for masks in (allowed, spoilt))):
                may |= does.any((1, 3), keepdim=True)
            parts = {name: _by_key_head(name, mask, own, span, key_heads) for name, mask in spoilt.items()}
            hit = torch.stack([part.flatten(2).any(2) for part in parts.values()]).any(0)
            for name in spoilt.keys() - {_OUTPUT, _FINAL}:
                _by_key_head(name, allowed[name], own, span, key_heads)[hit] = True
        return allowed


def _sequences(cu_seqlens: Tensor | None) -> list[tuple[slice, slice]]:
    """Each sequence's states and tokens. Without packing, the whole batch goes at once."""
    if cu_seqlens is None:
        return [(slice(None), slice(None))]
    return [(slice(n, n + 1), slice(*ends)) for n, ends in enumerate(itertools.pairwise(cu_seqlens.tolist()))]


def _by_key_head(name: str, mask: Tensor, own: slice, span: slice, key_heads: int) -> Tensor:
    """A view of one sequence's part of a result: [batch, key head, ...]."""
    part = mask[own] if name in (_FINAL, "gradient of initial_state") else mask[:, span].transpose(1, 2)
    return part.unflatten(1, (key_heads, part.shape[1] // key_heads))


def _chunk(state: Tensor, q: Tensor, k: Tensor, u: Tensor, g: Tensor, e: Tensor | None = None) -> tuple[Tensor, Tensor]:
    """Tensors are [batch, head, token, channel]. u is w * v, and e is b * k."""
    dtype, wide, total = u.dtype, state.dtype, g.cumsum(2)
    index = torch.arange(g.shape[2], device=g.device)
    # The decay from the chunk's start to each token, from each token to its end, and from token j to token i.
    since, until = total.to(wide).exp(), (total[:, :, -1:] - total).to(wide).exp()
    between = (total[:, :, :, None] - total[:, :, None]).to(wide)
    between = between.masked_fill((index[:, None] < index)[..., None], 0).exp()
    readers = torch.stack([q] if e is None else [q, e], 4).to(dtype)
    if g.shape[3] == 1:
        pairs = ((readers.movedim(4, 0) @ k.to(dtype).mT) * between[..., 0]).to(dtype)
    else:
        pairs = ((k[:, :, None] * between).to(dtype) @ readers).movedim(4, 0)

    before = state.to(dtype)
    if e is not None:
        u = _causal(_inverse(pairs[1].to(wide), index).to(dtype), u - (e * since).to(dtype) @ before)
    output = (q * since).to(dtype) @ before + _causal(pairs[0].tril(), u)
    return output, since[:, :, -1, :, None] * state + (k * until).to(dtype).mT @ u


def _causal(triangle: Tensor, x: Tensor) -> Tensor:
    """Their product, in which the triangle's zeros carry no NaN or Inf back to an earlier token."""
    spoilt = (~x.isfinite()).cumsum(2) > 0
    return torch.where(spoilt, triangle @ x, triangle @ x.masked_fill(spoilt, 0))


def _inverse(pairs: Tensor, index: Tensor) -> Tensor:
    """(I + the part below the diagonal)^-1. Each step joins the diagonal blocks in twos."""
    inverse = (index[:, None] == index).to(pairs.dtype).expand(pairs.shape)
    for level in range((len(index) - 1).bit_length()):
        block = index >> level
        joining = (block[:, None] == block + 1) & (block % 2 == 0)
        inverse = inverse - inverse @ pairs.masked_fill(~joining, 0) @ inverse
    return inverse


def get_inputs() -> list[Tensor | None]:
    """Whatever is drawn, a delta rule's keys are of unit length, gates are at most 0, and offsets never fall."""
    dtype, delta_rule = torch.bfloat16, MEMBER in ("gated_delta_rule", "kda", "gdn2")
    keys, values = HEAD
    by_key, by_value = ((1 if PACKED else sequences, length, count) for count in (heads, heads * group))
    q, k, v = torch.randn(*by_key, keys), torch.randn(*by_key, keys), torch.randn(*by_value, values)
    if delta_rule and not NORMALISE:
        k = F.normalize(k.double(), dim=-1, eps=1e-300)
    g = beta = b = w = cu_seqlens = None
    if MEMBER != "linear_attn":  # Ordinary gates remember about twenty tokens.
        g = -torch.randn(*by_value, *[keys] * (MEMBER in ("gla", "kda", "gdn2"))).abs() / 16
    if MEMBER == "gdn2":
        b, w = (torch.randn(*by_value, size).sigmoid().to(dtype) for size in (keys, values))
    elif delta_rule:
        beta = torch.randn(by_value).sigmoid().to(dtype)
    state = torch.randn(sequences, heads * group, keys, values) if STATEFUL else None
    if PACKED:
        cuts = torch.randint(length + 1, (sequences - 1,)).sort().values
        cu_seqlens = F.pad(F.pad(cuts, (1, 0)), (0, 1), value=length)
    return [q.to(dtype), k.to(dtype), v.to(dtype), g, beta, b, w, state, cu_seqlens]
