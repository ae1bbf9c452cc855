"""The script's part for a Triton kernel's stray access that leaves no trace in any tensor."""

import os
import sys
import traceback
from pathlib import Path
from typing import Any

import torch

from kernelvet.counterexample.show import (
    HERE,
    built,
    case,
    fault,
    leaves,
    mend_interpreter,
    results,
    run,
    settings,
    steer_autotuners,
)


def watch_accesses(strays: list[str]) -> None:
    """Have Triton's interpreter stop at a load or store that is in none of the launch's tensors."""
    from triton.runtime import interpreter

    spans: list[tuple[int, int]] = []
    executor, builder = interpreter.GridExecutor, interpreter.interpreter_builder
    to_host, set_index = executor._init_args_hst, builder.set_grid_idx

    def noting(self: Any, *given: Any) -> Any:
        on_host = to_host(self, *given)
        tensors = (leaf if torch.is_tensor(leaf) else getattr(leaf, "base", 0) for leaf in leaves(on_host, "").values())
        memories = [tensor.untyped_storage() for tensor in tensors if torch.is_tensor(tensor)]
        spans[:] = [(memory.data_ptr(), memory.data_ptr() + memory.nbytes()) for memory in memories]
        return on_host

    def checked(access: Any, verb: str, mask_at: int) -> Any:
        def checking(*given: Any) -> Any:
            addresses, mask = interpreter.np.broadcast_arrays(given[0].data, given[mask_at].data)
            for first, end in spans:
                mask = mask & ((addresses < first) | (addresses >= end))
            if count := int(mask.sum()):
                strays.append(f"{verb} {count} elements outside the launch's tensors")
                raise IndexError(strays[-1])
            return access(*given)

        return checking

    executor._init_args_hst = noting
    builder.create_masked_load = checked(builder.create_masked_load, "reads", 1)
    builder.create_masked_store = checked(builder.create_masked_store, "writes", 2)
    if run["fence"] != "start":  # The interpreter is slow, so the last programs run first.
        builder.set_grid_idx = lambda *index: set_index(*(size - 1 - i for size, i in zip(builder.grid_dim, index)))


def main() -> int:
    os.environ["TRITON_INTERPRET"] = "1"
    print(f"{case['gate']}: {case['message']}\ninput      {case['input']}", flush=True)
    mend_interpreter()
    if fault["autotuned"]:
        steer_autotuners()
    strays: list[str] = []
    watch_accesses(strays)
    try:
        path = Path(sys.argv[1]) if sys.argv[1:] else HERE / "candidate.py"
        results(built(path, settings["entry"], "candidate"), "candidate")
    except Exception as error:
        if not strays:
            raise
        frames = traceback.extract_tb((error.__cause__ or error).__traceback__)
        print(*(f"line {f.lineno:<5} {f.line}" for f in frames if Path(f.filename).name == path.name), sep="\n")
    print(strays[0] if strays else "every load and store lies in one of its launch's tensors")
    return int(bool(strays))
