"""Which calls the native kernels serve, and the sizes of their launches."""

import torch
import triton

from gatedscan.call import Inputs, Settings, state_shape
from gatedscan.portable import plan

TRITON = "3.6"  # Gluon changes from release to release.
_TORCH = "2.11"
_MAX_TOKENS = 2**30  # of a ragged descriptor
_MAX_CHUNKS = 2**21  # over all heads: TMA's coordinates are 32-bit, and a chunk has up to 576 of them in one table


def refusal(x: Inputs, settings: Settings) -> str | None:
    """What stands in the way, if anything does."""
    major, keys, values = plan.gpu(x.q.device).major, x.q.shape[3], x.v.shape[3]
    slots, heads = plan.matrices_shape(x, settings)[:2]
    if torch.version.hip:
        return "an NVIDIA GPU"
    if major not in (9, 10):
        return f"a GPU of compute capability 9 (Hopper) or 10 (Blackwell), not {major}"
    if not triton.__version__.startswith(f"{TRITON}."):
        return f"Triton {TRITON}, not {triton.__version__}; torch {_TORCH} comes with it"
    if x.q.dtype != torch.bfloat16:
        return f"q, k and v in bfloat16, not {x.q.dtype}"
    if keys != 128 or values not in (64, 128):
        return f"K = 128 and V = 64 or 128, not K = {keys} and V = {values}"
    if swept(x) and settings.l2norm:
        return "linear attention and SSD without the L2 norm"
    if x.b is not None and x.w is not None and x.b.dtype != torch.bfloat16:
        return f"b in bfloat16, not {x.b.dtype}"
    if x.q.shape[0] * x.q.shape[1] > _MAX_TOKENS or slots * heads > _MAX_CHUNKS:
        return f"at most {_MAX_TOKENS:,} tokens, and {_MAX_CHUNKS:,} chunks of 64 over all heads; split the batch"
    return None


def swept(x: Inputs) -> bool:
    """Linear attention and SSD take sweeps, and the other members stages."""
    return x.b is None and not x.decays_by_channel


def scan_block(x: Inputs, settings: Settings) -> int:
    """Value channels for a program of the scan: all of them, unless halves would still each get a multiprocessor."""
    sequences, heads = state_shape(x, settings)[:2]
    return x.v.shape[3] if swept(x) or 2 * sequences * heads > plan.gpu(x.q.device).multiprocessors else 64
