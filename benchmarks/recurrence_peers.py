"""What the gatedscan benchmarks share: the inputs, and one way to call us and our peers."""

import contextlib
import importlib
import importlib.metadata
import importlib.util
import os
from collections.abc import Callable, Sequence
from typing import Any
from unittest import mock

import torch
import torch.nn.functional as F
from torch import Tensor

MEMBERS = ("linear_attn", "simple_gla", "gla", "gated_delta_rule", "kda", "gdn2")
PEERS = {"fla": "fla-core", "flash_qla": "flash-qla"}
BACKEND = os.environ.get("BACKEND", "auto")  # ours
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
Tensors = dict[str, Tensor]

os.environ.setdefault("FLA_FLASH_QLA", "0")  # Or fla would hand its work to the other peer.


def installed(member: str) -> list[str]:
    """Us first, then the peers that have this member."""
    peers = [peer for peer in PEERS if importlib.util.find_spec(peer)]
    return ["gatedscan", *(peer for peer in peers if peer == "fla" or member == "gated_delta_rule")]


def setting() -> dict[str, str]:
    packages = ["torch", "triton", *(PEERS[peer] for peer in installed("gated_delta_rule")[1:])]
    versions = {name: importlib.metadata.version(name) for name in packages}
    return {"gpu": torch.cuda.get_device_name(), "backend": BACKEND, **versions}


def operator(library: str, member: str, form: str = "chunk", **options: Any) -> Callable[..., Tensor]:
    module = importlib.import_module(f"fla.ops.{member}" if library == "fla" else library)
    function = getattr(module, f"{form}_{member}")
    options |= {"normalize": False} if member == "linear_attn" else {}
    options |= {"backend": BACKEND} if library == "gatedscan" else {}
    names = {"g": "gk"} if (form, member) == ("fused_recurrent", "gla") else {}
    return lambda **inputs: function(**{names.get(name, name): x for name, x in inputs.items()}, **options)[0]


def guard_lifted(library: str, member: str) -> contextlib.AbstractContextManager[Any]:
    """fla refuses SSD's backward on Hopper with Triton 3.4 to 3.7.0, where it may be wrong."""
    if (library, member) == ("fla", "simple_gla"):
        return mock.patch("fla.ops.common.chunk_o.TRITON_ABOVE_3_7_1", True)
    return contextlib.nullcontext()


def ordinary(member: str, batch: int, length: int, heads: int, size: int, values: int | None = None) -> Tensors:
    """bf16, with unit q and k, float32 gates of about -0.05 a token, and sigmoids of normal noise for the rest."""

    def noise(*channels: int) -> Tensor:
        return torch.randn(batch, length, heads, *channels, device=DEVICE)

    values = values or size
    inputs = {"q": F.normalize(noise(size), dim=-1), "k": F.normalize(noise(size), dim=-1), "v": noise(values)}
    if member == "gdn2":
        inputs |= {"b": noise(size).sigmoid(), "w": noise(values).sigmoid()}
    elif member in ("gated_delta_rule", "kda"):
        inputs["beta"] = noise().sigmoid()
    inputs = {name: x.bfloat16() for name, x in inputs.items()}
    if member != "linear_attn":
        inputs["g"] = F.logsigmoid(noise() if member in ("simple_gla", "gated_delta_rule") else noise(size)) / 16
    return inputs


def leaves(inputs: Tensors) -> Tensors:
    return {name: x.detach().requires_grad_() for name, x in inputs.items()}


def step(function: Callable[..., Tensor], inputs: Tensors, d_output: Tensor) -> Sequence[Tensor]:
    """The output, and each input's gradient."""
    output = function(**inputs)
    return output.detach(), *torch.autograd.grad(output, list(inputs.values()), d_output)


def refusal(error: Exception) -> str:
    """A peer that cannot run a case is reported, and the others go on."""
    return f"{type(error).__name__}: {str(error).splitlines()[0][:160]}"
