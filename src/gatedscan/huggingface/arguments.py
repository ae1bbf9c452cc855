"""What both kinds of layer need: one dtype, the ends of packed documents, and no keywords meant for other layers."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

# A model hands every keyword of its forward() to every layer. These do not concern the recurrence.
_FOR_OTHER_LAYERS = frozenset(
    {
        "cache_position",
        "cu_seq_lens_k",
        "is_causal",
        "labels",
        "logits_to_keep",
        "max_length_k",
        "max_length_q",
        "mm_token_type_ids",
        "num_items_in_batch",
        "output_attentions",
        "output_hidden_states",
        "output_router_logits",
        "position_embeddings",
        "position_ids",
        "return_dict",
        "shift_labels",
        "token_type_ids",
        "use_cache",
    }
)


def in_one_dtype(q: Tensor, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    dtype = torch.promote_types(torch.promote_types(q.dtype, k.dtype), v.dtype)
    return q.to(dtype), k.to(dtype), v.to(dtype)


def member_options(g: Tensor, keywords: dict[str, Any]) -> dict[str, Any]:
    """The decay and the keywords, for a member. It obeys, refuses or warns of each one that is not known here."""
    options = {name: value for name, value in keywords.items() if value is not None and name not in _FOR_OTHER_LAYERS}
    if "cu_seq_lens_q" in options:  # Only the Gated DeltaNet layers rename it themselves.
        options.setdefault("cu_seqlens", options.pop("cu_seq_lens_q"))
    if "seq_idx" in options:
        if options.get("use_gate_in_kernel"):
            raise NotImplementedError("gatedscan does not support seq_idx with use_gate_in_kernel: pass cu_seq_lens_q")
        g = _reset_between_documents(g, options.pop("seq_idx"))
    return {"g": g, **options}


def _reset_between_documents(g: Tensor, seq_idx: Tensor) -> Tensor:
    """A decay to nothing at each later document's first token. Unlike offsets, it needs no read from a GPU."""
    if seq_idx.shape != g.shape[:2]:
        raise ValueError(f"seq_idx has shape {list(seq_idx.shape)}; it must be [B, T] = {list(g.shape[:2])}")
    starts = F.pad(seq_idx[:, 1:] != seq_idx[:, :-1], (1, 0))[:, : g.shape[1]]
    return g.masked_fill(starts[..., None] if g.dim() == 3 else starts[..., None, None], -torch.inf)
