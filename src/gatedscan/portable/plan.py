"""Sizes for every launch, by rule: nothing is tuned at run time.

The chunk's size, and with it the order of every sum, depends on the dtype and K, never on the batch or the lengths.
"""

import functools
from typing import Any, NamedTuple

import torch

from gatedscan.call import Inputs, Settings, state_shape

_SMALLEST = 16  # of a side of tl.dot
# 16-bit tiles narrower than this take another swizzle in shared memory. Where a kernel mixes swizzles, ptxas 12.8 may
# build a wgmma descriptor from a register that it never wrote. So none mixes them, and the tests read the machine code.
_WGMMA_WIDTH = 64
_WIDE_MEMORY = 160 << 10
_WORTH_PARTS = 2**27  # elements of all the chunks' states. Below it, launching the parts would take as long as they do.
_CHUNKS_FOR_PARTS = 32  # in the mean sequence. With fewer, the states between the parts would take much of the saving.


class Gpu(NamedTuple):
    shared_bytes: int
    multiprocessors: int
    major: int  # of the compute capability

    @property
    def tensor_memory(self) -> bool:
        """Blackwell's accumulators live there, in 512 columns."""
        return self.major in (10, 11)


Config = dict[str, int]


@functools.cache
def gpu(device: torch.device) -> Gpu:
    found: Any = torch.cuda.get_device_properties(device)
    return Gpu(found.shared_memory_per_block_optin, found.multi_processor_count, found.major)


def padded(size: int) -> int:
    return max(_SMALLEST, 1 << (int(size) - 1).bit_length())


def chunk_size(x: Inputs) -> int:
    """float32 takes shorter chunks, as each of its operands is held twice, high and low."""
    if x.q.dtype == torch.float32:
        return 32 if x.q.shape[3] <= 128 else 16
    return 64


def matrices_shape(x: Inputs, settings: Settings) -> tuple[int, int, int, int, int]:
    """[slots, HV, planes, C, C]. The planes are A and, in a delta rule, T or its two halves."""
    size, planes = chunk_size(x), 1 if x.b is None else 2 if x.q.dtype == torch.float32 else 3
    return slots(x, settings, size), x.v.shape[2], planes, size, size


def slots(x: Inputs, settings: Settings, size: int) -> int:
    batch, length = x.v.shape[:2]
    if settings.cu_seqlens is None:
        return batch * ((length + size - 1) // size)
    return length // size + state_shape(x, settings)[0]


def starts_shape(x: Inputs, settings: Settings) -> tuple[int, ...]:
    """Of the first states of each sequence's parts, which the backward pass takes one at a time to hold fewer states.

    There are none if it takes them whole. A delta rule with a decay for each channel does: in parts, its factors and
    its gradients would be needed at once, and they are larger than the saving. So does GDN where the two passes may
    have different scans, or its bits would depend on the size of the batch.
    """
    sequences, heads, rows, columns = shape = state_shape(x, settings)
    chunks = slots(x, settings, chunk_size(x))
    large = chunks * heads * rows * columns >= _WORTH_PARTS and chunks >= _CHUNKS_FOR_PARTS * sequences
    if large and x.b is not None:
        large = not x.decays_by_channel and not (settings.backend == "auto" and gpu(x.q.device).tensor_memory)
    return 2 * state_halves(x) if large else 0, *shape


def state_halves(x: Inputs) -> int:
    """Where a state decays and is never erased, weak decay leaves dg nearly all S . dS, which 16 bits would blur."""
    return 2 if x.g is not None and x.b is None and x.q.dtype != torch.float32 else 1


def chunk_config(kernel: str, x: Inputs) -> Config:
    """For the kernels that take one chunk a program."""
    block, stages = _WGMMA_WIDTH, 2
    if x.q.dtype == torch.float32:
        block, stages = 32, 1
    elif kernel == "channel_gradients":  # Short of registers, and more so with dL and de.
        block, stages = (_WGMMA_WIDTH, 1) if x.b is None else (32, 2)
    return {"BK": block, "BV": block, "num_warps": 4, "num_stages": stages}


def _whole_key(x: Inputs) -> int:
    return max(padded(x.q.shape[3]), _SMALLEST if x.q.dtype == torch.float32 else _WGMMA_WIDTH)


def scan_config(kernel: str, x: Inputs, settings: Settings) -> Config:
    """A warp group takes 64 value channels. Two share a program, and its loads, if that still fills the GPU."""
    device, keys, values = gpu(x.q.device), _whole_key(x), x.v.shape[3]
    sequences, heads = state_shape(x, settings)[:2]
    block = min(padded(values), 32 if x.q.dtype == torch.float32 or keys > 128 else 64)
    fills = 2 * sequences * heads * values // 128 > device.multiprocessors
    if block == 64 and values % 128 == 0 and fills and device.shared_bytes >= _WIDE_MEMORY and not device.tensor_memory:
        block = 128
    # Pipelined for tensor memory by Triton 3.6, these loops read an accumulator without waiting for its product.
    deep = () if x.q.dtype == torch.float32 or device.tensor_memory else (3, 2)
    stages = next((n for n in deep if _scan_bytes(kernel, x, block, n) <= device.shared_bytes), 1)
    config = {"BK": keys, "BV": block, "STAGES": stages, "num_warps": 8 if block == 128 else 4, "num_stages": 1}
    if kernel == "scan" and x.b is not None and not x.decays_by_channel:
        # A part starts from the forward build's state, so the backward's must round alike. LLVM would fuse them apart.
        config["enable_fp_fusion"] = False
    return config


def _scan_bytes(kernel: str, x: Inputs, block: int, stages: int) -> int:
    """A bound on shared memory. What feeds a product directly is held for each stage, and the rest for one fewer."""
    size, erase = chunk_size(x), x.b is not None
    direct = (3 if erase and x.decays_by_channel else 2) * _whole_key(x) + (3 if erase else 1) * size
    indirect = 0
    if kernel == "reverse_scan" or not erase:
        direct += block
    else:
        indirect = block if x.w is None else block * (1 + x.w.element_size() // 2)
    return 2 * size * (stages * direct + (stages - 1) * indirect + 2 * block) + 2048 * stages


def recurrent_config(x: Inputs) -> Config:
    """As few warps as have the registers, since the sums over K cost more across warps."""
    keys, values = padded(x.q.shape[3]), min(padded(x.v.shape[3]), 32)
    return {"BK": keys, "BV": values, "num_warps": max(keys * values // 4096, 1), "num_stages": 1}


def heads_config(x: Inputs) -> Config:
    keys = padded(x.q.shape[3])
    return {"BK": keys, "ROWS": 2048 // keys, "num_warps": 4, "num_stages": 1}
