"""Gives each kernel its arguments by name."""

import contextlib
import math
import operator
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from gatedscan.call import Inputs, Settings, state_shape
from gatedscan.portable import builds, plan
from gatedscan.portable.kernels import factors
from gatedscan.portable.kernels.heads import to_key_heads
from gatedscan.portable.kernels.margins import clear_margins

_MAX_STRIDE = 2**24  # Offsets within a chunk are 32-bit.
_MAX_PROGRAMS = 2**31 - 1
_WORTH_A_STREAM = 2**17  # tokens times heads. Below it, the host sets the pace.
_WORTH_MARGINS = 2**24  # elements of a result. Below it, zeros for the whole take less time than a launch.
_OPTIONS = ("num_warps", "num_stages", "maxnreg", "enable_fp_fusion")


def _by_token(x: Tensor) -> tuple[Tensor, int]:
    """x, or a copy, in which each token's heads lie together and tokens are evenly spaced; and that spacing."""
    batch, length, heads, size = x.shape
    if not x.is_contiguous():
        stride = x.stride(1 if length > 1 else 0)
        together = (size == 1 or x.stride(3) == 1) and (heads == 1 or x.stride(2) == size)
        if together and (batch == 1 or x.stride(0) == length * stride) and stride <= _MAX_STRIDE:
            return x, stride
    return x.contiguous(), heads * size


def dense(x: Tensor | None) -> Tensor | None:
    return None if x is None else x.contiguous()


class Launcher:
    """Holds every argument that a kernel of one call may name."""

    def __init__(self, x: Inputs, settings: Settings) -> None:
        self.x, self.settings = x, settings
        self.matrices_shape = plan.matrices_shape(x, settings)
        _, heads, planes, size, _ = self.matrices_shape
        unit = 2 * math.frexp(settings.scale)[0] or 1.0
        self.named: dict[str, Any] = {
            "g": dense(x.g),
            "b": dense(x.b),
            "w": dense(x.w),
            "initial": dense(x.state),
            "offsets": dense(settings.cu_seqlens),
            "scale": settings.scale,
            "unit": unit,
            "power": settings.scale / unit,
            "T": x.q.shape[1],
            "N": state_shape(x, settings)[0],
            "H": x.q.shape[2],
            "HV": heads,
            "group": heads // x.q.shape[2],
            "K": x.q.shape[3],
            "V": x.v.shape[3],
            "C": size,
            "LEVELS": size.bit_length() - 1,
            "PLANES": planes,
            "HALVES": plan.state_halves(x),
            "CHANNEL_G": x.decays_by_channel,
            "CHANNEL_B": x.w is not None,
            "ERASE": x.b is not None,
            "L2NORM": settings.l2norm,
            "V_FIRST": settings.v_first,
        }
        for name in "qkv":
            self.give(name, getattr(x, name))

    def give(self, name: str, x: Tensor) -> None:
        self.named[name], self.named[f"{name}_stride"] = _by_token(x)

    def per_token(self, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        """Room for a result. Packed sequences may leave tokens out, which no kernel writes."""
        result = self.x.q.new_empty(shape, dtype=dtype)
        if self.settings.cu_seqlens is None:
            return result
        if result.numel() < _WORTH_MARGINS:
            return result.zero_()
        config, programs = {"BLOCK": 4096, "num_warps": 8}, 4 * plan.gpu(result.device).multiprocessors
        self.run(clear_margins, programs, config, result=result, width=result.stride(1))
        return result

    def per_chunk(self, *shape: int, dtype: torch.dtype | None = None) -> Tensor:
        return self.x.q.new_empty(*self.matrices_shape[:2], *shape, dtype=dtype)

    def results(self) -> tuple[Tensor, Tensor | None]:
        """Room for the output, and for the final state if it is wanted."""
        x, settings = self.x, self.settings
        final = x.v.new_empty(state_shape(x, settings), dtype=torch.float32) if settings.final_state else None
        return self.per_token(x.v.shape, x.v.dtype), final

    def make_tables(self) -> None:
        """Room for what `factors` says of each chunk."""
        self.named["table"] = self.per_chunk(factors.ROWS.value, self.named["C"], dtype=torch.float32)
        self.named["fade"] = None if self.x.g is None else self.per_chunk(self.named["K"], dtype=torch.float32)

    def to_key_heads(self, name: str, parts: Tensor) -> Tensor:
        """The gradient of q or k, from each value head's gradient of the normalised vector."""
        x = self.x
        if self.named["group"] == 1 and not self.settings.l2norm:
            return parts
        gradient, config, vectors = x.q.new_empty(x.q.shape), plan.heads_config(x), x.q.shape[:3].numel()
        self.give("x", getattr(x, name))
        own = {"parts": parts, "gradient": gradient, "L2NORM": self.settings.l2norm}
        self.run(to_key_heads, -(-vectors // config["ROWS"]), config, vectors=vectors, **own)
        return gradient

    @contextlib.contextmanager
    def meanwhile(self, scan: Callable[[], None]) -> Iterator[None]:
        """Runs a scan on another stream, beside whatever the body launches."""
        v = self.x.v
        if not v.is_cuda or v.shape[:3].numel() < _WORTH_A_STREAM:
            scan()
            yield
            return
        own, other = torch.cuda.current_stream(v.device), torch.cuda.Stream(v.device)
        other.wait_stream(own)
        try:
            with torch.cuda.stream(other):
                scan()
            yield
        finally:
            own.wait_stream(other)

    def over_chunks(self, kernel: Any, **arguments: Any) -> None:
        """Over those of one part, if it is given their states."""
        slots, heads = arguments["states"].shape[:2] if "states" in arguments else self.matrices_shape[:2]
        self.run(kernel, slots * heads, plan.chunk_config(kernel.__name__, self.x), **arguments)

    def over_states(self, kernel: Any, config: plan.Config | None = None, **arguments: Any) -> None:
        config = config or plan.scan_config(kernel.__name__, self.x, self.settings)
        blocks = -(-self.named["V"] // config["BV"])
        self.run(kernel, self.named["N"] * self.named["HV"] * blocks, config, **arguments)

    def run(self, kernel: Any, programs: int, config: plan.Config, **arguments: Any) -> None:
        if programs > _MAX_PROGRAMS:
            raise ValueError(f"q has too many sequences and heads for one call ({programs:,} blocks); split the batch")
        if programs:
            known = {**self.named, **config, **arguments}
            values = operator.itemgetter(*kernel.arg_names)(known)
            options = {name: config[name] for name in _OPTIONS if name in config}
            with torch.cuda.device_of(self.x.q):
                builds.start(kernel, programs, values, options, self.x.q.device)
