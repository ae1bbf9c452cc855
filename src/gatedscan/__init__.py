"""The gated linear recurrence family, under flash-linear-attention's names."""

from gatedscan.dispatch import last_backend
from gatedscan.huggingface.patch import patch_transformers
from gatedscan.ops.chunk import (
    chunk_gated_delta_rule,
    chunk_gdn2,
    chunk_gla,
    chunk_kda,
    chunk_linear_attn,
    chunk_simple_gla,
)
from gatedscan.ops.recurrent import (
    fused_recurrent_gated_delta_rule,
    fused_recurrent_gdn2,
    fused_recurrent_gla,
    fused_recurrent_kda,
    fused_recurrent_linear_attn,
    fused_recurrent_simple_gla,
)

__all__ = [
    "chunk_gated_delta_rule",
    "chunk_gdn2",
    "chunk_gla",
    "chunk_kda",
    "chunk_linear_attn",
    "chunk_simple_gla",
    "fused_recurrent_gated_delta_rule",
    "fused_recurrent_gdn2",
    "fused_recurrent_gla",
    "fused_recurrent_kda",
    "fused_recurrent_linear_attn",
    "fused_recurrent_simple_gla",
    "last_backend",
    "patch_transformers",
]
