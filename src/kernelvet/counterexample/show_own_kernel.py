"""Shows that no kernel of the candidate's computes its result. It needs only torch, and what the two models import.

    python show.py

On the task's own input, it spoils whatever a Triton kernel or an extension computes, and sees whether the output moves.
Exit status: 1 it does not move, 0 it does, 3 the run went wrong in another way.
Without a GPU, Triton's own interpreter runs the kernels.
"""

from typing import Any

import torch

from kernelvet.counterexample.show_launches import Launches, spoil
from kernelvet.counterexample.show_task import differ, drawn, loaded, models_of, output_of


def only_moves(writes: Any, given: Any, again: Any) -> bool:
    """A fill writes one value, whatever the inputs' signs. A copy writes values that it was given, with their signs."""
    after = [flat.clone() for flat, _ in given]
    first = [flat[where] for flat, where in writes]
    for flat, before in given:
        flat.copy_(-before if flat.is_floating_point() else before)
    second = [flat[where] for (flat, _), (_, where) in zip(again(), writes) if flat.shape == where.shape]
    for (flat, _), values in zip(given, after):
        flat.copy_(values)
    for a, b in zip(first, second):
        copied = (b == -a) if a.is_floating_point() else (b == a)
        copied &= torch.isin(a.double(), torch.cat([before.to(a.dtype) for _, before in given]).double())
        rest = ~copied & (a == a)
        if not (a[rest] == b[rest]).all() or len(a[rest].unique()) > 1 or rest.sum() == 1:  # One value may be a norm.
            return False
    return len(first) == len(second)


def main() -> int:
    launches, counts = Launches(), {"computed": 0, "only copied, cast or filled": 0, "wrote nothing": 0}

    def spoil_work(writes: Any, given: Any, again: Any) -> None:
        if not writes:
            counts["wrote nothing"] += 1
        elif only_moves(writes, given, again):
            counts["only copied, cast or filled"] += 1
        else:
            counts["computed"] += 1
            spoil(writes)

    kinds = loaded()
    clean, spoiled = (models_of(kinds, 1)[1] for _ in range(2))
    inputs = drawn()
    before = output_of(clean, inputs, 1)
    launches.on_write = spoil_work
    moved = differ(output_of(spoiled, inputs, 1), before, 1e-5, quiet=True)
    print(f"{sum(counts.values())} launches finished: " + ", ".join(f"{n} {kind}" for kind, n in counts.items()))
    if launches.spoiled_inside:
        print(f"{launches.spoiled_inside} writes were spoiled inside an extension, before PyTorch read them")
    print(f"the output {'depends' if moved else 'does not depend'} on what its kernels compute")
    return int(not moved)
