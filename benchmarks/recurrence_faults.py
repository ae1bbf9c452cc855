"""Shows the faults that the family's contracts find in other libraries. It needs only torch and the library.

    python benchmarks/recurrence_faults.py fla.ops.kda.chunk_kda

Each case has an answer that is known without an oracle. It exits with 1 if any fault shows, or a call raises.
"""

import pkgutil
import sys
from collections.abc import Callable, Iterator

import torch
import torch.nn.functional as F
from torch import Tensor

SHAPE = (1, 256, 2, 128)  # batch, tokens, heads, head size
COPIES = 2**14  # of each of two sequences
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


def wide_scores(function: Function, inputs: Tensors) -> tuple[bool, str]:
    """Each q . k is 100,000, which float16 cannot hold, and 9,000 once it is scaled. The outputs are small."""
    halves = {name: x if name == "g" else x.half() for name, x in inputs.items()}
    k = torch.full_like(halves["k"], SHAPE[3] ** -0.5)
    output = function(**halves | {"q": 9000 * k.sign(), "k": k, "v": halves["v"] * 2**-10})
    wrong = int((~output.isfinite()).sum())
    return wrong > 0, f"{wrong:,} of {output.numel():,} float16 outputs are not finite"


def same_outputs(got: Tensor, expected: Tensor) -> tuple[bool, str]:
    error = float((got - expected).float().norm() / expected.float().norm())
    return not error < 0.02, f"the outputs are {error:.2g} of their size from the plain call's"


def five_heads(function: Function, inputs: Tensors) -> tuple[bool, str]:
    """Heads are independent."""
    which = [0, 1, 0, 1, 0]
    return same_outputs(
        function(**{name: x[:, :, which] for name, x in inputs.items()}), function(**inputs)[:, :, which]
    )


def many_sequences(function: Function, inputs: Tensors) -> tuple[bool, str]:
    """65,536 heads in all, which is one more than a grid's second axis can hold."""
    few = {name: x[0, :2, None].contiguous() for name, x in inputs.items()}
    many = {name: x.repeat_interleave(COPIES, 0) for name, x in few.items()}
    return same_outputs(function(**many)[::COPIES], function(**few))


def unaligned(function: Function, inputs: Tensors) -> tuple[bool, str]:
    """Contiguous views that start one element into a buffer. A driver error ends CUDA, so this case comes last."""
    views = {name: F.pad(x.flatten(), (1, 0))[1:].view(x.shape) for name, x in inputs.items()}
    return same_outputs(function(**inputs), function(**views))


def results(name: str) -> Iterator[tuple[str, str, str]]:
    member, theirs = name.rpartition(".chunk_")[2], pkgutil.resolve_name(name)
    options = {"normalize": False} if member == "linear_attn" else {}
    torch.manual_seed(0)
    inputs = ordinary(member, "cuda" if torch.cuda.is_available() else "cpu")
    of_gates = [reset, steep_gates, first_gate] * ("g" in inputs)
    for case in (refilled_offsets, *of_gates, wide_scores, five_heads, many_sequences, unaligned):
        try:
            shows, words = case(lambda **given: theirs(**given, **options)[0], inputs)
            yield "FAULT" if shows else "right", case.__name__, words
        except Exception as error:
            yield "raises", case.__name__, (str(error) or repr(error)).splitlines()[0][:160]


def main() -> None:
    if len(sys.argv) != 2 or ".chunk_" not in sys.argv[1]:
        sys.exit(__doc__)
    outcomes = set()
    for outcome, case, words in results(sys.argv[1]):
        print(f"{outcome:8}{case:18}{words}", flush=True)
        outcomes.add(outcome)
    sys.exit(outcomes != {"right"})


if __name__ == "__main__":
    main()
