"""What a stored counterexample holds. These fields are format 1: a release may add one with a default, no more."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any, Literal

import torch

FORMAT = 1

RECORD = "counterexample.json"
TENSORS = "tensors.safetensors"
REFERENCE = "reference.py"
CANDIDATE = "candidate.py"
SCRIPT = "show.py"


@dataclass(frozen=True, kw_only=True)
class Settings:
    """Of the check that found the fault."""

    device: Literal["cpu", "cuda"]
    seed: int
    entry: str
    arch: int | None
    train: bool
    strict: bool
    allow_torch: bool
    timeout: float
    time_limit: float
    memory_limit: float
    sanitize: bool


@dataclass(frozen=True, kw_only=True)
class StoredCall:
    inputs: list[Any]
    laid: list[Any] | None  # the same values as the candidate gets them, if its strides differ
    seed: int  # of the random generators
    sizes: dict[str, Any]  # the task's constants and constructor arguments that differ from its own
    training: bool | None  # the mode is set before this call


@dataclass(frozen=True, kw_only=True)
class Gradients:
    seed: int  # of the upstream gradient
    weights: dict[str, str]  # the candidate's name for each of the reference's


@dataclass(frozen=True, kw_only=True)
class Repeat:
    """The stored batch is repeated on the device."""

    total: int  # entries
    batched: list[bool]  # for each input tensor, whether it grows
    rows: list[int]  # the entries that are compared; none if they depend on one another, and only a NaN tells


@dataclass(frozen=True, kw_only=True)
class Run:
    """One model and its calls. The last call shows the fault."""

    args: list[Any]
    kwargs: dict[str, Any]
    seed: int  # of the constructor
    weights: dict[str, torch.Tensor]  # by the reference's names
    cast: list[torch.dtype] | None  # the model's tensors of the first dtype get the second
    training: bool | None
    names: list[str]  # of a call's arguments
    calls: list[StoredCall]
    offsets: list[int]  # elements by which each of the candidate's input tensors lies off an aligned address
    filler: int  # the byte in fresh memory
    fence: Literal["start", "end"] | None  # the side on which tensors touch unmapped memory, on a GPU
    gradients: Gradients | None
    config: int
    tune: bool
    values: Literal["own", "ordinary", "finite", "non-finite", "integer"]
    # Errors that the check had reported apart, and allowed for.
    tf32: bool
    other_gelu: bool
    rounded_to: torch.dtype | None
    # Special ways to make the calls. The script knows them, and a replay runs the gate again.
    repeat: Repeat | None = None
    far: bool = False  # the first and last entries of each input lie 2^31 elements apart
    busy_stream: bool = False


@dataclass(frozen=True, kw_only=True)
class Fault:
    """What goes wrong in the run, and what the script needs to show it."""

    kind: str
    output: str  # or the argument that changes
    message: str = ""  # of an exception or a crash
    seconds: float | None = None  # for a crash: the wait after which the candidate hangs
    expected: torch.Tensor | None = None
    allowed: torch.Tensor | None = None  # error in each element
    spread: torch.Tensor | None = None  # true where the contract lets it be NaN or infinite
    rows: list[int] | None = None  # of the batch, if `expected` holds only some
    slots: dict[str, dict[int, torch.Tensor]] = field(default_factory=dict)  # each model's, by its role
    guarded: bool = False  # fresh memory is filled, and so are bands around it
    triton: bool = False
    autotuned: bool = False
    changes: bool = False  # the candidate modifies an argument
    overruns: bool = False  # it writes out of bounds
    repeats: list[int] = field(default_factory=list)  # the calls on one input, if their results differ
    scripted: bool = True  # the script can show it
    interpreted: bool = False  # only Triton's interpreter shows it, with each access checked


@dataclass(frozen=True, kw_only=True)
class Record:
    gate: str
    severity: Literal["fragile", "broken"]
    message: str
    input: str | None
    versions: dict[str, str]
    settings: Settings
    contract: dict[str, Any]  # the arguments of `Contract`
    gates: str  # that a replay without a run needs
    files: bool  # whether the reference and the candidate are stored
    limits: list[str]  # what is missing from the folder, and why
    run: Run | None = None  # without one, replaying runs the gate again
    fault: Fault | None = None
