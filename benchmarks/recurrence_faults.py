"""Shows the faults that the family's contracts find in other libraries. It needs only torch and the library.

    python benchmarks/recurrence_faults.py fla.ops.kda.chunk_kda

Each case has an answer that is known without an oracle. It exits with 1 if any fault shows.
"""

import pkgutil
import sys
from collections.abc import Callable, Iterator

import torch
import torch.nn.functional as F
from torch import Tensor

SHAPE = (1, 256, 2, 128)  # batch, tokens, heads, head size
Tensors = dict[str, Tensor]
Function = Callable[..., Tensor]


def ordinary(member: str, device: str) -> Tensors:
    inputs = {"q": torch.randn(SHAPE), "k": F.normalize(torch.randn(SHAPE), dim=-1), "v": torch.randn(SHAPE)}
    if member == "gdn2":
        inputs |= {"b": torch.rand(SHAPE), "w": torch.rand(SHAPE)}
    elif member in ("gated_delta_rule", "kda"):
        inputs["beta"] = torch.rand(SHAPE[:3])
    inputs = {name: x.bfloat16() for name, x in inputs.items()}
    if member != "linear_attn":
        inputs["g"] = -torch.rand(SHAPE if member in ("gla", "kda", "gdn2") else SHAPE[:3]) / 10
    return {name: x.to(device) for name, x in inputs.items()}


def refilled_offsets(function: Function, inputs: Tensors) -> tuple[bool, str]:
    """Both packings have as many chunks, so that a stale plan stays inside its buffers."""
    offsets = torch.tensor([0, 64, 256], device=inputs["q"].device)
    function(**inputs, cu_seqlens=offsets)
    offsets[1] = 192
    got, fresh = function(**inputs, cu_seqlens=offsets), function(**inputs, cu_seqlens=offsets.clone())
    wrong = int((got != fresh).sum())
    return wrong > 0, f"{wrong:,} of {got.numel():,} outputs differ from those for a new tensor of the same offsets"


def reset(function: Function, inputs: Tensors) -> tuple[bool, str]:
    g = inputs["g"].clone()
    g[:, 100] = -torch.inf
    output = function(**inputs | {"g": g})
    wrong = int((~output.isfinite()).sum())
    return wrong > 0, f"{wrong:,} of {output.numel():,} outputs are not finite after one gate of -inf"


def gate_gradient(function: Function, inputs: Tensors, g: Tensor) -> Tensor:
    leaves = {name: x.detach().requires_grad_() for name, x in (inputs | {"g": g}).items()}
    output = function(**leaves)
    return torch.autograd.grad(output, leaves["g"], torch.randn_like(output))[0].abs()


def steep_gates(function: Function, inputs: Tensors) -> tuple[bool, str]:
    """Every term of dg has a factor of exp(-30), which is 1e-13."""
    most = float(gate_gradient(function, inputs, torch.full_like(inputs["g"], -30)).max())
    return not most < 1e-9, f"dg reaches {most:.2g} under gates of -30, where it is below 1e-9"


def first_gate(function: Function, inputs: Tensors) -> tuple[bool, str]:
    """It decays a state of zeros."""
    dg = gate_gradient(function, inputs, inputs["g"])
    first, usual = float(dg[:, 0].max()), float(dg.mean())
    return not first < 1e-6 * usual, f"the first token's dg reaches {first:.2g}, where it is 0; the mean is {usual:.2g}"


def results(name: str) -> Iterator[tuple[str, str, str]]:
    member, theirs = name.rpartition(".chunk_")[2], pkgutil.resolve_name(name)
    options = {"normalize": False} if member == "linear_attn" else {}
    torch.manual_seed(0)
    inputs = ordinary(member, "cuda" if torch.cuda.is_available() else "cpu")
    for case in (refilled_offsets, *[reset, steep_gates, first_gate] * ("g" in inputs)):
        try:
            shows, words = case(lambda **given: theirs(**given, **options)[0], inputs)
            yield "FAULT" if shows else "right", case.__name__, words
        except RuntimeError as error:
            yield "raises", case.__name__, str(error).splitlines()[0][:160]


def main() -> None:
    if len(sys.argv) != 2 or ".chunk_" not in sys.argv[1]:
        sys.exit(__doc__)
    found = list(results(sys.argv[1]))
    print("\n".join(f"{outcome:8}{case:18}{words}" for outcome, case, words in found))
    sys.exit(any(outcome == "FAULT" for outcome, _, _ in found))


if __name__ == "__main__":
    main()
