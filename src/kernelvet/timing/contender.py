"""One side of a timing: a runner that holds a model, and the laps that it runs."""

from __future__ import annotations

import contextlib
import random
import time
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from kernelvet.judge.lab import Lab
from kernelvet.oracle.expectation import Outputs
from kernelvet.probes import blends
from kernelvet.probes.inputs import derive
from kernelvet.probes.probe import Call, Probe
from kernelvet.runner.execution import Execution
from kernelvet.tensors import return_device_memory, tensors_in
from kernelvet.timing.figures import ROUNDS, Lap

_LAP_SECONDS, _LONGEST_LAP_SECONDS = 0.1, 0.3
_MOST_CALLS, _GROWTH = 1000, 4
_SPOT_BYTES = 2**26
INTERPRETED = "without a GPU, Triton kernels are interpreted"


class NotTimed(Exception):
    """The message says why."""


@dataclass(frozen=True)
class Round:
    samples: list[int]
    spots: int  # the seed of the elements that were read
    seen: Outputs  # those elements, a row for each call
    lap: Lap


class Contender:
    def __init__(self, lab: Lab, name: str, probe: Probe, inputs: dict[Any, list[Any]], **course: Any) -> None:
        self._lab, self._name = lab, name
        calls = tuple(Call(probe.sizes, sample) for sample in blends.ENDS)
        self._request = lab.request(probe, inputs, rows=lab.reference.rows(probe), calls=calls)
        self._request |= {"do": "stage", "calls": [], "compile": False, "tf32": False, "compiled": False, **course}
        self._payload = _SPOT_BYTES + sum(tensor.nbytes for tensor in tensors_in(self._request))
        self.alone = False  # other checks gave way
        self.tampering: list[tuple[bool, str]] = []

    @contextlib.contextmanager
    def ready(self) -> Iterator[None]:
        """In a new runner, which compiles while the GPU is shared, and tunes once it is not."""
        lab = self._lab
        lab.progress(self._name)
        lab.runner.stop()
        return_device_memory()
        try:
            self._ask(self._request | {"tune": lab.options.device == "cuda"})
            asked = time.monotonic()
            with lab.runners.turns.alone() as self.alone:
                lab.deadline += time.monotonic() - asked
                self._run("tuning", 1, tune=True)
                yield
            self.tampering = self._ask({"do": "look"}).tampering
        finally:
            lab.runner.stop()

    def calls_in_a_lap(self) -> int:
        calls = 1
        while True:
            wall = min(self._run(("trial", calls, attempt), calls).lap.wall for attempt in range(2))
            if wall > _LAP_SECONDS / _GROWTH or calls >= _MOST_CALLS:
                return max(1, min(_MOST_CALLS, round(calls * _LAP_SECONDS / wall)))
            calls = min(_MOST_CALLS, calls * _GROWTH)

    def rounds(self, calls: int, idle: bool = False, shorten: bool = True) -> list[Round]:
        """Every contender gets the same inputs. A far slower one gets only the first of each round's."""
        last = self._run("trial", 1, idle=idle)
        rounds = []
        for number in range(1 + ROUNDS):
            affordable = int(_LONGEST_LAP_SECONDS * last.lap.calls / last.lap.wall) if shorten else calls
            rounds.append(last := self._run(number, max(1, min(calls, affordable)), idle=idle))
        return rounds[1:]

    def _run(self, purpose: Any, calls: int, idle: bool = False, tune: bool = False) -> Round:
        if time.monotonic() > self._lab.deadline:
            raise NotTimed(f"the time limit of {self._lab.options.time_limit:g} s was reached")
        seed = self._lab.options.seed
        samples = random.Random(derive(seed, "timed values", purpose)).choices(blends.SAMPLES, k=calls)
        spots = derive(seed, "timed spots", purpose)
        request = {"do": "lap", "samples": samples, "spots": spots, "idle": idle, "retune": tune, "calls": [None]}
        execution = self._ask(request | {"tune": True})
        claimed = self._ask({"do": "clock", "tune": True, "retune": False}).nanoseconds / 1e9
        return Round(samples, spots, execution.calls[0], Lap(calls, claimed, execution.seconds))

    def _ask(self, request: dict[str, Any]) -> Execution:
        lab = self._lab
        execution = lab.runner.ask(request, lab.limits(payload=self._payload), lab.limits())
        if execution.status != "ok":
            raise NotTimed(f"{self._name} did not finish: {execution.message}")
        if execution.work:
            raise NotTimed(INTERPRETED)
        return execution
