"""GPU MODE's format: `task.yml`, a `reference.py` that it lists, and a submission with `custom_kernel`."""

from __future__ import annotations

import ast
import inspect
import itertools
import math
import os
import random
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import torch
from torch.multiprocessing.reductions import StorageWeakRef

from kernelvet.contract import Limit
from kernelvet.errors import UnusableReference, UsageError, one_line
from kernelvet.source import Source, read_source, read_text
from kernelvet.task.formats.documents import Field, from_yaml
from kernelvet.task.formats.harness import BUFFER
from kernelvet.task.formats.listed import Case, ListedTask
from kernelvet.task.formats.packing import MOST_FILES, pack, real_paths
from kernelvet.task.task import cuda_as
from kernelvet.tensors import UNINITIALISED, Watcher, dtype_name, flag, leaves, map_tensors, op_name, tensors_in

_REFERENCE, _SUBMISSION = "reference.py", "@SUBMISSION@"
_DTYPES = ("float64", "float32", "float16", "bfloat16", "int64", "int32", "int16", "int8", "uint8", "bool")
_ZEROS = frozenset({"zeros", "zeros_like", "new_zeros"})
_OVERWRITING = frozenset({"copy_", "fill_", "zero_"})
_SEEDS = 10**5  # as small as the listed ones, since a problem may add its seed to its values
_WITHHELD = (
    "from kernelvet.runner.signals import CannotJudge\n\n"
    "raise CannotJudge('the submission imports reference.py, which kernelvet withholds from it')\n"
)


def read(given: str | os.PathLike[str]) -> tuple[Source, tuple[str, ...]]:
    """The packed reference, and the paths that hold it."""
    task = from_yaml(read_text(given, "reference"), str(given))
    task.get("lang", "py").word(["py"])
    if task.get("multi_gpu", False).of(bool):
        raise task.get("multi_gpu").refused("is true; kernelvet runs a candidate on one device")
    listed = task.get("files").items()
    if len(listed) > MOST_FILES:
        raise task.get("files").refused(f"has {len(listed)} entries; the limit is {MOST_FILES}")
    paths, submission = {}, "submission.py"
    for file in listed:
        if "/" in (name := file.get("name").inner_path()):
            raise file.get("name").wrong("a file's name, with no folder")
        if file.get("source").of(str) == _SUBMISSION:
            submission = name
        elif name != task.get("config", {}).get("main", "eval.py").of(str):
            paths[name] = _located(file.get("source"), Path(given).absolute().parent)
    if _REFERENCE not in paths or submission in paths or not submission.endswith(".py"):
        raise task.get("files").refused(f"must list {_REFERENCE}, and another Python file as {_SUBMISSION}")
    files = {name: read_text(path, "task's") for name, path in paths.items()}
    _servable(Source(str(paths[_REFERENCE]), files[_REFERENCE]))
    cases = [_case(case) for kind in ("tests", "benchmarks") for case in task.get(kind, []).items()]
    if not cases:
        raise UsageError(f"{given} lists no tests and no benchmarks")
    packed = {"format": "gpumode", "flat": True, "file": _REFERENCE, "function": "ref_kernel"}
    packed |= {"submission": submission, "cases": cases, "files": files}
    compiled = paths[_REFERENCE].parent.glob(f"__pycache__/{paths[_REFERENCE].stem}.*")
    return pack(str(given), "reference", packed), real_paths(paths[_REFERENCE], *compiled)


def _located(source: Field, folder: Path) -> Path:
    """Problems share files, as `../utils.py` or `../../other/utils.py`."""
    top, relative = (folder / "../..").resolve(), source.of(str).replace("\\", "/")
    path = Path(os.path.realpath(folder / relative)) if relative.isprintable() else None
    if path is None or os.path.isabs(relative) or not path.is_relative_to(top):
        raise source.wrong("a relative path that leads at most two folders above the task's, links included")
    inside = path.relative_to(os.path.commonpath([path, folder.resolve()])).parts
    if any(part.startswith(".") for part in inside) or not os.path.isfile(path):
        raise source.refused(f"is {relative!r:.200}, which is {'hidden' if os.path.isfile(path) else 'no file'}")
    return path


def _servable(reference: Source) -> None:
    if fault := reference.syntax_error():
        raise UnusableReference(f"the reference {fault}")
    for needed in ("generate_input", "ref_kernel"):
        if not reference.defines(needed) and not reference.defines("*"):
            raise UnusableReference(f"the reference {reference.name} defines no {needed}")
    named = {node.id for node in ast.walk(ast.parse(reference.code)) if isinstance(node, ast.Name)}
    if reference.defines("check_implementation") and "ref_kernel" not in named:
        raise UnusableReference(
            f"the reference {reference.name} judges by properties and not against ref_kernel, "
            "so another answer than ref_kernel's may be right"
        )


def _case(case: Field) -> Case:
    def value(field: Field) -> Any:
        return tuple(item.scalar(str) for item in field.items()) if type(field.value) is list else field.scalar(str)

    return {name: value(field) for name, field in case.table().items() if name != "seed"}


class GpuModeTask(ListedTask):
    """What its description promises of a size is prose, so a size keeps what all the listed values have in common."""

    def __init__(self, source: Source, namespace: Mapping[str, Any], device: str) -> None:
        super().__init__(source, namespace)
        self.constructor = [""]  # what holds the items of `data`, once that has been drawn
        self._unread: set[int] = set()  # by their place among the tensors of `data`
        cheapest = self.choose(self.packed["cases"], device)
        try:
            self._find_unread(cheapest)
        except (Exception, SystemExit) as error:
            raise UnusableReference(f"the reference {self.name} fails on its own inputs: {one_line(error)}") from None
        columns = {name: [case.get(name, 0) for case in self.cases] for name in self.own}
        columns = {name: values for name, values in columns.items() if all(type(v) is int and v > 0 for v in values)}
        self.knobs = {name: self.own[name] for name in columns}
        self.limits = {name: _common(values) for name, values in columns.items()}
        self._equal = [(a, b) for a, b in itertools.combinations(columns, 2) if columns[a] == columns[b]]

    def confirm(self, case: Case) -> None:
        for pair in self._equal:
            if case[pair[0]] != case[pair[1]] and not {*pair} & {*self.contract.sizes}:
                raise ValueError(f"{' and '.join(pair)} are equal in every listed case")

    def inputs_for(self, case: Case) -> Callable[[], list[Any]]:
        def inputs() -> list[Any]:
            uses, count = _Uses(), itertools.count()

            def described(tensor: torch.Tensor) -> Any:
                """A blank tensor is there to be written, unless it holds zeros that the reference reads."""
                place, content = next(count), uses.blank.get(_storage(tensor))
                if content is None or (content == "zeros" and place not in self._unread):
                    return tensor
                layout = {"shape": list(tensor.shape), "stride": list(tensor.stride())}
                return {BUFFER: content, "dtype": dtype_name(tensor.dtype), **layout}

            if not tensors_in(data := map_tensors(described, self._generate(case, uses))):
                raise self._unfit("holds no tensor with values")
            return list(data) if self.constructor[0] else [data]

        return inputs

    def _generate(self, case: Case, uses: _Uses) -> Any:
        spec = {name: list(value) if isinstance(value, tuple) else value for name, value in case.items()}
        parameters = inspect.signature(self.module.generate_input).parameters
        if "seed" in parameters or any(p.kind == p.VAR_KEYWORD for p in parameters.values()):
            spec["seed"] = random.randrange(_SEEDS)
        with flag(torch, "Generator", _HostGenerator), uses:
            data = self.module.generate_input(**spec)
        for path, leaf in leaves(data, "data"):
            if not isinstance(leaf, torch.Tensor | int | float | str | None):
                raise self._unfit(f"has a {type(leaf).__name__} in {path}; only tensors, numbers and text are served")
            if isinstance(leaf, torch.Tensor) and dtype_name(leaf.dtype) not in _DTYPES:
                raise self._unfit(f"has {dtype_name(leaf.dtype)} in {path}, a dtype that kernelvet does not serve")
        spread = type(data) in (tuple, list)
        self.constructor[0] = type(data).__name__ if spread else ""
        if not self.argument_names:
            self.argument_names = _item_names(self.packed["files"][_REFERENCE], len(data)) if spread else ("data",)
        return data

    def _unfit(self, why: str) -> UnusableReference:
        return UnusableReference(f"the input of {self.name} {why}")

    def _find_unread(self, case: Case) -> None:
        uses = _Uses()
        with torch.no_grad(), cuda_as("cpu"):
            data = self._generate(case, uses)
            storages = [_storage(tensor) for tensor in tensors_in(data)]
            zeros = {place for place, storage in enumerate(storages) if uses.blank.get(storage) == "zeros"}
            if zeros:
                with _Uses() as uses:
                    self.module.ref_kernel(data)
        self._unread = {place for place in zeros if storages[place] not in uses.read}

    def packed_candidate(self, given: str | os.PathLike[str]) -> Source:
        submission, name = read_source(given, "candidate", "custom_kernel"), self.packed["submission"]
        files = {**self.packed["files"], _REFERENCE: _WITHHELD, name: submission.code}
        packed = {"format": "gpumode", "flat": True, "file": name, "function": "custom_kernel", "files": files}
        return pack(submission.name, "candidate", packed)


def _common(values: list[int]) -> Limit:
    if min(values) == max(values):
        return Limit(min=values[0], max=values[0])
    if all(value.bit_count() == 1 for value in values):
        return Limit(power_of_two=True, min=min(values), max=max(values))
    return Limit(multiple_of=math.gcd(*values), min=min(values), max=max(values))


def _item_names(code: str, count: int) -> tuple[str, ...]:
    """As `ref_kernel` unpacks them."""
    functions = (node for node in ast.parse(code).body if isinstance(node, ast.FunctionDef))
    for node in (inner for function in functions if function.name == "ref_kernel" for inner in ast.walk(function)):
        match node:
            case ast.Assign(targets=[ast.Tuple(elts=items)], value=ast.Name()):
                names = tuple(item.id for item in items if isinstance(item, ast.Name))
                if len(set(names)) == len(items) == count:
                    return names
    return tuple(f"data[{index}]" for index in range(count))


class _AnyGenerator(type):
    def __instancecheck__(cls, value: Any) -> bool:
        return isinstance(value, torch._C.Generator)


class _HostGenerator(metaclass=_AnyGenerator):
    """Inputs are drawn on the CPU, whatever device they are meant for."""

    def __new__(cls, device: Any = "cpu") -> Any:
        return torch._C.Generator()


def _storage(tensor: torch.Tensor) -> StorageWeakRef:
    return StorageWeakRef(tensor.untyped_storage())


class _Uses(Watcher):
    """Which memory is allocated and then left blank, and which is read."""

    def __init__(self) -> None:
        super().__init__()
        self.blank: dict[StorageWeakRef, str] = {}
        self.read: set[StorageWeakRef] = set()

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name = kwargs or {}, op_name(func)
        result = func(*args, **kwargs)
        if name in UNINITIALISED | _ZEROS:
            self.blank[_storage(result)] = "zeros" if name in _ZEROS else "empty"
        elif name in ("_to_copy", "clone") and _storage(args[0]) in self.blank:
            self.blank[_storage(result)] = self.blank[_storage(args[0])]
        elif not func.is_view:
            sources = (args[name in _OVERWRITING :], {key: value for key, value in kwargs.items() if key != "out"})
            self.read.update(map(_storage, tensors_in(sources)))
            for tensor in tensors_in(result) if func._schema.is_mutable else ():
                self.blank.pop(_storage(tensor), None)
        return result
