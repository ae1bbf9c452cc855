"""A function from another benchmark's files, behind the class that kernelvet calls. It needs only torch.

The files and the way to call the function follow at the end. Output buffers are allocated here, on every call, so that
they are fresh memory of the call's own and not inputs.
"""

import atexit
import importlib
import inspect
import os
import shutil
import sys
import tempfile
import types
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch

BUFFER = "output buffer"  # the key of a dict that stands for one, among a call's arguments
UNPACKED = "kernelvet_unpacked_"  # starts the name of the folder that holds the files


def unpack(packed: dict[str, Any], traceless: bool) -> types.ModuleType:
    """Import the entry's file. With `traceless`, it leaves no file and shadows no module afterwards."""
    folder = Path(tempfile.mkdtemp(prefix=UNPACKED, dir=None if traceless else os.environ.get("TORCH_EXTENSIONS_DIR")))
    tops = {folder.name, *(Path(name).parts[0].removesuffix(".py") for name in packed["files"] if packed["flat"])}

    def evict() -> dict[str, types.ModuleType]:
        return {name: sys.modules.pop(name) for name in list(sys.modules) if name.partition(".")[0] in tops}

    def clean() -> None:
        evict()
        sys.modules.update(shadowed)
        sys.path.remove(str(folder))
        shutil.rmtree(folder, ignore_errors=True)

    shadowed = evict()
    sys.path.insert(0 if packed["flat"] else len(sys.path), str(folder))
    try:
        for name, text in packed["files"].items():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            (folder / name).write_text(text, "utf-8-sig" if name.endswith(".py") else "utf-8", "replace")
        package = sys.modules[folder.name] = types.ModuleType(folder.name)
        package.__path__ = [str(folder)]
        parts = Path(packed["file"]).with_suffix("").parts
        return importlib.import_module(".".join(parts if packed["flat"] else (folder.name, *parts)))
    finally:
        clean() if traceless else atexit.register(shutil.rmtree, folder, ignore_errors=True)


def entry(module: types.ModuleType, packed: dict[str, Any]) -> Any:
    if not callable(function := getattr(module, packed["function"], None)):
        raise ImportError(f"{packed['file']} defines no {packed['function']}")
    return function


def tensors(value: Any) -> Iterator[torch.Tensor]:
    if isinstance(value, torch.Tensor):
        yield value
    elif isinstance(value, list | tuple | dict):
        for item in value.values() if isinstance(value, dict) else value:
            yield from tensors(item)


def filled(value: Any, beside: torch.Tensor) -> Any:
    """With a new buffer, on the device of `beside`, for each dict that stands for one."""
    if type(value) in (list, tuple):
        return type(value)(filled(item, beside) for item in value)
    if not isinstance(value, dict):
        return value
    if BUFFER not in value:
        return {key: filled(item, beside) for key, item in value.items()}
    buffer = beside.new_empty_strided(value["shape"], value["stride"], dtype=getattr(torch, value["dtype"]))
    return buffer.zero_() if value[BUFFER] == "zeros" else buffer


def gpumode(module: types.ModuleType, packed: dict[str, Any]) -> type:
    function = entry(module, packed)

    class Call:
        def __init__(self, container: str) -> None:
            """The arguments are the items of `data`, if that is a tuple or a list."""
            self.gather: Any = {"tuple": tuple, "list": list}.get(container, next)

        def __call__(self, *arguments: Any) -> Any:
            result = function(self.gather(filled(argument, next(tensors(arguments))) for argument in arguments))
            # A reference may return float64 only to be safe, so that and float32 are both right.
            wide = type(result) is torch.Tensor and result.dtype == torch.float64
            return result.float() if wide and all(t.dtype != result.dtype for t in tensors(arguments)) else result

    return Call


def flashinfer(module: types.ModuleType, packed: dict[str, Any]) -> type:
    function, inputs, outputs = entry(module, packed), packed["inputs"], packed["outputs"]
    dtypes = [getattr(torch, output["dtype"]) for output in outputs.values()]
    passed = [*inputs, *outputs] if packed["style"] == "destinations" else list(inputs)
    try:
        inspect.signature(function).bind(*passed)
    except ValueError:  # It has no signature.
        pass
    except TypeError:
        style = "the outputs follow the inputs unless destination_passing_style is false"
        raise TypeError(f"{packed['function']} does not take ({', '.join(passed)}); {style}") from None

    def allocated(arguments: tuple[Any, ...]) -> list[torch.Tensor]:
        axes, beside = dict(packed["constants"]), next(tensors(arguments))
        for declared, argument in zip(inputs.values(), arguments):
            axes.update(zip(declared["shape"] or (), getattr(argument, "shape", ())))
        shapes = ([axes[axis] for axis in output["shape"] or ()] for output in outputs.values())
        return [beside.new_empty(shape, dtype=dtype) for shape, dtype in zip(shapes, dtypes)]

    def returned(arguments: tuple[Any, ...]) -> list[Any]:
        result = function(*arguments)
        results = list(result) if isinstance(result, list | tuple) else [result]
        if len(results) != len(outputs):
            raise ValueError(f"it returns {len(results)} value(s) for the outputs {', '.join(outputs)}")
        for index, (value, dtype) in enumerate(zip(results, dtypes)):
            if isinstance(value, int | float):
                results[index] = next(tensors(arguments)).new_tensor(value, dtype=dtype)
            elif packed["style"] == "reference":
                results[index] = value.to(dtype)
        return results

    class Call:
        def __call__(self, *arguments: Any) -> Any:
            if packed["style"] == "destinations":
                results = allocated(arguments)
                function(*arguments, *results)
            else:
                results = returned(arguments)
            return results[0] if len(results) == 1 else dict(zip(outputs, results))

    return Call
