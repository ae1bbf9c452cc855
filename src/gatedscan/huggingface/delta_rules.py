"""Stand-ins for transformers' Gated DeltaNet and KDA functions, whose keywords are fla's."""

from collections.abc import Callable
from typing import Any

from torch import Tensor

from gatedscan.huggingface.arguments import in_one_dtype, member_options
from gatedscan.ops import chunk, recurrent
from gatedscan.ops.common import Result


def _stand_in(member: Callable[..., Result]) -> Callable[..., Result]:
    # Past beta, transformers and fla order their arguments differently, so those are taken by name only.
    def call(query: Tensor, key: Tensor, value: Tensor, g: Tensor, beta: Tensor, **keywords: Any) -> Result:
        output, state = member(*in_one_dtype(query, key, value), beta=beta, **member_options(g, keywords))
        return output.to(query.dtype), state

    return call


chunk_gated_delta_rule = _stand_in(chunk.chunk_gated_delta_rule)
recurrent_gated_delta_rule = _stand_in(recurrent.fused_recurrent_gated_delta_rule)
chunk_kda = _stand_in(chunk.chunk_kda)
recurrent_kda = _stand_in(recurrent.fused_recurrent_kda)
