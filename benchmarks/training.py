"""Trains every member through the native backward, the PyTorch path and fla, from one seed, and compares them.

    python benchmarks/training.py --out rows.jsonl --plot curves.png
    python benchmarks/training.py --out rows.jsonl --plot curves.png --stages    # only report on those rows

curves  Text: twice natively, once through the PyTorch path on the same device, and once through fla if it is
        installed. Recall: the delta rules, natively. These runs share the GPU, so their speeds mean nothing, and fla
        does not tune for them.
speed   Whole optimiser steps at a larger size, one process at a time: native, portable and fla.

The speed stage's kernels are built during the curves. fla keeps no tuning from that busy time: it takes what Triton's
cache already has, and tunes the rest with the GPU to itself. Its guard against SSD's backward on Hopper is lifted.
A later row replaces an earlier one in the report.
On a CPU the PyTorch path stands in for the native one, which tries the script and shows nothing of the kernels.
Exits with 1 unless each member ends within 1% of the PyTorch path and repeats its bits, and the delta rules recall 99%.
"""

import argparse
import contextlib
import importlib
import importlib.util
import json
import os
import statistics
import subprocess
import sys
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor, as_completed
from pathlib import Path
from typing import Any, NamedTuple
from unittest import mock

import recurrence_tuning
import torch
import training_report
from recurrence_peers import guard_lifted, refusal
from triton.runtime.cache import FileCacheManager

from gatedscan import engine, last_backend
from gatedscan.nn.members import MEMBERS, member_named
from gatedscan.training.options import Options
from gatedscan.training.runs import Run
from gatedscan.training.trainer import Trainer

# Every sequence has more than one chunk.
_SHARED = {"heads": 4, "head_size": 128, "dtype": "bfloat16", "learning_rate": 3e-3}
_SIZES: dict[str, dict[str, Any]] = {
    # At 3e-3, the PyTorch path ends up to 2% from itself if its first weights are moved by 1e-5 of their size.
    "text": {"steps": 500, "batch": 8, "length": 256, "width": 256, "depth": 2, "learning_rate": 1e-3},
    "recall": {"steps": 600, "batch": 32, "length": 96, "width": 128, "depth": 1},
    "speed": {"steps": 13, "batch": 4, "length": 8192, "width": 1024, "depth": 2, "heads": 32},
}
_SIZES["compile"] = _SIZES["speed"] | {"steps": 1, "length": 128}
_TINY = {"steps": 5, "batch": 1, "length": 66, "width": 16, "depth": 1, "heads": 1}
_UNTIMED_STEPS = 3
_CURVES_SHARE = 0.7  # of the time limit, when the speeds are still to come
_MARK = "row: "
Row = dict[str, Any]


class Job(NamedTuple):
    kind: str  # a key of _SIZES; "compile" readies the kernels for "speed" and gives no row
    member: str
    path: str
    repeat: int = 0


@contextlib.contextmanager
def through(path: str, member: str, tuned: bool) -> Iterator[None]:
    if path == "pytorch":
        with mock.patch.object(engine, "_kernels_serve", lambda q: False):
            yield
    elif path == "fla":
        function = getattr(
            importlib.import_module(f"fla.ops.{member}" if tuned else "recurrence_pinned"), f"chunk_{member}"
        )
        theirs = MEMBERS[member]._replace(chunk=lambda *inputs, backend, **options: function(*inputs, **options))
        with mock.patch.dict(MEMBERS, {member: theirs}), guard_lifted(path, member):
            yield
    else:
        yield


@contextlib.contextmanager
def tuning_forgotten() -> Iterator[None]:
    put = FileCacheManager.put

    def unless_tuning(cache: Any, data: Any, name: str, binary: bool = True) -> Any:
        return None if name.endswith(".autotune.json") else put(cache, data, name, binary)

    with mock.patch.object(FileCacheManager, "put", unless_tuning):
        yield


def perform(job: Job, args: argparse.Namespace) -> Row:
    ours = job.path if job.path in ("native", "portable") else None
    sizes = _SHARED | _SIZES[job.kind] | (_TINY if args.tiny else {})
    task = "recall" if job.kind == "recall" else "text"
    run = Run(Options.choose(job.member, task, args.device, backend=ours, seed=args.seed, **sizes), sample=False)
    with through(job.path, job.member, tuned=job.kind in ("compile", "speed")):
        if job.kind in ("text", "recall"):
            found = {name: value for name, value in run.train().items() if name != "tokens_per_second"}
        else:
            found = {name: value for name, value in run.record.items() if name in ("options", "parameters", "machine")}
            found |= speed(Trainer(run.options, run.task), run.options.steps)
    if not found.get("fault") and last_backend() != ours:
        raise RuntimeError(f"{job.path} was asked for, and gatedscan's last backward pass was {last_backend()}")
    peer = {"fla": importlib.import_module("fla").__version__} if job.path == "fla" else {}
    return found | peer | {"backend": job.path}


def speed(trainer: Trainer, steps: int) -> Row:
    seconds = []
    for _ in range(steps):
        started = time.perf_counter()
        trainer.step()
        seconds.append(time.perf_counter() - started)
    median = statistics.median(seconds[_UNTIMED_STEPS:] or seconds)
    return {"tokens_per_second": round(trainer.options.batch * trainer.options.length / median)}


def work(args: argparse.Namespace) -> None:
    """In a process of its own, whose jobs all take one path."""
    torch.set_num_threads(1)
    if args.tuned:
        recurrence_tuning.restrict(recurrence_tuning.shortlists(args.tuned))
    for job in (Job(*fields) for fields in json.loads(args.jobs)):
        recurrence_tuning.forget()
        try:
            with contextlib.nullcontext() if job.kind == "speed" else tuning_forgotten():
                found = perform(job, args)
        except Exception as error:
            found = {"fault": refusal(error)}
        print(f"\n{_MARK}{json.dumps(found)}", flush=True)
        torch.cuda.empty_cache()


def in_a_process(jobs: list[Job], deadline: float) -> list[Row]:
    """A row for each job, however the process ends."""
    command = [sys.executable, __file__, *sys.argv[1:], "--jobs", json.dumps(jobs)]
    try:
        ended = subprocess.run(command, capture_output=True, timeout=max(deadline - time.monotonic(), 0))
        printed, last_words = ended.stdout, ended.stderr.decode(errors="replace").strip()[-300:]
        fault = f"its process ended with status {ended.returncode}: {last_words}"
    except subprocess.TimeoutExpired as error:
        printed, fault = error.stdout or b"", "out of time"
    lines = printed.decode(errors="replace").split("\n")[:-1]
    found = [json.loads(line.removeprefix(_MARK)) for line in lines if line.startswith(_MARK)]
    found += [{"fault": fault}] * (len(jobs) - len(found))
    return [{**job._asdict(), **row, "format": 1} for job, row in zip(jobs, found) if job.kind != "compile"]


def plan(members: list[str], device: str, fla: bool, timed: bool) -> dict[str, list[list[Job]]]:
    """For each stage, the jobs of each process. The slowest start first."""
    subject = "native" if device == "cuda" else "pytorch"
    peers, others = ["fla"] * fla, ["portable"] * (device == "cuda")

    def ready(member: str, path: str) -> list[Job]:
        return [Job("compile", member, path)] * (timed and device == "cuda")

    curves = [jobs for path in peers for member in members if (jobs := ready(member, path))]
    curves += [[*ready(member, subject), Job("text", member, subject)] for member in members]
    curves += [[Job("text", member, path)] for path in peers for member in members]
    curves += [[Job("text", member, "pytorch")] for member in members if subject != "pytorch"]
    curves += [[Job("recall", member, subject)] for member in members if MEMBERS[member].gates]
    curves += [[Job("text", member, subject, repeat=1)] for member in members]
    curves += [jobs for path in others for member in members if (jobs := ready(member, path))]
    speeds = [[Job("speed", member, path) for member in members] for path in (subject, *peers, *others)]
    return {"curves": curves, "speed": speeds}


def measure(args: argparse.Namespace) -> None:
    started, timed = time.monotonic(), "speed" in args.stages
    fla = not args.no_fla and importlib.util.find_spec("fla") is not None
    for stage, processes in plan(args.members, args.device, fla, timed).items():
        if stage not in args.stages:
            continue
        deadline = started + args.time_limit * (_CURVES_SHARE if stage == "curves" and timed else 1)
        pool = ThreadPoolExecutor(args.processes if stage == "curves" else 1)
        try:
            for future in as_completed([pool.submit(in_a_process, jobs, deadline) for jobs in processes]):
                for row in future.result():
                    with args.out.open("a") as out:
                        print(json.dumps(row), file=out)
                    what = f"{row['kind']:8}{row['member']:18}{row['path']:10}{row.get('fault') or 'done'}"
                    print(f"{time.monotonic() - started:4.0f} s  {what}", flush=True)
        finally:
            pool.shutdown(cancel_futures=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--out", type=Path, default=Path("training.jsonl"), help="append a line of JSON for each run")
    parser.add_argument("--plot", type=Path, help="draw the curves of all the rows in --out")
    parser.add_argument("--members", nargs="+", type=member_named, default=list(MEMBERS))
    parser.add_argument("--stages", nargs="*", choices=["curves", "speed"], default=["curves", "speed"])
    parser.add_argument("--device", choices=["cuda", "cpu"], default="cuda")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--no-fla", action="store_true", help="leave fla out, though it is installed")
    parser.add_argument("--tuned", type=Path, help="a Triton cache in which fla has tuned: see recurrence_tuning.py")
    parser.add_argument("--tiny", action="store_true", help="a few steps of a very small model, to try the script")
    parser.add_argument("--processes", type=int, default=len(os.sched_getaffinity(0)), help="at once, for the curves")
    parser.add_argument("--time-limit", type=float, default=540, help="seconds, after which runs are given up")
    parser.add_argument("--jobs", help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.jobs:
        return work(args)
    if args.stages and args.device == "cuda" and not torch.cuda.is_available():
        parser.error("this needs a CUDA device; to try the script without one, pass --device cpu --tiny")
    if args.processes < 1 or not 0 < args.time_limit < 1e6:
        parser.error("--processes and --time-limit must be positive")
    if args.tuned and not recurrence_tuning.shortlists(args.tuned):
        parser.error(f"{args.tuned} holds no tuning")
    try:
        args.out.open("a" if args.stages else "r").close()
    except OSError as error:
        parser.error(f"cannot open {args.out}: {error.strerror}")

    measure(args)
    rows = training_report.Rows(args.out)
    print(training_report.table(rows, args.members))
    failures = [failure for member in args.members for failure in training_report.failures(rows, member)]
    print("\n".join(failures))
    if args.plot:
        training_report.plot(rows, args.members, args.plot)
    sys.exit(bool(failures))


if __name__ == "__main__":
    main()
