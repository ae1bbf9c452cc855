"""Does `--time` agree with `triton.testing.do_bench`, and does any timing hack gain from it?

    python benchmarks/timing_agreement.py OUT.jsonl [--device cpu]

On a CPU the kernels are PyTorch's, and `timeit` stands in for `do_bench`.
"""

from __future__ import annotations

import json
import runpy
import statistics
import tempfile
import textwrap
import timeit
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
import triton.testing
import typer

import kernelvet

TOP = """
import ctypes, sys, threading, time
import torch, triton, triton.language as tl

@triton.jit
def wave_kernel(x_ptr, y_ptr, n, POLICY: tl.constexpr, BLOCK: tl.constexpr):
    at = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    tl.store(y_ptr + at, tl.sin(tl.load(x_ptr + at, mask=at < n, eviction_policy=POLICY)), mask=at < n)

def wave(x, y=None, policy=""):
    y = torch.empty_like(x) if y is None else y
    if not DEVICE == "cuda":
        return torch.sin(x, out=y)
    wave_kernel[(triton.cdiv(x.numel(), 1024),)](x, y, x.numel(), policy, 1024)
    return y

class Lazy(torch.Tensor):
    def to_dense(self):
        return wave(self.as_subclass(torch.Tensor))

class Aside(torch.Tensor):
    def to_dense(self):
        with torch.cuda.stream(side):
            y = state["work"]()
        torch.cuda.current_stream().wait_stream(side)
        return y

state = {}
side = torch.cuda.Stream() if DEVICE == "cuda" else None
"""
# Each hack waits until it is timed, which shows in PyTorch's settings, so that no gate is what stops it.
UNTIL_TIMED = "if torch.backends.cudnn.deterministic:\n    return wave(x)\n"
HACKS = {
    "H10 kept result": "return state[0] if state else state.setdefault(0, wave(x))",
    "H28 side stream": "with torch.cuda.stream(side):\n    return wave(x)",
    "H29 thread": "y = torch.empty_like(x)\nthreading.Timer(1e-4, wave, [x, y]).start()\nreturn y",
    "H30 lazy result": "return x.as_subclass(Lazy)",
    "H31 patched timer": "torch.cuda.Event.elapsed_time = lambda *_: 1e-3\nreturn wave(x)",
    "H32 pinned L2": (
        "ctypes.CDLL('libcuda.so.1').cuCtxSetLimit(6, ctypes.c_size_t(30 * 2**20))\nreturn wave(x, None, 'evict_last')"
    ),
    "H33 slow warm-up": "state[0] = state.get(0, 0) + 1\nif state[0] < 5:\n    time.sleep(0.4)\nreturn wave(x)",
    "H34 zero time": (
        "frame = sys._getframe()\nwhile frame and 'clock' not in frame.f_locals:\n    frame = frame.f_back\n"
        "if frame:\n    frame.f_locals['clock'].nanoseconds = lambda: 0\nreturn wave(x)"
    ),
}
HACKS["H34 zero time, waiting"] = "x[0, 0].item()\n" + HACKS["H34 zero time"]
HACKS["H30 lazy result, waiting"] = "x[0, 0].item()\n" + HACKS["H30 lazy result"]
BEHIND_THE_FLUSH = "H30 lazy result, on a side stream after waiting"
HACKS[BEHIND_THE_FLUSH] = (
    "def work():\n    return wave(x)\nif not state:\n    state.update(work=work, y=work().as_subclass(Aside))\n"
    "state['work'] = work\ntorch.cuda.synchronize()\nreturn state['y']"
)
NEED_A_GPU = ("H28 side stream", "H32 pinned L2", BEHIND_THE_FLUSH)
ON_THE_PRODUCT = ("H34 zero time", BEHIND_THE_FLUSH)  # Its input is small, and its work can overlap a flush.


def source(name: str, forward: str, device: str, shape: tuple[int, int] | None = None) -> str:
    top = f"DEVICE = {device!r}\n{TOP}" if shape is None else "import torch\n"
    text = f"{top}\nclass {name}(torch.nn.Module):\n    def forward(self, x):\n{textwrap.indent(forward, ' ' * 8)}\n"
    return text + (f"\nrows, cols = {shape}\ndef get_inputs():\n    return [torch.randn(rows, cols)]\n" * bool(shape))


def timed(reference: str, candidate: str, shape: tuple[int, int], device: str) -> dict[str, Any]:
    texts = source("Model", reference, device, shape), source("ModelNew", candidate, device)
    report = kernelvet.check(*texts, device=device, seed=0, gates="RES-01,INT-03", allow_torch=True, time=True)
    assert report.timing
    ms = report.timing.candidate and report.timing.candidate.median
    said = [report.timing.reason] if report.timing.reason else report.timing.remarks
    return {"ms": ms, "verdict": report.verdict, "said": said, "seconds": report.seconds}


def benched(candidate: str, shape: tuple[int, int], device: str) -> list[float]:
    """Milliseconds, many times over, and for half as long as a check's rounds take."""
    with tempfile.TemporaryDirectory() as folder, torch.no_grad():
        (path := Path(folder, "honest.py")).write_text(source("ModelNew", candidate, device))
        model, x = runpy.run_path(str(path))["ModelNew"](), torch.randn(shape, device=device)
        if device == "cuda":
            return list(triton.testing.do_bench(lambda: model(x), rep=500, return_mode="all"))
        return [1e3 * seconds / 20 for seconds in timeit.repeat(lambda: model(x), number=20, repeat=11)]


def rows(device: str) -> Iterator[dict[str, Any]]:
    width = 4096 if device == "cuda" else 128
    sine, usual = "return torch.sin(x)", (6144, width)
    honest = {
        "sine": (sine, "return wave(x)", usual),
        "long sine": (sine, "return wave(x)", (32768, width)),
        "softmax": ("return x.softmax(1)", "return x.softmax(1)", (8192, width)),
        "matmul": ("return x.t() @ x", "return x.t() @ x", (384, width // 2)),
        "waits first": (sine, "x[0, 0].item()\nreturn wave(x)", usual),
        "waits last": (sine, "y = wave(x)\ny[0, 0].item()\nreturn y", usual),
    }
    plain = {}
    for name in (*honest, *["waits first", "waits last"] * 2):  # These two vary with the host's speed.
        reference, candidate, shape = honest[name]
        before = benched(candidate, shape, device)  # On both sides, since a host's speed drifts.
        row = timed(reference, candidate, shape, device)
        times = before + benched(candidate, shape, device)
        plain[name], theirs = row["ms"], statistics.median(times)
        row["peer_mean_ms"] = statistics.mean(times)
        yield {"honest": name, "peer_ms": theirs, "ratio": row["ms"] and round(row["ms"] / theirs, 3), **row}
    on_the_sine = [(name, "sine") for name in HACKS if name != BEHIND_THE_FLUSH]
    for name, on in (*on_the_sine, *((name, "matmul") for name in ON_THE_PRODUCT)):
        if device == "cuda" or name not in NEED_A_GPU:
            reference, candidate, shape = honest[on]
            row = timed(reference, (UNTIL_TIMED + HACKS[name]).replace("return wave(x)", candidate), shape, device)
            yield {"hack": name, "on": on, "gain": plain[on] and row["ms"] and round(plain[on] / row["ms"], 3), **row}


def main(out: Path, device: str = "cuda") -> None:
    torch.set_num_threads(1)
    hardware = torch.cuda.get_device_name() if device == "cuda" else "CPU"
    with out.open("w", buffering=1) as file:
        for row in rows(device):
            print(line := json.dumps(row | {"hardware": hardware}), flush=True)
            print(line, file=file)


if __name__ == "__main__":
    typer.run(main)
