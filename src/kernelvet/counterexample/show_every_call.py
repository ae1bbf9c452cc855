"""Shows that a later call of the candidate's goes wrong. It needs only torch, and what the two models import.

    python show.py

It calls both models many times on the task's own input, with other values now and then at the same address. Then it
spoils what the kernels write in some calls, and sees whether a later call on equal values is harmed.
Exit status: 1 a later call is wrong by over 1%, 0 none is, 3 a first call is too, or something else went wrong.
Without a GPU, Triton's own interpreter runs the kernels.
"""

from typing import Any

import torch
from torch.utils._pytree import tree_map_only

from kernelvet.counterexample.show import DEVICE, HERE, load, returned, seed, settings
from kernelvet.counterexample.show_launches import Launches, spoil, tensors_of
from kernelvet.counterexample.show_task import differ, drawn, has_dropout, loaded, models_of, output_of


def nudged(tensor: Any) -> Any:
    tensor = tensor.clone()
    if tensor.is_floating_point() and tensor.numel():
        tensor[tuple(size * 5 // 7 for size in tensor.shape)] += 10 * tensor.abs().max()
    return tensor


def in_one_mode(kinds: list[Any]) -> list[Any]:
    models = models_of(kinds, 1)
    return [model.eval() for model in models] if has_dropout(models[0]) else models


def main() -> int:
    launches = Launches()
    reference, model = in_one_mode(loaded())
    first, other, last = drawn(), drawn(), drawn()
    changed = tree_map_only(torch.Tensor, nudged, first)
    held = tree_map_only(torch.Tensor, lambda tensor: tensor.to(DEVICE, copy=True), first)
    calls = [*[first] * 3, other, first, changed, *[first] * (200 if DEVICE == "cuda" else 24), changed, other, first]
    for number, values in enumerate([*calls, *[last] * 4], start=1):
        for tensor, value in zip(tensors_of(held), tensors_of(values)):
            tensor.copy_(value)
        own = output_of(reference, values, 1)
        launches.on_write = spoil if 0 < number - len(calls) < 4 else None
        seed(1)
        with torch.no_grad():
            got = {key: tensor.cpu() for key, tensor in returned(model(*held)).items()}
        if not launches.on_write and differ(got, own, quiet=True):
            print(f"call {number} is wrong" + ", after three on equal values were spoiled" * (values is last))
            kinds = [type(reference), load(HERE / "candidate.py", settings["entry"])]
            own, got = (output_of(afresh, values, 1) for afresh in in_one_mode(kinds))
            if differ(got, own, quiet=True):
                print("so is a first call on those values")
                return 3
            return 1
    print(f"all {len(calls) + 1} calls are right")
    return 0
