"""A task that lists the cases on which a candidate must be right, and fixes its dtypes and strides."""

from __future__ import annotations

import contextlib
import hashlib
import math
import os
from abc import abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from kernelvet.errors import UnusableReference, one_line
from kernelvet.source import Source, read_source
from kernelvet.task.candidate import Candidate
from kernelvet.task.draws import drawing
from kernelvet.task.formats.packing import PACKED, real_paths
from kernelvet.task.measure import QUICK, measure
from kernelvet.task.task import Draw, Edit, Sizes, Task, Variant
from kernelvet.tensors import Watcher, tensors_in

Case = dict[str, Any]

# A case is tried if its inputs have no more elements, and it costs no more in the units of `Measure.cost`.
_AFFORDABLE = {"cpu": (QUICK, QUICK), "cuda": (2**29, 2**34)}
_LARGEST = {"cpu": 2**25, "cuda": 2**31}  # elements in the smallest case, which is tried whatever it costs
_MOST_CASES = 32
_COST_FOR_EVERY_PROBE = 2**19


class ListedTask(Task):
    """One of the cases stands as the task's own sizes. The others are told by how they differ from it."""

    source: Source
    own: Case
    remarks: list[str]
    declared = True
    workload: str | None = None  # as the user named it
    secrets: tuple[str, ...] = ()  # the paths that hold the reference

    def __init__(self, source: Source, namespace: Mapping[str, Any]) -> None:
        self.source, self.name = source, source.name
        self.key = hashlib.sha256(source.code.encode(errors="replace")).hexdigest()
        self.packed, self.module, self.model = namespace[PACKED], namespace["MODULE"], namespace["Model"]
        self.constructor: list[Any] = []

    @abstractmethod
    def inputs_for(self, case: Case) -> Callable[[], list[Any]]:
        """Raises if the case cannot be made."""

    @abstractmethod
    def confirm(self, case: Case) -> None:
        """Raises if the task does not promise this case, which it does not list."""

    @abstractmethod
    def packed_candidate(self, given: str | os.PathLike[str]) -> Source: ...

    def candidate(self, given: str | os.PathLike[str]) -> Candidate:
        """It is given no folder, since its own may hold the reference."""
        source = read_source(given, "candidate", "ModelNew") if str(given).endswith(".py") else None
        source = replace(source, path=None) if source and source.defines(PACKED) else self.packed_candidate(given)
        return Candidate(source.name, source, withheld=self.secrets + real_paths(self.source.path))

    def variant(self, sizes: Sizes) -> Variant:
        case = {name: value for name, value in {**self.own, **dict(sizes)}.items() if value is not None}
        if sizes and sizes not in self.listed:
            if unknown := {name for name, _ in sizes} - {name for listed in self.cases for name in listed}:
                raise ValueError(f"the task has no size {min(unknown)}")
            self.confirm(case)
        return self._variant(self.inputs_for(case))

    def _variant(self, get_inputs: Callable[[], list[Any]]) -> Variant:
        def inputs(edit: Edit, sample: int) -> list[Any]:
            def within_range(draw: Draw, tensor: torch.Tensor) -> None:
                """Integers may be indices, and the format promises none but those that it draws."""
                edit(draw, tensor)
                if type(draw.low) is int and draw.high is not None and tensor.dtype != torch.bool:
                    tensor.clamp_(draw.low, draw.high - 1)

            return drawing(get_inputs, ())(within_range, sample)

        return Variant(self._build, inputs, lambda: (list(self.constructor), {}))

    def _build(self, *_: Any) -> Callable[..., Any]:
        """The model is built in the call, since drawing the inputs may settle its arguments."""

        def call(*inputs: Any) -> Any:
            wide = any(tensor.dtype == torch.float64 for tensor in tensors_in(inputs))
            with contextlib.nullcontext() if wide else _InFloat32():
                return self.model(*self.constructor)(*inputs)

        return call

    def choose(self, cases: Sequence[Case], device: str, shrinkable: bool = True) -> Case:
        """The costliest case that the device affords becomes the task's own. Returns the cheapest."""
        self.cases = sorted({repr(sorted(case.items())): case for case in cases}.values(), key=_bulk)
        last, count = len(self.cases) - 1, min(len(self.cases), _MOST_CASES)
        spread = {round(step * last / max(1, count - 1)) for step in range(count)}
        elements, budget = _AFFORDABLE[device]
        too_large = f"it is too large for {'a CPU' if device == 'cpu' else 'the oracle'}"
        costs: dict[int, int] = {}
        reasons = dict.fromkeys(range(len(self.cases)), f"only {_MOST_CASES} of the listed cases are tried")
        for index in sorted(spread):
            try:
                cost = self._cost(self.cases[index], elements if costs else _LARGEST[device])
            except _TooLarge:
                reasons[index] = too_large
            except UnusableReference:
                raise
            except (Exception, SystemExit) as error:
                reasons[index] = one_line(error)
            else:
                reasons[index] = too_large
                if cost <= budget or not costs:
                    costs[index] = cost
        if not costs and reasons[0] == too_large:
            limit = f"2^{_LARGEST[device].bit_length() - 1} elements"
            raise UnusableReference(
                f"the smallest case of {self.name} ({words(self.cases[0])}) has inputs of more than {limit}, "
                f"the limit on {'a CPU' if device == 'cpu' else 'a GPU'}"
            )
        if not costs:
            raise UnusableReference(f"no case of {self.name} can be run; with {words(self.cases[0])}: {reasons[0]}")
        cheapest = min(costs, key=costs.__getitem__)
        fitting = [index for index, cost in costs.items() if shrinkable or cost <= _COST_FOR_EVERY_PROBE]
        own = self.own = self.cases[max(fitting, key=costs.__getitem__, default=cheapest)]
        differences = (
            tuple((name, case.get(name)) for name in sorted({*case, *own}) if case.get(name) != own.get(name))
            for case in map(self.cases.__getitem__, costs)
        )
        self.listed = [sizes for sizes in differences if sizes]
        self.left_out = {words(self.cases[index]): reason for index, reason in reasons.items() if index not in costs}
        self.remarks = [f"The task's own sizes are {words(own)}. It fixes the strides, so other strides give notes."]
        if len(self.cases) > 1:
            self.remarks.append(f"Of its {len(self.cases)} cases, {len(costs)} can be tried here; CMP-03 runs them.")
        return self.cases[cheapest]

    def _cost(self, case: Case, elements: int) -> int:
        get_inputs = self.inputs_for(case)

        def bounded() -> list[Any]:
            with _Bound(elements):
                return get_inputs()

        return measure(self._variant(bounded)).cost


def words(case: Case) -> str:
    return ", ".join(f"{name} = {value}" for name, value in case.items()) or "the only ones that it has"


def _bulk(case: Case) -> int:
    """A guess, for ordering."""
    return math.prod(max(1, value) for name, value in case.items() if type(value) is int and name != "workload")


class _InFloat32(TorchFunctionMode):
    """A reference may widen its inputs to be safe. The oracle does that anyway, and would demand it of a candidate."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        def narrowed(value: Any) -> Any:
            return torch.float32 if value is torch.float64 and func is not torch.Tensor.view else value

        func = torch.Tensor.float if func is torch.Tensor.double else func
        return func(*map(narrowed, args), **{key: narrowed(value) for key, value in (kwargs or {}).items()})


class _TooLarge(BaseException):
    pass


class _Bound(Watcher):
    """Stops the making of inputs before it takes the memory."""

    def __init__(self, elements: int) -> None:
        super().__init__()
        self.left = elements

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if not any(isinstance(argument, torch.Tensor) for argument in args):
            self.left -= sum(math.prod(v) for a, v in zip(func._schema.arguments, args) if a.name == "size")
        if self.left < 0:
            raise _TooLarge
        return func(*args, **(kwargs or {}))
