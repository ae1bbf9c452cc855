"""Times gatedscan beside fla and FlashQLA, where they are installed, on one GPU in one run.

    python benchmarks/recurrence_times.py [--cases batch long] [--members kda gdn2] [--alone] [--out times.jsonl]

Times are medians in ms, with the L2 cache flushed before each call. The floor is every input, output and gradient moved
once in each pass that needs it, at the speed of a copy measured in the same run. Peak memory is what a step allocates,
results included. Weak decay is about -0.05 a token, and strong decay a hundred times that. Our rows also list each
kernel's time, from PyTorch's profiler. fla's refusal of SSD's backward on Hopper is lifted: its result may be wrong.
Decoding is timed as a plain call, where the host may set the pace, and in a CUDA graph, as servers run it.
"""

import argparse
import functools
import itertools
import json
import statistics
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import recurrence_tuning
import torch
from recurrence_peers import (
    DEVICE,
    MEMBERS,
    Tensors,
    guard_lifted,
    installed,
    leaves,
    operator,
    ordinary,
    refusal,
    setting,
    step,
)
from torch import Tensor
from triton.testing import do_bench, do_bench_cudagraph


class Case(NamedTuple):
    batch: int
    length: int
    heads: int
    keys: int = 128
    values: int = 128
    packed: tuple[int, ...] = ()  # the sequences' lengths. GDN and KDA then have two value heads to a key head.


CASES = {
    "batch": Case(4, 8192, 32),
    "long": Case(1, 32768, 32),
    "packed": Case(1, 32768, 32, packed=(8192, 1000, 4096, 6000, 2500, 7000, 500, 3480)),
    "small": Case(2, 2048, 16),
    "narrow": Case(1, 65536, 4),
    "olmo": Case(4, 8192, 30, 96, 192),
    "decoding": Case(64, 1, 32),
    **{f"T={2**power}": Case(1, 2**power, 32) for power in range(13, 18)},
}
_DECAYS = {"weak": 1, "strong": 100}
_TURNS = 15
_COLUMNS = ("forward_ms", "graph_ms", "backward_ms", "both_ms", "floor_ms", "peak_mib", "first_call_s")
Row = dict[str, Any]


def median_ms(work: Callable[[], Any]) -> float:
    return round(do_bench(work, warmup=10, rep=50, return_mode="median"), 3)


def copy_speed() -> float:
    """Bytes read and written in a millisecond."""
    source, target = (torch.zeros(1 << 30, dtype=torch.uint8, device=DEVICE) for _ in range(2))
    return 2 * source.nbytes / median_ms(lambda: target.copy_(source))


def arguments(member: str, case: Case) -> tuple[Tensors, dict[str, Any]]:
    """The inputs that get gradients, and the other arguments of `operator`."""
    inputs, options = ordinary(member, *case[:5]), {}
    if case.packed:
        options["cu_seqlens"] = torch.tensor([0, *itertools.accumulate(case.packed)], device=DEVICE)
        if member in ("gated_delta_rule", "kda"):
            inputs |= {name: inputs[name][:, :, ::2].contiguous() for name in "qk"}
    if case.length == 1:
        state = torch.randn(case.batch, case.heads, case.keys, case.values, device=DEVICE)
        options |= {"form": "fused_recurrent", "initial_state": state, "output_final_state": True}
    return inputs, options


def kernel_times(work: Callable[[], Any]) -> list[tuple[str, float]]:
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        work()
        torch.cuda.synchronize()
    kernels = [event for event in profile.events() if event.device_type == torch.autograd.DeviceType.CUDA]
    return [(event.name[:40], round(event.device_time / 1e3, 3)) for event in kernels]


def measure(function: Callable[..., Tensor], inputs: Tensors, d_output: Tensor, profiled: bool) -> Row:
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
        **({"kernels": kernel_times(lambda: step(function, inputs, d_output))} if profiled else {}),
    }


def decoding(calls: dict[str, Callable[[], Any]]) -> dict[str, Row]:
    """The libraries take turns, since a host's speed drifts."""
    turns = [[do_bench(call, warmup=1, rep=10, return_mode="median") for call in calls.values()] for _ in range(_TURNS)]
    return {
        library: {
            "forward_ms": round(statistics.median(times), 4),
            "graph_ms": round(do_bench_cudagraph(call, rep=10, return_mode="median"), 4),
        }
        for (library, call), times in zip(calls.items(), zip(*turns))
    }


def rows(member: str, case: Case, libraries: list[str], speed: float) -> Iterator[Row]:
    weak, options = arguments(member, case)
    d_output = torch.randn_like(weak["v"])
    floor = round((3 * sum(x.nbytes for x in weak.values()) + 2 * d_output.nbytes) / speed, 3)
    for decay, steepness in _DECAYS.items() if "g" in weak else [("none", 0)]:
        inputs = {name: x * steepness if name == "g" else x for name, x in weak.items()}
        setup = {"member": member, "decay": decay, "shape": case}
        decoders: dict[str, Callable[[], Any]] = {}
        for library in libraries:
            row: Row = setup | {"library": library}
            try:
                function = operator(library, member, **options)
                if case.length == 1:
                    function(**inputs)
                    decoders[library] = functools.partial(function, **inputs)
                    continue
                with guard_lifted(library, member):
                    row |= {"floor_ms": floor} | measure(function, leaves(inputs), d_output, library == "gatedscan")
            except Exception as error:
                if library == "gatedscan":
                    raise
                row["refused"] = refusal(error)
            yield row
        yield from (setup | {"library": library} | times for library, times in decoding(decoders).items())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--cases", nargs="+", choices=CASES, default=["batch", "long", "packed"])
    parser.add_argument("--members", nargs="+", choices=MEMBERS, default=list(MEMBERS))
    parser.add_argument("--alone", action="store_true", help="leave the peers out; they take minutes to tune")
    parser.add_argument("--tuned", type=Path, help="a Triton cache in which fla has tuned: see recurrence_tuning.py")
    parser.add_argument("--out", type=Path, help="append a line of JSON for each row")
    args = parser.parse_args()
    if not torch.cuda.is_available():
        parser.error("this needs a CUDA device")
    if args.tuned:
        if not (lists := recurrence_tuning.shortlists(args.tuned)):
            parser.error(f"{args.tuned} holds no tuning")
        recurrence_tuning.restrict(lists)
    torch.manual_seed(0)
    print(context := setting() | {"tuning": "shortlist" if args.tuned else "full"})
    print(f"{'':46}" + "".join(f"{name:>14}" for name in _COLUMNS))
    speed = copy_speed()
    for case, member in itertools.product(args.cases, args.members):
        recurrence_tuning.forget()
        for row in rows(member, CASES[case], installed(member)[: 1 if args.alone else None], speed):
            figures = row.get("refused") or "".join(f"{row.get(name, ''):14}" for name in _COLUMNS)
            print(f"{case:10}{member:18}{row['decay']:8}{row['library']:10}{figures}", flush=True)
            if args.out:
                with args.out.open("a") as out:
                    print(json.dumps({"format": 2, "case": case, **row, **context}), file=out)


if __name__ == "__main__":
    main()
