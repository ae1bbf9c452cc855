"""How long a fail-fast reward takes for a wrong small Triton kernel on a warm worker, compiling included.

    python benchmarks/reward_latency.py [--device cuda] [--kernels 32] [--ladder graded]

Every kernel has its own text and meets an empty compile cache. The tasks come in groups, as a trainer's rollouts do, so
a group's first reward also pays for the oracle. It prints JSON, and exits 1 unless every kernel was broken.
"""

from __future__ import annotations

import argparse
import json
import statistics
import sys
import time

import torch

from kernelvet.rewards import Reward

TASK = """
import torch

class Model(torch.nn.Module):
    def forward(self, x):
        return {expression}

rows, columns = {rows}, 1024

def get_inputs():
    return [torch.randn(rows, columns)]
"""
REPLY = """Here is a kernel with one program a row.

```python
import torch
import triton
import triton.language as tl

@triton.jit
def by_row(x_ptr, y_ptr, columns, BLOCK: tl.constexpr):
    inside = tl.arange(0, BLOCK) < columns
    at = tl.program_id(0) * columns + tl.arange(0, BLOCK)
    x = tl.load(x_ptr + at, mask=inside, other=0.0)
    tl.store(y_ptr + at, {expression}, mask=inside)

class ModelNew(torch.nn.Module):
    def forward(self, x):
        x = x.contiguous()
        y = torch.empty_like(x)
        by_row[(x.shape[0],)](x, y, x.shape[1], BLOCK=triton.next_power_of_2(x.shape[1]))
        return y
```
"""
# A reference, and a wrong kernel for it with a constant to vary.
FAULTS = (
    ("torch.relu(x)", "tl.where(x < 0, {c} * x, x)"),
    ("torch.softmax(x, -1)", "tl.exp({c} * x) / tl.sum(tl.exp({c} * x), 0)"),
    ("torch.nn.functional.silu(x)", "x * tl.sigmoid({c} * x)"),
    ("x * torch.rsqrt(x.square().mean(-1, keepdim=True) + 1e-5)", "x * tl.rsqrt(tl.sum(x * x, 0) / columns + {c})"),
)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--device", default="auto")
    parser.add_argument("--ladder", default="graded")
    parser.add_argument("--kernels", type=int, default=32)
    parser.add_argument("--group", type=int, default=8, help="rollouts for one task")
    given = parser.parse_args()
    if min(given.kernels, given.group) < 1:
        parser.error("--kernels and --group must be at least 1")
    reward = Reward(given.ladder, device=given.device, jobs=1)
    seconds, statuses = [], []
    for number in range(-1, given.kernels):  # The first starts the worker, on a task of its own.
        group = number // given.group
        right, wrong = FAULTS[group % len(FAULTS)]
        task = TASK.format(expression=right, rows=64 + 16 * group)
        reply = REPLY.format(expression=wrong.format(c=0.25 + 0.5 * (number + 1) / given.kernels))
        began = time.monotonic()
        score = reward.score(task, reply)
        seconds.append(round(time.monotonic() - began, 3))
        statuses.append(score.status)
    cold, *warm = seconds
    on_gpu = score.report is not None and score.report.device == "cuda"
    figures = {
        "hardware": torch.cuda.get_device_name() if on_gpu else "CPU",
        "ladder": given.ladder,
        "kernels": len(warm),
        "broken": statuses[1:].count("broken"),
        "median_seconds": round(statistics.median(warm), 3),
        "median_seconds_first_of_task": round(statistics.median(warm[:: given.group]), 3),
        "max_seconds": max(warm),
        "cold_start_seconds": cold,
        "seconds": warm,
    }
    print(json.dumps(figures))
    sys.exit(figures["broken"] != len(warm))


if __name__ == "__main__":
    main()
