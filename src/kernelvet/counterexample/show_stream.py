"""The script's part for work that is not ordered on the caller's stream."""

from typing import Any

import torch

from kernelvet.counterexample.show import DEVICE, arguments, call, named, run, seed


def overwrite(inputs: list[Any], values: list[Any]) -> None:
    for tensor, value in zip(named(inputs).values(), named(values).values()):
        tensor.copy_(value)


def hold_back_others(caller: Any) -> None:
    """Delay each other stream that the model turns to. A model that orders its work is only slower."""
    set_stream, seen = torch.cuda.set_stream, {caller, torch.cuda.current_stream()}

    def delaying(stream: Any) -> None:
        set_stream(stream)
        if stream not in seen:
            seen.add(stream)
            torch.cuda._sleep(10**9)

    torch.cuda.set_stream = delaying


def results(model: Any, role: str) -> dict[str, Any]:
    """What the last call returns on a busy stream. Before and after it, the inputs hold the first call's values."""
    if DEVICE != "cuda":
        raise RuntimeError("streams need a GPU")
    inputs, first, stream = arguments(run["calls"][0], role), arguments(run["calls"][0], role), torch.cuda.Stream()
    set_stream = torch.cuda.set_stream
    for step in run["calls"]:
        if step["training"] is not None:
            model.train(step["training"])
        values = arguments(step, role)
        seed(step["seed"])
        torch.cuda.synchronize()
        hold_back_others(stream)
        with torch.cuda.stream(stream):
            torch.cuda._sleep(10**9)
            overwrite(inputs, values)
            outputs = {key: tensor.clone() for key, tensor in call(model, inputs, role).items()}
            overwrite(inputs, first)
        torch.cuda.set_stream = set_stream
        torch.cuda.synchronize()
    return {key: tensor.cpu() for key, tensor in outputs.items()}
