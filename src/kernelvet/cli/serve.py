"""`kernelvet serve`."""

from __future__ import annotations

import contextlib
import importlib.util
import os
import secrets
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from kernelvet.cli.check import FailOn
from kernelvet.errors import UsageError
from kernelvet.startup import uncollected

if TYPE_CHECKING:
    from kernelvet.audit.crew import Crew


def serve(
    host: Annotated[str, typer.Option(help="Any but a loopback address needs KERNELVET_TOKEN.")] = "127.0.0.1",
    port: Annotated[int, typer.Option(min=0, max=65535, help="With 0, any that is free.")] = 10907,
    store: Annotated[Path | None, typer.Option(metavar="FILE", help="Where tasks and results are kept.")] = None,
    keep: Annotated[int, typer.Option(min=1, max=10**9, help="How many results are kept.")] = 10_000,
    queue: Annotated[int, typer.Option(min=1, max=10**5, help="How many tasks may be unfinished.")] = 1024,
    fail_on: Annotated[FailOn, typer.Option(help="The mildest verdict that is not correct.")] = FailOn.FRAGILE,
    fail_fast: Annotated[bool, typer.Option("--fail-fast", help="Stop a check once it is not correct.")] = False,
    brief: Annotated[bool, typer.Option("--brief", help="Leave the report, and so the seed, out of replies.")] = False,
    device: Annotated[str, typer.Option(metavar="auto|cpu|cuda", help="Where the candidates run.")] = "auto",
    seed: Annotated[int | None, typer.Option(help="Fixes every probe. Fresh at each start by default.")] = None,
    gates: Annotated[list[str] | None, typer.Option(help="Run only these, such as CMP-03,EXC.")] = None,
    allow_torch: Annotated[bool, typer.Option("--allow-torch", help="Accept candidates with no kernel.")] = False,
    timeout: Annotated[float, typer.Option(help="Seconds for one probe, compiling aside.")] = 60.0,
    jobs: Annotated[int | None, typer.Option(help="Workers. By default, as cores and memory allow.")] = None,
    ray: Annotated[str | None, typer.Option(metavar="ADDRESS", help="Run on this Ray cluster.")] = None,
) -> None:
    """Check kernels for KernelGYM's clients, over HTTP. It runs the code that it is sent.

    Exit status: 0 stopped by a signal, 2 misuse, a full disk, or no worker starts.
    """
    if not all(map(importlib.util.find_spec, ("fastapi", "uvicorn"))):
        raise UsageError("serve needs FastAPI and uvicorn: pip install 'kernelvet[serve]'")
    from kernelvet.audit.cluster import Cluster
    from kernelvet.audit.item import Settings
    from kernelvet.audit.pool import Pool
    from kernelvet.audit.run import check_limits
    from kernelvet.server import guard, listening
    from kernelvet.server.bodies import LONGEST_TIMEOUT
    from kernelvet.server.desk import Desk
    from kernelvet.server.policy import Policy
    from kernelvet.server.store import Store
    from kernelvet.service.request import JUDGING
    from kernelvet.service.standing import Service

    token = os.environ.pop(guard.TOKEN, None)  # No process that this one starts is to have it.
    address = guard.address(host, token)
    check_limits(jobs, None)
    if not 0 < timeout <= LONGEST_TIMEOUT:
        raise UsageError(f"timeout is {timeout}; it must be a positive number of seconds, an hour at most")
    if device.lower() not in ("auto", "cpu", "cuda"):
        raise UsageError(f"device is {device!r}; use auto, cpu or cuda (CUDA_VISIBLE_DEVICES chooses among GPUs)")
    with contextlib.suppress(KeyboardInterrupt), contextlib.ExitStack() as stack:
        listener = stack.enter_context(listening.listen(address, port))
        kept = stack.enter_context(contextlib.closing(Store(store or _usual_store(port), keep)))
        with contextlib.ExitStack() as until_served:
            crew: Crew = Pool(True, JUDGING) if ray is None else Cluster(ray, JUDGING)
            until_served.callback(crew.close)
            with uncollected():
                from kernelvet.gates import select
            settings = Settings(
                device=_device(device.lower(), crew),
                seed=secrets.randbits(48) if seed is None else seed,
                gates=select(gates or None),
                allow_torch=allow_torch,
                timeout=timeout,
                kernel_limit=2 * LONGEST_TIMEOUT,  # Never reached: half a check could call a broken kernel fragile.
            )
            until_served.pop_all()
        service = stack.enter_context(contextlib.closing(Service(crew, settings, jobs)))
        for remark in service.warm():
            print(f"kernelvet: {remark}", file=sys.stderr)
        policy = Policy(
            settings=settings, fragile_is_correct=fail_on is FailOn.BROKEN, fail_fast=fail_fast, brief=brief
        )
        server = listening.Server(desk := Desk(service, kept, policy, queue), token)
        workers = f"{service.workers} worker{'s' * (service.workers != 1)} on {settings.device}"
        print(f"Serving {listening.url(listener)} with {workers}. Tasks are kept in {kept.path}", flush=True)
        server.run([listener])
        if desk.failure:
            raise desk.failure


def _usual_store(port: int) -> Path:
    state = os.environ.get("XDG_STATE_HOME") or Path.home() / ".local" / "state"
    return Path(state, "kernelvet", f"serve-{port}.sqlite3")


def _device(wanted: str, crew: Crew) -> str:
    if wanted == "cuda" and not crew.has_gpu():
        raise UsageError("device is cuda, but PyTorch sees no GPU; use cpu to interpret Triton kernels")
    return "cuda" if wanted != "cpu" and crew.has_gpu() else "cpu"
