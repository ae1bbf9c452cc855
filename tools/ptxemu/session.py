"""Sends Gluon launches to the emulator. Plain Triton kernels stay with whichever driver is active."""

import contextlib
import random
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any
from unittest import mock

from triton.experimental.gluon._runtime import GluonJITFunction

from ptxemu.arguments import Arguments
from ptxemu.compiler import Kernel, compiler_of
from ptxemu.launch import launch
from ptxemu.scheduler import SCHEDULES, Schedule

ARCHS = (90, 100)


@dataclass
class Session:
    """The kernels launched so far, in order and as they were compiled, and the instructions that their blocks ran."""

    kernels: list[Kernel] = field(default_factory=list)
    instructions: int = 0


@contextlib.contextmanager
def _intercepting(arch: int, start: Callable[[Session, Kernel, Any, dict[str, Any]], None]) -> Iterator[Session]:
    if arch not in ARCHS:
        raise ValueError(f"arch must be one of {ARCHS}, not {arch!r}")
    session = Session()

    def run(function: Any, *args: Any, grid: Any, warmup: bool, **kwargs: Any) -> Kernel:
        kernel, arguments = compiler_of(function, arch).specialise(args, kwargs)
        if not warmup:
            session.kernels.append(kernel)
            start(session, kernel, grid(arguments) if callable(grid) else grid, arguments)
        return kernel

    with mock.patch.object(GluonJITFunction, "run", run):
        yield session


def emulate(
    arch: int = 100, schedule: Schedule = "late", seed: int = 0, edit: Callable[[str], str] | None = None
) -> contextlib.AbstractContextManager[Session]:
    """Inside it, Gluon launches on CPU tensors are compiled for `arch`, and their PTX is run after `edit` has seen it.

    Asynchronous work takes effect only when a thread waits for it ("late"), as soon as it can ("early"), or at moments
    drawn from `seed`, with warps running apart ("random").
    """
    if schedule not in SCHEDULES:
        raise ValueError(f"schedule must be one of {SCHEDULES}, not {schedule!r}")
    chance = random.Random(seed)

    def start(session: Session, kernel: Kernel, grid: Any, arguments: dict[str, Any]) -> None:
        ptx = kernel.asm["ptx"] if edit is None else edit(kernel.asm["ptx"])
        given = Arguments(kernel, arguments)
        session.instructions += launch(ptx, grid, kernel.metadata.shared, given.values, given.spans, schedule, chance)

    return _intercepting(arch, start)


def compile_only(arch: int = 100) -> contextlib.AbstractContextManager[Session]:
    """Inside it, Gluon launches are compiled for `arch` and listed in the session, and nothing runs."""
    return _intercepting(arch, lambda *launch: None)
