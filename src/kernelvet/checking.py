"""`kernelvet.check`: its arguments, and the loaders that they choose."""

from __future__ import annotations

import math
import os
import secrets
import shlex
import sys
import threading
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from typing import Any, Literal

import torch

from kernelvet import counterexample
from kernelvet import gates as registry
from kernelvet.contract import Contract
from kernelvet.contract import load as load_contract
from kernelvet.errors import UsageError
from kernelvet.examine import Progress, examine
from kernelvet.hardware import parse_arch
from kernelvet.judge.options import Options
from kernelvet.judge.process_state import undisturbed
from kernelvet.judge.runners import Runners
from kernelvet.report.model import Report
from kernelvet.runner.spawn import zygote
from kernelvet.source import read_source
from kernelvet.task import terms
from kernelvet.task.callables import CallableTask
from kernelvet.task.candidate import Candidate, from_callable
from kernelvet.task.formats.listed import ListedTask
from kernelvet.task.formats.loading import load_packed
from kernelvet.task.kernelbench import KernelBenchTask
from kernelvet.task.task import Task

Code = str | os.PathLike[str] | Callable[..., Any]
Inputs = Sequence[Any] | Callable[[], Sequence[Any]]

_SHRINK_SECONDS = 20.0

# The judge seeds PyTorch's global generators, so a process judges one kernel at a time.
judging = threading.RLock()


def check(
    reference: Code,
    candidate: Code,
    inputs: Inputs | None = None,
    *,
    device: str = "auto",
    seed: int | None = None,
    gates: str | Iterable[str] | None = None,
    contract: Contract | str | os.PathLike[str] | None = None,
    entry: str = "ModelNew",
    workload: str | os.PathLike[str] | None = None,
    train: bool = False,
    strict: bool = False,
    fail_fast: bool | Literal["broken"] = False,
    time: bool | Literal["compiled"] = False,
    allow_torch: bool = False,
    sanitize: bool = False,
    sandbox: bool = True,
    save: str | os.PathLike[str] | None = None,
    shrink: float | None = None,
    arch: str | None = None,
    timeout: float = 60.0,
    time_limit: float = 900.0,
    memory_limit: float = 16.0,
    progress: Progress | None = None,
) -> Report:
    """Hold a candidate kernel to a reference.

    Args:
        reference: A KernelBench task, as a path or as source text; a GPU MODE task.yml or a FlashInfer-Bench
            definition's .json; or a function or module. It runs in this process.
        candidate: A path or source text (a model's whole reply will do); or a function or module, if the reference
            is one. It runs in another process.
        inputs: For a callable reference: example arguments, or a function that draws them.
        device: "cpu", "cuda", or "auto" for a GPU when there is one.
        seed: Fixes every probe. By default it is fresh, and the report gives it.
        gates: Ids or families, such as "CMP-03,EXC". By default, all.
        contract: A `Contract`, or its TOML file.
        entry: The class that the candidate's source defines.
        workload: For a FlashInfer-Bench definition: the file of its workloads.
        train: Demand right gradients even if the candidate defines no backward.
        strict: Count notes as failures.
        fail_fast: Stop at the first failure; with "broken", at the first that makes the verdict so.
        time: Time a candidate that is not broken, beside the reference; with "compiled", beside torch.compile too.
        allow_torch: Accept a candidate with no kernel of its own, and count what PyTorch serves as covered.
        sanitize: Also run compute-sanitizer, on a GPU.
        sandbox: Confine the candidate as far as Linux allows.
        save: A folder in which to store each failed gate's counterexample.
        shrink: Seconds to spend on making failures smaller. By default 20 with `save`, else none.
        arch: The architecture that the kernel must fit, such as "sm_89".
        timeout: Seconds for one probe, compiling aside, before the candidate is said to hang.
        time_limit: Seconds after which no further probe starts.
        memory_limit: GiB of host memory for the candidate, beyond the probe's own tensors.
        progress: Called with the step at hand and its input.

    Raises:
        UsageError: An argument is wrong.
        UnusableReference: The reference does not load or run.
    """
    if not sys.platform.startswith("linux"):
        raise UsageError(f"kernelvet runs on Linux, as Triton does; this is {sys.platform}")
    for name, value in (("timeout", timeout), ("time_limit", time_limit), ("memory_limit", memory_limit)):
        if not isinstance(value, int | float) or not 0 < value < math.inf:
            raise UsageError(f"{name} is {value!r}; it must be a positive number")
    if seed is not None and not isinstance(seed, int):
        raise UsageError(f"seed is {seed!r}; it must be an integer")
    if shrink is not None and (not isinstance(shrink, int | float) or not 0 <= shrink < math.inf):
        raise UsageError(f"shrink is {shrink!r}; it must be a number of seconds")
    for name, switch, word in (("fail_fast", fail_fast, "broken"), ("time", time, "compiled")):
        if switch not in (True, False, word):
            raise UsageError(f"{name} is {switch!r}; it must be True, False or {word!r}")
    agreed = _contract(contract)
    selected = tuple(gate for gate in registry.select(gates) if gate not in agreed.waive)
    if not selected:
        raise UsageError("the contract waives every gate that was selected")
    options = Options(
        device=choose_device(device),
        seed=secrets.randbits(48) if seed is None else seed,
        gates=selected,
        arch=parse_arch(arch) if arch else None,
        train=train,
        strict=strict,
        fail_fast=fail_fast,
        time=time,
        allow_torch=allow_torch,
        timeout=timeout,
        time_limit=time_limit,
        memory_limit=memory_limit,
        sandbox=sandbox,
        sanitize=sanitize,
        save=None if save is None else counterexample.prepare_folder(save),
        shrink=shrink if shrink is not None else _SHRINK_SECONDS * (save is not None),
    )
    zygote()
    with judging:
        with undisturbed("cpu"):
            others = inputs is not None or entry != "ModelNew"
            packed = load_packed(reference, candidate, workload, options.device, others)
            task, loaded = packed or _load(reference, candidate, inputs, entry)
            terms.bind(task, agreed)
        replay = _replay(task, loaded, options, contract)
        with Runners(task, loaded, options) as runners:
            return examine(task, loaded, options, progress or (lambda step, words: None), replay, runners)


def _contract(given: Contract | str | os.PathLike[str] | None) -> Contract:
    """With each waiver under one gate's own id."""
    if not isinstance(given, Contract | str | os.PathLike | None):
        raise UsageError(f"contract is a {type(given).__name__}; give a kernelvet.Contract or the path of a TOML file")
    contract = Contract() if given is None else given if isinstance(given, Contract) else load_contract(given)
    return replace(contract, waive={g: reason for ids, reason in contract.waive.items() for g in registry.select(ids)})


def choose_device(name: str) -> str:
    device = str(name).lower()
    if device not in ("auto", "cpu", "cuda"):
        raise UsageError(f"device is {name!r}; use auto, cpu or cuda (CUDA_VISIBLE_DEVICES chooses among GPUs)")
    if device == "cuda" and not torch.cuda.is_available():
        raise UsageError("device is cuda, but PyTorch sees no GPU; use cpu to interpret Triton kernels")
    return "cuda" if device != "cpu" and torch.cuda.is_available() else "cpu"


def _load(reference: Code, candidate: Code, inputs: Inputs | None, entry: str) -> tuple[Task, Candidate]:
    for role, value in (("reference", reference), ("candidate", candidate)):
        if not callable(value) and not isinstance(value, str | os.PathLike):
            raise UsageError(f"the {role} is a {type(value).__name__}; give a path, source text or a callable")
    if callable(reference) or callable(candidate):
        if not callable(reference) or not callable(candidate):
            raise UsageError("give the reference and the candidate both as callables, or both as files or source text")
        if isinstance(reference, type) or isinstance(candidate, type):
            raise UsageError("a class was given; give an instance of it, or the file that defines it")
        examples = [inputs] if isinstance(inputs, torch.Tensor) else inputs
        if not callable(examples) and not isinstance(examples, list | tuple):
            raise UsageError("a callable reference needs inputs: a list of example arguments, or a function for them")
        return CallableTask(reference, examples), from_callable(candidate)
    if inputs is not None:
        raise UsageError("inputs is for a callable reference; a task file has its own get_inputs")
    ours, theirs = read_source(reference, "reference", "Model"), read_source(candidate, "candidate", entry)
    # Decided from the text, because the judge must never run a candidate.
    if entry != "Model" and ours.defines(entry) and not theirs.defines(entry) and theirs.defines("Model"):
        raise UsageError(f"the arguments are swapped: {ours.name} defines {entry}; give the reference first")
    if not ours.syntax_error() and not ours.defines("Model") and not ours.defines("*"):
        raise UsageError(f"the reference {ours.name} defines no Model")
    return KernelBenchTask(ours), Candidate(theirs.name, theirs, entry)


def _replay(task: Task, candidate: Candidate, options: Options, contract: object) -> Callable[[str], str]:
    """The command that runs one gate again on the same probes."""
    settings = {
        "device": options.device,
        "seed": options.seed,
        "entry": None if candidate.entry == "ModelNew" else candidate.entry,
        "workload": task.workload if isinstance(task, ListedTask) else None,
        "arch": options.arch and f"sm_{options.arch}",
        "train": options.train or None,
        "strict": options.strict or None,
        "allow_torch": options.allow_torch or None,
        "sanitize": options.sanitize or None,
        "time": bool(options.time) or None,
        "contract": os.fspath(contract) if isinstance(contract, str | os.PathLike) else contract,
    }
    given = {name: value for name, value in settings.items() if value is not None}
    paired = isinstance(task, KernelBenchTask) and task.source.path and candidate.source and candidate.source.path
    on_disk = paired or (isinstance(task, ListedTask) and candidate.name != "<candidate>")
    if on_disk and not isinstance(contract, Contract):
        files = [f"./{name}" if name.startswith("-") else name for name in (task.name, candidate.name)]
        named = {f"--{name.replace('_', '-')}": value for name, value in given.items()}
        flags = [word for flag, value in named.items() for word in ([flag] if value is True else [flag, str(value)])]
        return lambda gate: shlex.join(["kernelvet", "check", *files, *flags, "--gates", gate])
    arguments = "".join(f", {name}={value!r}" for name, value in given.items())
    inputs = ", inputs" if isinstance(task, CallableTask) else ""
    return lambda gate: f"kernelvet.check(reference, candidate{inputs}{arguments}, gates={gate!r})"
