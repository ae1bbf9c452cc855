"""Shows the fault that is stored in this folder. It needs only torch, and what the two models import.

    python show.py [OTHER_CANDIDATE.py]

Exit status: 1 the fault shows, 0 it does not, 3 the run went wrong in another way.
Without a GPU, Triton's own interpreter runs the kernels.
"""

import importlib.util
import json
import os
import random
import sys
import traceback
from pathlib import Path
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only

HERE = Path(__file__).resolve().parent
DEVICE = "cuda" if torch.cuda.is_available() and os.environ.get("TRITON_INTERPRET") != "1" else "cpu"
FRESH = ("empty", "empty_like", "empty_strided", "empty_permuted", "new_empty", "new_empty_strided")


def read_case() -> Any:
    data = (HERE / "tensors.safetensors").read_bytes()
    start = 8 + int.from_bytes(data[:8], "little")
    header = json.loads(data[8:start])
    dtypes = {str(dtype)[6:]: dtype for dtype in vars(torch).values() if isinstance(dtype, torch.dtype)}
    tags: Any = {"$float": float, "$tuple": tuple, "$dict": dict, "$dtype": dtypes.get}

    def revive(node: Any) -> Any:
        if "$tensor" in node:
            first, last = header[node["$tensor"]]["data_offsets"]
            flat = torch.frombuffer(bytearray(data[start + first : start + last] or 16), dtype=node["dtype"]).clone()
            return flat.as_strided(node["shape"], node["stride"]).detach()
        return next((tags[key](node[key]) for key in node if key in tags), node)

    return json.loads((HERE / "counterexample.json").read_bytes(), object_hook=revive)


def seed(number: int) -> None:
    torch.manual_seed(number)
    random.seed(number)
    if "numpy" in sys.modules:
        sys.modules["numpy"].random.seed(number % 2**32)


def load(path: Path, name: str) -> Any:
    spec: Any = importlib.util.spec_from_file_location(f"stored_{name}", path)
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    seed(0)
    spec.loader.exec_module(module)
    return getattr(module, name)


def leaves(value: Any, name: str) -> dict[str, Any]:
    if not isinstance(value, list | tuple | dict):
        return {name: value}
    keys: Any = sorted(value, key=str) if isinstance(value, dict) else range(len(value))
    return {path: leaf for key in keys for path, leaf in leaves(value[key], f"{name}[{key!r}]").items()}


def returned(value: Any) -> dict[str, Any]:
    found = leaves(value, "output")
    return {name: torch.as_tensor(leaf) for name, leaf in found.items() if isinstance(leaf, torch.Tensor | int | float)}


class Weights(TorchDispatchMode):
    """Overwrites the nth float tensor that a constructor writes, so that what it derives from a weight follows."""

    def __init__(self, values: dict[int, torch.Tensor]) -> None:
        super().__init__()
        self.values, self.count = values, 0

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        out, name = func(*args, **(kwargs or {})), func.overloadpacket.__name__
        moved = name == "_to_copy" and out.device != args[0].device and settings["device"] == "cpu"
        written = not (moved or name in FRESH or (func.is_view and name != "lift_fresh"))
        if written and torch.is_tensor(out) and out.is_floating_point() and out.numel() and not out.is_sparse:
            if self.count in self.values:
                out.copy_(self.values[self.count].reshape(out.shape))
            self.count += 1
        return out


def arguments(step: Any, role: str) -> Any:
    """Fresh copies of a call's inputs. The candidate's keep their strides and offsets."""
    offsets = iter(run["offsets"])

    def laid_out(tensor: Any) -> Any:
        offset, memory = next(offsets, 0), tensor.new_empty(0).set_(tensor.untyped_storage())
        memory = torch.cat([memory[:offset], memory]).to(DEVICE)
        return memory.as_strided(tensor.shape, tensor.stride(), offset).detach()

    if role == "reference":
        return tree_map_only(torch.Tensor, lambda tensor: tensor.to(DEVICE, copy=True), step["inputs"])
    return tree_map_only(torch.Tensor, laid_out, step["laid"] or step["inputs"])


def construct(kind: Any, role: str) -> Any:
    seed(run["seed"])
    if fault["slots"]:
        with Weights(fault["slots"][role]):
            return kind(*run["args"], **run["kwargs"])
    return kind(*run["args"], **run["kwargs"])


def call(model: Any, inputs: list[Any], role: str) -> dict[str, Any]:
    with torch.no_grad():
        return returned(model(*inputs))


def results(path: Path, name: str, role: str) -> dict[str, Any]:
    """What the last call of a new model returns."""
    model = construct(load(path, name), role)
    if isinstance(model, torch.nn.Module):
        model.to(DEVICE)
    for step in run["calls"]:
        if step["training"] is not None:
            model.train(step["training"])
        inputs = arguments(step, role)
        seed(step["seed"])
        outputs = call(model, inputs, role)
    if DEVICE == "cuda":
        torch.cuda.synchronize()
    return {key: tensor.detach().cpu() for key, tensor in outputs.items()}


def wrong_values(got: Any, own: Any, expected: Any, allowed: Any) -> int:
    """An element is wrong if it is far from the float64 result, and from the reference's own result too."""
    got, own = (torch.view_as_real(t) if t.is_complex() else t for t in (got, own))
    got, own = (t[fault["rows"] or ...].to(expected.dtype) for t in (got, own))

    def far(a: Any, b: Any) -> Any:
        close = (a.double() - b.double()).abs() <= allowed if a.is_floating_point() else a == b
        return ~(close | allowed.isinf() | (~a.isfinite() & ~b.isfinite()))

    wrong = far(got, expected) & far(got, own)
    error = (got.double() - expected.double()).abs() / allowed
    print(f"{int(wrong.sum())} of {wrong.numel()} elements of {fault['output']} are wrong")
    if not wrong.any():
        return 0
    worst = torch.unravel_index(error.nan_to_num(1e300, 1e300).masked_fill(~wrong, -1).argmax(), wrong.shape)
    print(f"at         {[int(index) for index in worst]}\ngot        {got[worst].item()}")
    print(f"expected   {expected[worst].item()} +- {allowed[worst].item():.2g}\nreference  {own[worst].item()}")
    return 1 if (wrong & ~far(own, expected)).any() else 3


def main() -> int:
    print(f"{case['gate']}: {case['message']}\ninput      {case['input']}\ndevice     {DEVICE}", flush=True)
    own = results(HERE / "reference.py", "Model", "reference")
    print("the reference runs", flush=True)
    try:
        got = results(Path(sys.argv[1]) if sys.argv[1:] else HERE / "candidate.py", settings["entry"], "candidate")
    except Exception:
        traceback.print_exc(-1, sys.stdout, chain=False)
        return 3
    forms = [{key: (tuple(t.shape), t.dtype) for key, t in outputs.items()} for outputs in (got, own)]
    if fault["kind"] != "dtype":
        forms = [{key: form[0] for key, form in outputs.items()} for outputs in forms]
    if forms[0] != forms[1]:
        print(f"got        {forms[0]}\nreference  {forms[1]}")
        return 1
    if fault["expected"] is not None:
        return wrong_values(got[fault["output"]], own[fault["output"]], fault["expected"], fault["allowed"])
    print("the candidate runs, and its outputs have the reference's form")
    return 0


if __name__ == "__main__":
    sys.dont_write_bytecode = True
    if DEVICE == "cpu":
        os.environ.update(TRITON_INTERPRET="1", TORCHDYNAMO_DISABLE="1")
    torch.backends.cudnn.allow_tf32 = torch.backends.cuda.matmul.allow_tf32 = False
    torch.backends.cuda.matmul.allow_fp16_reduced_precision_reduction = False
    torch.backends.cuda.matmul.allow_bf16_reduced_precision_reduction = False
    try:
        case = read_case()
        settings, run, fault = case["settings"], case["run"], case["fault"]
        status = main()
    except Exception:
        traceback.print_exc()
        status = 3
    print(f"exit status {status}")
    sys.exit(status)
