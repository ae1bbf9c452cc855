"""A worker's process. It runs references that are not the user's own, so it answers in JSON and never in pickles."""

from __future__ import annotations

import contextlib
import importlib
import json
import os
import shutil
import signal
import sys
from dataclasses import dataclass
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

from kernelvet.audit import confinement
from kernelvet.audit.forked_zygote import ForkedZygote
from kernelvet.errors import one_line
from kernelvet.runner import spawn
from kernelvet.runner.sandbox import linux
from kernelvet.startup import uncollected

_LEAST_FREE_BYTES = 2**26
_TRIAL_SECONDS = 60


@dataclass(frozen=True)
class Plan:
    """The first message. It holds no seed, because the runners' zygote is forked after it is read."""

    device: str
    gpu: str
    memory: int
    judging: str  # the module that has `prepare_worker`, `judge` and `Crowded`
    sandbox: bool
    layers: tuple[str, ...]
    readable: tuple[str, ...]
    trial: bool  # whether to start a runner, and say which protections it got


def serve(connection: Connection, folder: Path) -> None:
    def answer(**reply: Any) -> None:
        connection.send_bytes(json.dumps(reply).encode())

    try:
        answer(born=True)
        plan: Plan = connection.recv()
        confinement.enter(plan.layers, folder, plan.readable, plan.sandbox)
        linux.prctl(linux.PARENT_DEATH_SIGNAL, signal.SIGKILL)
        if plan.gpu:
            os.environ["CUDA_VISIBLE_DEVICES"] = plan.gpu
        spawn.adopt(ForkedZygote(connection))
        with uncollected():
            judging = importlib.import_module(plan.judging)
        judging.prepare_worker(plan.memory)
        answer(protections=_try_out(plan))
        while True:
            request = connection.recv()
            try:
                reply = {"row": judging.judge(*request)}
            except judging.Crowded:
                reply = {"crowded": True}
            disk = shutil.disk_usage(folder)
            if disk.total and disk.free < _LEAST_FREE_BYTES:  # A build that failed for it is not the kernel's.
                reply = {"full": str(folder.parent)}
            answer(**reply)
    except BaseException as error:
        answer(failed=one_line(error))


def _try_out(plan: Plan) -> list[str]:
    from kernelvet.runner import context
    from kernelvet.runner.process import Limits, Runner
    from kernelvet.source import Source
    from kernelvet.task.candidate import Candidate

    protections = []
    if plan.trial:
        nothing = Candidate("nothing", Source("nothing", "class ModelNew: pass", None), "ModelNew")
        with contextlib.closing(Runner(nothing, plan.device, None)) as runner:
            if (loaded := runner.load(Limits(_TRIAL_SECONDS, _TRIAL_SECONDS, sys.maxsize))).status != "ok":
                raise RuntimeError(loaded.message)
            protections = runner.protections
    if plan.device == "cuda":
        context.start(one_stream=True)
    return protections
