"""Fitting a contract's names to one task's sizes and arguments."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterable

import torch

from kernelvet.contract import Contract, Limit
from kernelvet.errors import UsageError
from kernelvet.task.sizes import Sizer
from kernelvet.task.task import ARGUMENT, OWN, Task
from kernelvet.tensors import dtype_name

_COSTLIEST_INCLUDED = 2**28


def _known(kind: str, name: str, names: Iterable[str]) -> str:
    names = list(names)
    alike = [name] if name in names else [other for other in names if other.lower() == name.strip().lower()]
    if len(alike) != 1:
        raise UsageError(f"the contract names the {kind} {name!r}; the task has {', '.join(names) or 'none'}")
    return alike[0]


def bind(task: Task, contract: Contract) -> None:
    """From here on the task takes only what the contract allows."""
    if task.declared and contract.dtypes:
        raise UsageError(f"the contract names dtypes, but {task.name} declares its own")
    sizes = {**{knob: knob for knob in task.knobs}, **task.size_names()}
    limits = {}
    for name, given in contract.sizes.items():
        knob = sizes[_known("size", name, sizes)]
        if knob in limits:
            raise UsageError(f"the contract limits {knob} twice: dimensions of equal size vary together")
        limits[knob] = Limit(**given)
        if not limits[knob].allows(task.knobs[knob]):
            raise UsageError(f"the contract wants {name} to be {limits[knob]}, but the task's is {task.knobs[knob]}")
    arguments = task.argument_names or [task.argument_name(index) for index in range(8)]
    settings = [knob.removeprefix(ARGUMENT) for knob in task.settings(OWN)] if contract.fixed else []
    task.limits = {**task.limits, **limits}
    task.listed = [case for case in task.listed if all(limits[k].allows(v) for k, v in case if k in limits)]
    task.contract = dataclasses.replace(
        contract,
        ranges={_known("argument", name, arguments): ends for name, ends in contract.ranges.items()},
        in_place=[_known("argument", name, arguments) for name in contract.in_place],
        fixed=[_known("constructor argument", name, settings) for name in contract.fixed],
    )
    if task.key and contract != Contract():
        task.key += repr(task.contract)


def confirm(sizer: Sizer, dtype: torch.dtype) -> None:
    """What can be checked only once the task has been run."""
    task = sizer.task
    if task.contract.dtypes and dtype_name(dtype) not in task.contract.dtypes:
        raise UsageError(f"the contract's dtypes leave out {dtype_name(dtype)}, which is the task's own dtype")
    for knob, limit in task.limits.items():
        for value in limit.include:
            if (sizes := sizer.change(OWN, {knob: value})) is None:
                raise UsageError(f"the contract includes {knob} = {value}, which the reference does not take")
            if sizer.fit(sizes, {knob: value}, _COSTLIEST_INCLUDED) is None:
                raise UsageError(
                    f"the contract includes {knob} = {value}, which is too large: the limit is 2^28 elements"
                )


def waivers(task: Task) -> list[str]:
    """Every way in which the contract asks for less than the default, gates aside."""
    contract = task.contract
    return [
        *[f"only {', '.join(contract.dtypes)} tried"] * bool(contract.dtypes),
        *(f"{name} is {limit}" for name, limit in task.limits.items() if str(limit)),
        *(f"{name} lies between {low:g} and {high:g}" for name, (low, high) in contract.ranges.items()),
        *(f"{name} may be overwritten" for name in contract.in_place),
        *(f"the constructor's {name} is not varied" for name in contract.fixed),
        *(f"NaN and Inf may spread: {reason}" for reason in contract.spread.values()),
    ]
