"""Times gatedscan beside fla and FlashQLA, where they are installed, on one GPU in one run.

    python benchmarks/recurrence_times.py [--shape 4 8192 32 128] [--members kda gdn2] [--out times.jsonl]

Times are medians in ms, with the L2 cache flushed before each call. The floor is every input, output and gradient moved
once in each pass that needs it, at the speed of a copy measured in the same run. Peak memory is what a step allocates,
results included. Weak decay is about -0.05 a token, and strong decay a hundred times that.
"""

import argparse
import json
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch
from recurrence_peers import MEMBERS, Tensors, installed, leaves, operator, ordinary, refusal, setting, step
from torch import Tensor
from triton.testing import do_bench

_DECAYS = {"weak": 1, "strong": 100}
_COLUMNS = ("forward_ms", "backward_ms", "both_ms", "floor_ms", "peak_mib", "first_call_s")


def median_ms(work: Callable[[], Any]) -> float:
    return round(do_bench(work, warmup=25, rep=100, return_mode="median"), 3)


def copy_speed() -> float:
    """Bytes read and written in a millisecond."""
    source, target = (torch.zeros(1 << 30, dtype=torch.uint8, device="cuda") for _ in range(2))
    return 2 * source.nbytes / median_ms(lambda: target.copy_(source))


def measure(function: Callable[..., Tensor], inputs: Tensors, d_output: Tensor) -> dict[str, float]:
    started = time.perf_counter()
    step(function, inputs, d_output)
    torch.cuda.synchronize()
    first_call = time.perf_counter() - started
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    step(function, inputs, d_output)
    peak = torch.cuda.max_memory_allocated() - before
    output = function(**inputs)
    return {
        "forward_ms": median_ms(lambda: function(**inputs)),
        "backward_ms": median_ms(lambda: torch.autograd.grad(output, [*inputs.values()], d_output, retain_graph=True)),
        "both_ms": median_ms(lambda: step(function, inputs, d_output)),
        "peak_mib": peak >> 20,
        "first_call_s": round(first_call, 1),
    }


def rows(members: list[str], shape: list[int]) -> Iterator[dict[str, Any]]:
    speed = copy_speed()
    for member in members:
        weak = ordinary(member, *shape)
        d_output = torch.randn_like(weak["v"])
        floor = round((3 * sum(x.nbytes for x in weak.values()) + 2 * d_output.nbytes) / speed, 3)
        for decay, steepness in _DECAYS.items() if "g" in weak else [("none", 0)]:
            inputs = leaves({name: x * steepness if name == "g" else x for name, x in weak.items()})
            for library in installed(member):
                row = {"member": member, "decay": decay, "library": library, "shape": shape, "floor_ms": floor}
                try:
                    row |= measure(operator(library, member), inputs, d_output)
                except Exception as error:
                    if library == "gatedscan":
                        raise
                    row["refused"] = refusal(error)
                yield row


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--shape", type=int, nargs=4, default=[4, 8192, 32, 128], metavar=("B", "T", "H", "D"))
    parser.add_argument("--members", nargs="+", choices=MEMBERS, default=list(MEMBERS))
    parser.add_argument("--out", type=Path, help="append a line of JSON for each row")
    args = parser.parse_args()
    if not torch.cuda.is_available():
        parser.error("this needs a CUDA device")
    torch.manual_seed(0)
    print(context := setting())
    print(f"{'':36}" + "".join(f"{name:>14}" for name in _COLUMNS))
    for row in rows(args.members, args.shape):
        figures = row.get("refused") or "".join(f"{row[name]:14}" for name in _COLUMNS)
        print(f"{row['member']:18}{row['decay']:8}{row['library']:10}{figures}", flush=True)
        if args.out:
            with args.out.open("a") as out:
                print(json.dumps({"format": 1, **row, **context}), file=out)


if __name__ == "__main__":
    main()
