"""Everything that decides a run's numbers, with the defaults for each task and device."""

import dataclasses
from pathlib import Path
from typing import Any

import torch

from gatedscan.call import Backend
from gatedscan.checks import MAX_HEAD_SIZE
from gatedscan.nn.members import member_named

_DEFAULTS: dict[str, Any] = {"width": 64, "heads": 2, "learning_rate": 1e-2}
_BY_TASK: dict[str, dict[str, Any]] = {
    "text": {"steps": 500, "batch": 8, "length": 64, "depth": 2},
    "recall": {"steps": 600, "batch": 16, "length": 48, "depth": 1},
}
_BY_DEVICE: dict[str, dict[str, Any]] = {
    "cpu": {"head_size": 32, "dtype": "float32"},
    "cuda": {"head_size": 128, "dtype": "bfloat16"},  # what the native backward serves
}
_RANGES = {
    "steps": (1, 10**6),
    "batch": (1, 2**16),
    "length": (1, 2**20),
    "width": (1, 2**14),
    "depth": (1, 256),
    "heads": (1, 256),
    "head_size": (1, MAX_HEAD_SIZE),
    "seed": (0, 2**32 - 1),
}
_MAX_LEARNING_RATE = 10
_TINY = 2**16  # elements in a layer's input


@dataclasses.dataclass(frozen=True)
class Options:
    member: str
    task: str
    device: str
    dtype: str
    steps: int
    batch: int
    length: int
    width: int
    depth: int
    heads: int
    head_size: int
    learning_rate: float
    seed: int = 0
    backend: Backend = "auto"
    text: Path | None = None

    @classmethod
    def choose(cls, member: str, task: str = "text", device: str | None = None, **given: Any) -> "Options":
        """Fills in whatever is absent or None. A ValueError names the flag that is at fault."""
        device = device or ("cuda" if torch.cuda.is_available() else "cpu")
        given = {name: value for name, value in given.items() if value is not None}
        options = cls(member_named(member), task, device, **_DEFAULTS | _BY_TASK[task] | _BY_DEVICE[device] | given)
        options._check()
        return options

    @property
    def tiny(self) -> bool:
        return self.batch * self.length * max(self.width, self.heads * self.head_size) <= _TINY

    def _check(self) -> None:
        for name, (least, most) in _RANGES.items():
            if not least <= (value := getattr(self, name)) <= most:
                raise ValueError(f"--{name.replace('_', '-')} is {value}; it must be {least} to {most:,}")
        if not 0 < self.learning_rate <= _MAX_LEARNING_RATE:
            raise ValueError(
                f"--learning-rate is {self.learning_rate:g}; it must be above 0, and at most {_MAX_LEARNING_RATE}"
            )
        if self.text is not None and self.task != "text":
            raise ValueError(f"--task {self.task} makes its own data; leave out --text")
        if self.device == "cuda" and not torch.cuda.is_available():
            raise ValueError("--device cuda needs a CUDA GPU, and torch finds none")
        if self.backend == "native" and self.device == "cpu":
            raise ValueError("--backend native needs a Hopper or Blackwell GPU; on a CPU, leave it out")
        if self.backend == "native" and (self.head_size, self.dtype) != (128, "bfloat16"):
            raise ValueError("--backend native needs --head-size 128 and --dtype bfloat16")
