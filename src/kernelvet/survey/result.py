"""What was found of a task, and what it amounts to. `Survey.to_dict` is the stored format, `SCHEMA` its version."""

from __future__ import annotations

import dataclasses
from dataclasses import dataclass, field
from typing import Any, Literal

SCHEMA = 1

LOOSE, TIGHT = 1e-2, 1e-4  # the standard test's tolerances
INSENSITIVE = 1e-2  # of the output's size

Status = Literal["sound", "weak", "degenerate", "inconclusive", "unusable", "skipped"]
Scope = Literal["own size", "batch sample", "smaller task"]


@dataclass(frozen=True)
class Memory:
    """Bytes at the task's own size."""

    inputs: int
    weights: int
    peak: int | None  # of one call, with inputs and weights; None if only a real run would tell


@dataclass(frozen=True)
class Calls:
    """How one call differs from the next. A change is relative to the output's largest magnitude."""

    sizes: dict[str, int]  # that differ from the task's own
    repeat_change: float  # in a second call with the same input and the same random numbers
    random_change: float  # with other random numbers
    random_in_eval: bool
    state: list[str]  # the model's tensors that a call changes
    changed_inputs: list[str]


@dataclass(frozen=True)
class Trials:
    """The standard test, and what else its runs show."""

    scope: Scope
    sizes: dict[str, int]
    count: int
    tolerances: dict[str, float | None]  # the least at which each wrong answer passes; None if it never does
    largest: float  # finite magnitude in the output
    non_finite: float  # share of the output's elements
    input_change: float  # for another input, with the same state and random numbers
    input_change_other_weights: float | None  # measured for an insensitive task that has weights
    never_negative: dict[str, tuple[float, float]]  # the range of each such float input

    def passing(self, tolerance: float) -> list[str]:
        return [name for name, least in self.tolerances.items() if least is not None and least <= tolerance]


@dataclass(frozen=True)
class Result:
    path: str
    seconds: float = 0.0
    stopped: Status | None = None
    error: str | None = None  # why it stopped; what was found by then is kept
    memory: Memory | None = None
    calls: Calls | None = None
    degenerate: bool | None = None
    trials: Trials | None = None

    @property
    def flaws(self) -> list[str]:
        """Why the standard test can misjudge a kernel here."""
        calls, trials = self.calls, self.trials
        found = {
            "degenerate": self.degenerate,
            "insensitive": trials and trials.input_change < INSENSITIVE,
            **{f"passed_by_{name}": True for name in (trials.passing(LOOSE) if trials else ())},
            "random": calls and calls.random_change,
            "non_finite": trials and trials.non_finite,
        }
        return [name for name, holds in found.items() if holds]

    @property
    def notes(self) -> list[str]:
        """What a harness must allow for."""
        calls, trials = self.calls, self.trials
        found = {
            "stateful": calls and (calls.repeat_change or calls.state),
            "changes_inputs": calls and calls.changed_inputs,
            "never_negative": trials and trials.never_negative,
        }
        return [name for name, holds in found.items() if holds]

    @property
    def status(self) -> Status:
        if self.stopped == "unusable":
            return "unusable"
        return "degenerate" if self.degenerate else "weak" if self.flaws else self.stopped or "sound"

    def to_dict(self) -> dict[str, Any]:
        fields = {name: value for name, value in dataclasses.asdict(self).items() if name != "stopped"}
        return {"path": self.path, "status": self.status, "flaws": self.flaws, "notes": self.notes, **fields}


@dataclass(frozen=True)
class Settings:
    device: str
    seed: int
    time_limit: float  # seconds for one task
    memory_limit: float  # GiB
    full_size: bool


@dataclass(frozen=True)
class Survey:
    settings: Settings
    versions: dict[str, str]
    tasks: list[Result] = field(default_factory=list)

    def to_dict(self) -> dict[str, Any]:
        head = {"schema": SCHEMA, **dataclasses.asdict(self.settings), "versions": self.versions}
        return {**head, "tasks": [result.to_dict() for result in self.tasks]}
