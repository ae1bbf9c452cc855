"""FlashInfer-Bench's format: a definition, a solution, and the workloads that give the definition's sizes."""

from __future__ import annotations

import itertools
import os
import random
from collections.abc import Callable, Mapping
from pathlib import Path, PurePosixPath
from typing import Any

import torch
from safetensors import SafetensorError, safe_open

from kernelvet.errors import UnusableReference, UsageError, one_line
from kernelvet.source import Source, extract_code, read_text
from kernelvet.task.formats.documents import Field, from_json, from_json_lines
from kernelvet.task.formats.listed import Case, ListedTask
from kernelvet.task.formats.packing import MOST_FILES, pack, real_paths
from kernelvet.tensors import dtype_name

_FLOATS = ("float32", "float16", "bfloat16")
_RANGES = {"int64": (-1024, 1024), "int32": (-1024, 1024), "int16": (-1024, 1024), "int8": (-128, 128), "bool": (0, 2)}
_LANGUAGES = ("python", "triton")
_WORKLOAD = "workload"  # in a case: the number of the workload whose scalars and stored tensors it has
_WITHOUT_A_WORKLOAD = (8, 128)  # sizes for every var axis
_MOST_TRIES = 4096  # at sizes that meet the constraints


def read(given: str | os.PathLike[str], workload: str | os.PathLike[str] | None) -> tuple[Source, tuple[str, ...]]:
    """The packed reference, and the paths that hold it."""
    definition = from_json(read_text(given, "reference"), str(given))
    if "sources" in definition.value and "reference" not in definition.value:
        raise UsageError(f"the arguments are swapped: {given} is a solution; give the definition first")
    if definition.get("op_type", "").value == "sampling":
        raise definition.get("op_type").refused("is sampling, which is judged by its distribution and not by values")
    axes = definition.get("axes").table()
    if _WORKLOAD in axes:
        raise axes[_WORKLOAD].refused("has a name that kernelvet uses for another purpose")
    kinds = {name: axis.get("type").word(["const", "var"]) for name, axis in axes.items()}
    packed: dict[str, Any] = {"format": "flashinfer", "flat": False, "file": "reference.py", "function": "run"}
    packed |= {
        "style": "reference",
        "name": definition.get("name").of(str),
        "constants": {name: axes[name].get("value").size() for name, kind in kinds.items() if kind == "const"},
        "variables": [name for name, kind in kinds.items() if kind == "var"],
        "constraints": [constraint.of(str) for constraint in definition.get("constraints", []).items()],
        **{side: _tensors(definition.get(side), axes) for side in ("inputs", "outputs")},
    }
    if all(declared["shape"] is None for declared in packed["inputs"].values()):
        raise definition.get("inputs").refused("has no tensor")
    reference = Source(f"in {given}", definition.get("reference").of(str))
    if fault := reference.syntax_error():
        raise UnusableReference(f"the reference {fault}")
    found = workload or _workload_beside(Path(given).absolute())
    packed["workload"] = found and str(found)
    packed["workloads"] = _workloads(found, packed) if found else _invented(packed, str(given))
    return pack(str(given), "reference", packed | {"files": {"reference.py": reference.code}}), real_paths(given)


def _tensors(table: Field, axes: Mapping[str, Field]) -> dict[str, Any]:
    if not table.table():
        raise table.refused("is empty")
    declared = {}
    for name, tensor in table.table().items():
        shape = None if tensor.get("shape", None).value is None else tensor.get("shape").items()
        for axis in shape or ():
            if axis.of(str) not in axes:
                raise axis.wrong(f"one of the axes ({', '.join(axes)})")
        dtype = tensor.get("dtype").word([*_FLOATS, *_RANGES])
        declared[name] = {"shape": None if shape is None else [axis.value for axis in shape], "dtype": dtype}
    return declared


def _data_set(file: Path, folder: str) -> Path | None:
    """The root of the data set, if the file is in `folder` or in one of its subfolders."""
    return next((above.parent for above in Path(os.path.abspath(file)).parents[:2] if above.name == folder), None)


def _workload_beside(definition: Path) -> Path | None:
    if root := _data_set(definition, "definitions"):
        inner = Path(os.path.abspath(definition)).relative_to(root / "definitions")
        return path if (path := root / "workloads" / inner.with_suffix(".jsonl")).is_file() else None
    return None


def _workloads(file: str | os.PathLike[str], packed: Mapping[str, Any]) -> list[dict[str, Any]]:
    """Each one's var axes, and the inputs that are not random."""
    workloads = []
    for entry in from_json_lines(read_text(file, "workload"), str(file)):
        if entry.get("definition", packed["name"]).value != packed["name"]:
            continue
        workload, fixed = entry.get("workload") if "workload" in entry.of(dict) else entry, {}
        for name, given in workload.get("inputs", {}).table().items():
            if name not in packed["inputs"]:
                raise given.refused(f"is no input of the definition, which has {', '.join(packed['inputs'])}")
            if (kind := given.get("type").word(["random", "scalar", "safetensors"])) == "scalar":
                fixed[name] = {"value": given.get("value").scalar()}
            elif kind == "safetensors":
                fixed[name] = {"path": _stored(given.get("path"), Path(file)), "key": given.get("tensor_key").of(str)}
        axes = {name: workload.get("axes", {}).get(name).size() for name in packed["variables"]}
        workloads.append({"axes": axes, "inputs": fixed})
    if not workloads:
        raise UsageError(f"{file} holds no workload for the definition {packed['name']!r:.100}")
    return workloads


def _stored(path: Field, workload: Path) -> str:
    """A download cache links all the files of a data set into one other folder, the workload's file too."""
    root = (_data_set(workload, "workloads") or workload.absolute().parent).resolve()
    relative = path.of(str).replace("\\", "/")
    real = Path(os.path.realpath(root / relative)) if relative.isprintable() else None
    if real is None or not (real.is_relative_to(root) or real.parent == workload.resolve().parent):
        raise path.wrong(f"a path inside the data set's folder, {root}, links included")
    return str(real)


def _invented(packed: Mapping[str, Any], name: str) -> list[dict[str, Any]]:
    if unknown := [n for n, given in packed["inputs"].items() if given["shape"] is None or given["dtype"] in _RANGES]:
        raise UsageError(f"{name} does not say which values are valid for {', '.join(unknown)}; give a --workload")
    workloads: list[dict[str, Any]] = []
    for size in _WITHOUT_A_WORKLOAD:
        choices = itertools.product((size, size + 1, size // 2, 2 * size, 1), repeat=len(packed["variables"]))
        tries = (dict(zip(packed["variables"], values)) for values in itertools.islice(choices, _MOST_TRIES))
        workloads += itertools.islice(({"axes": a, "inputs": {}} for a in tries if not _unmet(packed, a, {})), 1)
    if not workloads:
        unmet = _unmet(packed, dict.fromkeys(packed["variables"], _WITHOUT_A_WORKLOAD[0]), {})
        raise UsageError(f"no sizes were found for {name} that meet its constraint {unmet}; give a --workload")
    return workloads


def _unmet(packed: Mapping[str, Any], axes: Mapping[str, int], values: Mapping[str, Any]) -> str | None:
    """The first constraint that does not hold, or cannot be told to. They are code, trusted as the reference is."""
    names = {**packed["constants"], **axes}
    shapes = {name: [names[axis] for axis in given["shape"] or ()] for name, given in packed["inputs"].items()}
    for constraint in packed["constraints"]:
        try:
            blank = {name: torch.empty(shape, device="meta") for name, shape in shapes.items()}
            if not eval(constraint.strip(), {**blank, **values, **names}):
                return repr(constraint)
        except Exception as error:
            return f"{constraint!r} ({one_line(error)})"
    return None


class FlashInferTask(ListedTask):
    """A var axis takes any size from 1 up that meets the constraints, unless a workload's own values may rely on it."""

    def __init__(self, source: Source, namespace: Mapping[str, Any], device: str) -> None:
        super().__init__(source, namespace)
        self.argument_names = tuple(self.packed["inputs"])
        self._given = [workload["inputs"] for workload in self.packed["workloads"]]
        first = {repr(given): number for number, given in reversed(list(enumerate(self._given, start=1)))}
        cases = [
            workload["axes"] | ({_WORKLOAD: first[repr(workload["inputs"])]} if len(first) > 1 else {})
            for workload in self.packed["workloads"]
        ]
        self._pinned = self._relied_on()
        free = [name for name in self.packed["variables"] if name not in self._pinned]
        self.choose(cases, device, shrinkable=bool(free))
        self.knobs = {name: self.own[name] for name in free if self.own[name]}
        if self._pinned:
            self.remarks.append(f"The workloads' own values may rely on {', '.join(self._pinned)}, so those were kept.")
        if any("path" in entry for given in self._given for entry in given.values()):
            self.key = None  # The files may have changed since the last check.
        origin = self.packed["workload"] or "kernelvet, since no workload was given"
        self.remarks.append(f"The cases come from {origin}.")

    def _relied_on(self) -> list[str]:
        """A stored tensor has its shape. Integers may be indices into, or lengths of, anything."""
        inputs = [self.packed["inputs"][name] for name in {name for given in self._given for name in given}]
        if any(declared["dtype"].startswith("int") for declared in inputs):
            return list(self.packed["variables"])
        return [name for name in self.packed["variables"] if any(name in (d["shape"] or ()) for d in inputs)]

    def confirm(self, case: Case) -> None:
        if 0 in case.values():
            raise ValueError("no axis is promised to be empty")
        if not any(all(case.get(name) == c.get(name) for name in (*self._pinned, _WORKLOAD)) for c in self.cases):
            raise ValueError("the workload's own values may rely on its sizes")
        if unmet := _unmet(self.packed, case, self._values(case)):
            raise ValueError(f"the constraint {unmet} does not hold")

    def _declared(self, name: str, case: Case) -> tuple[list[int], torch.dtype]:
        declared, axes = self.packed["inputs"][name], self.packed["constants"] | case
        return [axes[axis] for axis in declared["shape"] or ()], getattr(torch, declared["dtype"])

    def _values(self, case: Case) -> dict[str, Any]:
        return {
            name: entry["value"]
            if "value" in entry
            else _load(entry["path"], entry["key"], *self._declared(name, case))
            for name, entry in self._given[case.get(_WORKLOAD, 1) - 1].items()
        }

    def inputs_for(self, case: Case) -> Callable[[], list[Any]]:
        values = self._values(case)

        def one(name: str) -> Any:
            shape, dtype = self._declared(name, case)
            ends = _RANGES.get(dtype_name(dtype))
            if isinstance(value := values.get(name), torch.Tensor):
                return torch.empty(shape, dtype=dtype).copy_(value)
            if value is not None:
                return value
            if self.packed["inputs"][name]["shape"] is None:
                return (bool if dtype == torch.bool else int)(random.randrange(*ends)) if ends else random.gauss(0, 1)
            return torch.randint(*ends, shape, dtype=dtype) if ends else torch.randn(shape, dtype=dtype)

        return lambda: [one(name) for name in self.argument_names]

    def packed_candidate(self, given: str | os.PathLike[str]) -> Source:
        is_text = isinstance(given, str) and ("\n" in given or given.lstrip().startswith('{"'))
        name = "<candidate>" if is_text else str(given)
        solution = from_json(str(given).removeprefix("\ufeff") if is_text else read_text(given, "candidate"), name)
        if (meant := solution.get("definition", self.packed["name"])).value != self.packed["name"]:
            raise meant.wrong(f"the definition's name, {self.packed['name']!r}")
        spec, files = solution.get("spec"), _files(solution.get("sources"))
        spec.get("language").word(_LANGUAGES)
        point = spec.get("entry_point")
        file, _, function = point.of(str).strip().partition("::")
        file = Field(file, point.file, point.where).inner_path()
        if file not in files or not file.endswith(".py") or not function.isidentifier():
            raise point.wrong("FILE::FUNCTION, with a Python file that is among the sources")
        files[file] = extract_code(files[file], function)
        destinations = spec.get("destination_passing_style", True).of(bool)
        told = {*self.packed["constants"], *(a for d in self.packed["inputs"].values() for a in d["shape"] or ())}
        untold = {axis for declared in self.packed["outputs"].values() for axis in declared["shape"] or ()} - told
        if destinations and untold:
            raise UsageError(f"the outputs of {self.name} cannot be allocated: no input has the axis {min(untold)}")
        packed = {key: self.packed[key] for key in ("format", "flat", "constants", "inputs", "outputs")}
        packed |= {"style": "destinations" if destinations else "returns", "file": file, "function": function}
        return pack(name, "candidate", packed | {"files": files})


def _files(sources: Field) -> dict[str, str]:
    if len(listed := sources.items()) > MOST_FILES:
        raise sources.refused(f"has {len(listed)} entries; the limit is {MOST_FILES}")
    files: dict[str, str] = {}
    for source in listed:
        path = PurePosixPath(source.get("path").inner_path())
        if any(path.is_relative_to(other) or PurePosixPath(other).is_relative_to(path) for other in files):
            raise source.get("path").wrong("a path that no other source has, as its own or as a folder")
        files[str(path)] = source.get("content").of(str).removeprefix("\ufeff")
    return files


def _load(path: str, key: str, shape: list[int], dtype: torch.dtype) -> torch.Tensor:
    """The file is mapped, so only what is used is read."""
    if not os.path.isfile(path):
        raise FileNotFoundError(f"the workload's {path} is missing")
    try:
        with safe_open(path, "pt") as file:
            tensor: torch.Tensor = file.get_tensor(key)
    except SafetensorError as error:
        with open(path, "rb") as raw:
            cause = "it is a Git LFS pointer; run git lfs pull" if raw.read(12) == b"version http" else error
        raise ValueError(f"{key!r} cannot be read from {path}: {cause}") from None
    if (list(tensor.shape), tensor.dtype) != (shape, dtype):
        found, wanted = f"{dtype_name(tensor.dtype)}{list(tensor.shape)}", f"{dtype_name(dtype)}{shape}"
        raise ValueError(f"{key!r} in {path} is {found}, but the definition and the workload make it {wanted}")
    return tensor
