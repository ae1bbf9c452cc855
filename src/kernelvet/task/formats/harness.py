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


def first_tensor(value: Any) -> Any:
    if not isinstance(value, list | tuple | dict):
        return value if isinstance(value, torch.Tensor) else None
    found = map(first_tensor, value.values() if isinstance(value, dict) else value)
    return next((tensor for tensor in found if tensor is not None), None)


def gpumode(module: types.ModuleType, packed: dict[str, Any]) -> type:
    function = entry(module, packed)

    class Call:
        def __init__(self, container: str) -> None:
            """The arguments are the items of `data`, if that is a tuple or a list."""
            self.gather: Any = {"tuple": tuple, "list": list}.get(container, next)

        def __call__(self, *arguments: Any) -> Any:
            beside, buffers = first_tensor(arguments), []

            def filled(value: Any) -> Any:
                if isinstance(value, list | tuple):
                    return type(value)(map(filled, value))
                if not isinstance(value, dict):
                    return value
                if BUFFER not in value:
                    return {key: filled(item) for key, item in value.items()}
                dtype = getattr(torch, value["dtype"])
                buffers.append(beside.new_empty_strided(value["shape"], value["stride"], dtype=dtype))
                return buffers[-1].zero_() if value[BUFFER] == "zeros" else buffers[-1]

            result = function(self.gather(map(filled, arguments)))
            # A reference may work in float64 and return that. The buffer tells what a submission is to return.
            if type(result) is torch.Tensor and result.dtype == torch.float64:
                dtypes = {b.dtype for b in buffers if b.shape == result.shape and b.is_floating_point()}
                return result.to(dtypes.pop()) if len(dtypes) == 1 else result
            return result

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
        axes, beside = dict(packed["constants"]), first_tensor(arguments)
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
                results[index] = first_tensor(arguments).new_tensor(value, dtype=dtype)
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
