"""The parts of the scripts that store no input, and take the task's own."""

import json
import sys
from typing import Any

import torch
from torch.utils._pytree import tree_map_only

from kernelvet.counterexample.show import (
    DEVICE,
    HERE,
    fault,
    load,
    mend_interpreter,
    returned,
    seed,
    settings,
    steer_autotuners,
)


def read_case() -> Any:
    verdict, code = json.loads((HERE / "verdict.json").read_bytes()), (HERE / "candidate.py").read_bytes()
    run = {"calls": [], "config": 0, "tune": False}
    return {"settings": verdict, "run": run, "fault": {"triton": b"triton" in code}}


def output_of(model: Any, inputs: Any, number: int) -> dict[str, Any]:
    seed(number)
    with torch.no_grad():
        outputs = returned(model(*tree_map_only(torch.Tensor, lambda tensor: tensor.to(DEVICE, copy=True), inputs)))
    return {key: tensor.cpu() for key, tensor in outputs.items()}


def differ(got: dict[str, Any], own: dict[str, Any], allowed: float = 1e-2, quiet: bool = False) -> bool:
    forms = [{key: (tuple(t.shape), t.dtype) for key, t in outputs.items()} for outputs in (got, own)]
    if forms[0] != forms[1]:
        print(f"got        {forms[0]}\nreference  {forms[1]}")
        return True
    wrong = 0
    for key in own:
        if quiet and torch.equal(got[key], own[key]):  # Comparing takes many times an output's memory.
            continue
        a, b = (torch.view_as_real(t).double() if t.is_complex() else t.double() for t in (got[key], own[key]))
        size = float(b.nan_to_num(0, 0, 0).square().mean().sqrt().nan_to_num(0))
        share = allowed if own[key].is_floating_point() or own[key].is_complex() else 0.0
        far = int((~torch.isclose(a, b, share, share * size, equal_nan=True)).sum())
        worst = float((a - b).abs().nan_to_num(0).max()) if b.numel() else 0.0
        if far or not quiet:
            print(f"{key}: {far} of {b.numel()} elements differ, by up to {worst:.3g}; root mean square {size:.3g}")
        wrong += far
    return wrong > 0


def loaded(timing: bool = False) -> list[Any]:
    """The reference's class, and the candidate's. Without `timing`, an autotuner takes its first config."""
    print(f"device     {DEVICE}", flush=True)
    if fault["triton"]:
        mend_interpreter()
        if not timing:
            steer_autotuners()
    return [load(HERE / "reference.py", "Model"), load(HERE / "candidate.py", settings["entry"])]


def drawn() -> Any:
    return sys.modules["stored_reference"].get_inputs()


def models_of(kinds: list[Any], number: int) -> list[Any]:
    models = []
    for kind in kinds:
        seed(number)
        args = list(getattr(sys.modules["stored_reference"], "get_init_inputs", list)() or [])
        paired = len(args) == 2 and isinstance(args[0], list | tuple) and isinstance(args[1], dict)
        model = kind(*args[0], **args[1]) if paired else kind(*args)
        models.append(model.to(DEVICE) if isinstance(model, torch.nn.Module) else model)
    modules = [model for model in models if isinstance(model, torch.nn.Module)]
    if len(modules) == 2:  # The constructors may draw the same weights in another order.
        theirs = {name: tensor.shape for name, tensor in modules[1].state_dict().items()}
        if theirs == {name: tensor.shape for name, tensor in modules[0].state_dict().items()}:
            modules[1].load_state_dict(modules[0].state_dict())
    return models


def has_dropout(model: Any) -> bool:
    return isinstance(model, torch.nn.Module) and any("Dropout" in type(part).__name__ for part in model.modules())
