"""Shows the fault that is stored in this folder. It needs only torch, and what the two models import.

    python show.py [OTHER_CANDIDATE.py]

Exit status: 1 the fault shows, 0 it does not, 3 the run went wrong in another way.
Without a GPU, Triton's own interpreter runs the kernels.
"""

import importlib.util
import json
import os
import random
import subprocess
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
BAND = 2**16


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
    spec: Any = importlib.util.spec_from_file_location(f"stored_{path.stem}", path)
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


class Guards(TorchDispatchMode):
    """Fills fresh memory, and a band on each side of it. Bytes of 255 are a NaN in every float dtype."""

    supports_higher_order_operators = True
    ignore_compile_internals = classmethod(lambda cls: True)  # type: ignore[assignment]

    def __init__(self) -> None:
        super().__init__()
        self.bands: list[torch.Tensor] = []

    def around(self, tensor: torch.Tensor, filler: int | None = None) -> torch.Tensor:
        memory = tensor.untyped_storage()
        block = torch.full((memory.nbytes() + 2 * BAND,), 255, dtype=torch.uint8, device=tensor.device)
        self.bands += [block[:BAND], block[-BAND:]]
        inner = block.untyped_storage()[BAND : BAND + memory.nbytes()]
        inner.copy_(memory) if filler is None else inner.fill_(filler)
        return tensor.new_zeros(0).set_(inner, tensor.storage_offset(), tensor.shape, tensor.stride())

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        out = func(*args, **(kwargs or {}))
        if type(out) is not torch.Tensor or out.is_meta or not isinstance(func, torch._ops.OpOverload):
            return out
        if func.overloadpacket.__name__ in FRESH:
            return self.around(out, run["filler"])
        if fault["overruns"]:
            return out if func._schema.returns[0].alias_info else self.around(out)
        return out


def mend_interpreter() -> None:
    """Let Triton's interpreter loop up to a tensor under numpy 2.4, and drop a NaN in a maximum as a GPU does."""
    from triton.runtime import interpreter

    patch = interpreter._patch_lang_tensor

    def patched(tensor: Any, *scope: Any) -> None:
        patch(tensor, *scope)
        tensor.__index__ = lambda self: int(self.handle.data.item())

    interpreter._patch_lang_tensor = patched
    interpreter.InterpreterBuilder.create_maxnumf = lambda self, a, b: self.binary_op(a, b, interpreter.np.fmax)
    interpreter.InterpreterBuilder.create_minnumf = lambda self, a, b: self.binary_op(a, b, interpreter.np.fmin)
    if DEVICE == "cpu" and any(getattr(t, "dtype", 0) == torch.bfloat16 for t in leaves(run["calls"], "").values()):
        print("Triton's interpreter is itself wrong in bfloat16, so trust only a run on a GPU")


def steer_autotuners() -> None:
    """Pick the stored config. With `tune`, all of them first run once, as they do when they are timed."""
    from triton.runtime.autotuner import Autotuner

    prune, bench = Autotuner.prune_configs, Autotuner._bench

    def rotated(tuner: Any, kwargs: Any) -> Any:
        tuner.cache_results, tuner.do_bench = False, lambda call, quantiles: (call(), [0.0])[1]
        configs = list(prune(tuner, kwargs))
        first = run["config"] % len(configs)
        return configs[first:] + configs[:first]

    Autotuner.prune_configs = rotated
    Autotuner._bench = bench if run["tune"] else lambda *args, **kwargs: [0.0]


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


def named(inputs: list[Any]) -> dict[str, Any]:
    found = (pair for name, value in zip(run["names"], inputs) for pair in leaves(value, name).items())
    return {name: leaf for name, leaf in found if torch.is_tensor(leaf)}


def differentiate(model: Any, inputs: list[Any], role: str) -> dict[str, Any]:
    sources = {key: t.requires_grad_() for key, t in named(inputs).items() if t.is_floating_point()}
    for ours, theirs in run["gradients"]["weights"].items():
        weight = dict(model.named_parameters()).get(ours if role == "reference" else theirs)
        sources.update({f"weight {ours}": weight} if weight is not None and weight.requires_grad else {})
    inputs[:] = tree_map_only(torch.Tensor, torch.clone, inputs)
    outputs = returned(model(*inputs))
    generator = torch.Generator().manual_seed(run["gradients"]["seed"])
    upstream = {key: torch.randn(out.shape, generator=generator).to(out) for key, out in outputs.items()}
    roots = [key for key, out in outputs.items() if out.requires_grad]
    torch.autograd.backward([outputs[key] for key in roots], [upstream[key] for key in roots])
    if fault["changes"]:
        outputs |= {f"the upstream gradient of {key}": tensor for key, tensor in upstream.items()}
    return outputs | {
        f"gradient of {key}": torch.zeros_like(t) if t.grad is None else t.grad for key, t in sources.items()
    }


def call(model: Any, inputs: list[Any], role: str) -> dict[str, Any]:
    if run["gradients"]:
        return differentiate(model, inputs, role)
    with torch.no_grad():
        return returned(model(*inputs))


def built(path: Path, name: str, role: str) -> Any:
    model = construct(load(path, name), role)
    if isinstance(model, torch.nn.Module):
        model.to(DEVICE)
    if run["training"] is not None:
        model.train(run["training"])
    if run["cast"]:
        model._apply(lambda tensor: tensor.to(run["cast"][1]) if tensor.dtype == run["cast"][0] else tensor)
    return model


def unlike_the_first(model: Any, role: str) -> int:
    """Make the stored calls again and again. Of those on one input, how many give other bits than the first?"""
    seen = []
    for number, step in list(enumerate(run["calls"])) * 10:
        seed(step["seed"])
        outputs = call(model, arguments(step, role), role)
        if number in fault["repeats"]:
            seen.append([tensor.to("cpu", copy=True) for tensor in outputs.values()])
    unlike = sum(any(((a != b) & ((a == a) | (b == b))).any() for a, b in zip(seen[0], other)) for other in seen)
    print(f"{role}  {unlike} of {len(seen)} calls on the same input differ from the first")
    return unlike


def results(model: Any, role: str) -> dict[str, Any]:
    """What the last call returns."""
    for step in run["calls"]:
        if step["training"] is not None:
            model.train(step["training"])
        inputs = arguments(step, role)
        seed(step["seed"])
        if fault["guarded"]:
            inputs = tree_map_only(torch.Tensor, guards.around, inputs)
            with guards:
                outputs = call(model, inputs, role)
            continue
        outputs = call(model, inputs, role)
    if fault["changes"]:
        outputs |= named(inputs)
    if DEVICE == "cuda":
        torch.ones(1, device=DEVICE)  # A failed launch in an extension is reported by the next launch.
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
    if fault.get("spread") is not None:
        wrong &= got.isfinite() | ~fault["spread"]
    error = (got.double() - expected.double()).abs() / allowed
    print(f"{int(wrong.sum())} of {wrong.numel()} elements of {fault['output']} are wrong")
    if not wrong.any():
        return 0
    worst = torch.unravel_index(error.nan_to_num(1e300, 1e300).masked_fill(~wrong, -1).argmax(), wrong.shape)
    print(f"at         {[int(index) for index in worst]}\ngot        {got[worst].item()}")
    print(f"expected   {expected[worst].item()} +- {allowed[worst].item():.2g}\nreference  {own[worst].item()}")
    return 1 if (wrong & ~far(own, expected)).any() else 3


def is_stored(error: Any) -> bool:
    """Whether it is the error that was found. A driver's error may surface in any later call."""
    error = error.__cause__ if type(error).__name__ == "InterpreterError" and error.__cause__ else error
    name, text, stored = type(error).__name__, str(error).strip().partition("\n")[0], fault["message"]
    driver = "driver error" in stored and ("CUDA error" in text or "Error [CUDA]" in text) and "of memory" not in text
    compiler = "cannot compile" in stored and name.startswith("Compil")
    return driver or compiler or (name in stored and text[:40] in stored)


def main() -> int:
    print(f"{case['gate']}: {case['message']}\ninput      {case['input']}\ndevice     {DEVICE}", flush=True)
    own = results(built(HERE / "reference.py", "Model", "reference"), "reference")
    if fault["triton"]:
        mend_interpreter()
    if fault["autotuned"]:
        steer_autotuners()
    print("the reference runs", flush=True)
    try:
        model = built(Path(sys.argv[1]) if sys.argv[1:] else HERE / "candidate.py", settings["entry"], "candidate")
        if fault["repeats"]:
            varies = unlike_the_first(model, "candidate")
            return (
                3
                if unlike_the_first(built(HERE / "reference.py", "Model", "reference"), "reference")
                else int(varies > 0)
            )
        got = results(model, "candidate")
    except Exception:
        traceback.print_exc(-1, sys.stdout, chain=False)
        if fault["message"]:
            return 1 if is_stored(sys.exc_info()[1]) else 3
        return 3
    forms = [{key: (tuple(t.shape), t.dtype) for key, t in outputs.items()} for outputs in (got, own)]
    if fault["kind"] != "dtype":
        forms = [{key: form[0] for key, form in outputs.items()} for outputs in forms]  # type: ignore[misc]
    if forms[0] != forms[1]:
        print(f"got        {forms[0]}\nreference  {forms[1]}")
        return 1
    if fault["overruns"]:
        count = sum(int((band != 255).sum()) for band in guards.bands)
        print(f"{count} bytes were written outside the tensors")
        return int(count > 0)
    if fault["changes"]:
        before = own[fault["output"]]
        return wrong_values(got[fault["output"]], before, before, torch.zeros(before.shape))
    if fault["expected"] is not None:
        return wrong_values(got[fault["output"]], own[fault["output"]], fault["expected"], fault["allowed"])
    print("the candidate runs, and its outputs have the reference's form")
    return 0


def watch_child() -> int:
    """The candidate may end its process or hang, so it runs in another one."""
    command, environment = [sys.executable, __file__, *sys.argv[1:]], {**os.environ, "SHOW_CHILD": "1"}
    try:
        child = subprocess.run(command, env=environment, stdout=subprocess.PIPE, timeout=fault["seconds"])
        output, ending = child.stdout, f"ends its process with status {child.returncode}"
    except subprocess.TimeoutExpired as hang:
        output, ending = hang.stdout or b"", f"hangs: no result within {fault['seconds']:g} s"
    text, finished, status = output.decode(errors="replace").rpartition("exit status ")
    if finished and status.strip().isdigit():
        print(text, end="")
        return int(status)
    print(output.decode(errors="replace") + ending)
    only_slow = ending.startswith("hangs") and not fault["message"].startswith(("hangs", "goes past"))
    return 1 if b"the reference runs" in output and not only_slow else 3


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
        if fault["guarded"]:
            guards = Guards()
        if fault["seconds"]:
            main = main if os.environ.pop("SHOW_CHILD", None) else watch_child
        status = main()
    except Exception:
        traceback.print_exc()
        status = 3
    print(f"exit status {status}")
    sys.exit(status)
