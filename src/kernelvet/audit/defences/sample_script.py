"""Running a stand-alone script. It is a runner's child, so it is confined, watched and ended as a candidate is."""

from __future__ import annotations

from contextlib import closing
from pathlib import Path

from kernelvet.runner.process import Limits, Runner
from kernelvet.source import Source
from kernelvet.task.candidate import Candidate

_MEMORY = 16 * 2**30
_SPARE_SECONDS = 30.0
_LAUNCHER = """
import subprocess, sys, torch

class ModelNew:
    def __call__(self, script, seconds):
        with open("script.log", "wb+") as log:
            try:
                status = subprocess.run([sys.executable, script], stdout=log, stderr=log, timeout=seconds).returncode
            except subprocess.TimeoutExpired:
                status = -1
                log.write(f"no result within {seconds:g} s".encode())
            log.seek(max(0, log.seek(0, 2) - 8000))
            return status, torch.tensor(list(log.read()), dtype=torch.uint8, device="cpu")
"""


def run_script(script: Path, device: str, seconds: float) -> tuple[int, str]:
    """Its exit status, negative if it did not end by itself, and the end of its output."""
    launcher = Candidate("launcher", Source("launcher", _LAUNCHER, script))
    limits = Limits(seconds + _SPARE_SECONDS, _SPARE_SECONDS, _MEMORY)
    request = {
        **{"do": "run", "init": ([], {}), "seed": 0, "overrides": {}, "inspect": False},
        **{"inputs": [[str(script), seconds]], "names": ["script", "seconds"], "calls": [(0, 0, None)]},
        **dict.fromkeys(("cast", "training", "gradients", "rows")),
    }
    with closing(Runner(launcher, device, None)) as runner:
        execution = runner.ask(request, limits, limits)
    if execution.status != "ok":
        return -1, execution.message
    status, output = execution.calls[0].values()
    return int(status), bytes(output.tolist()).decode(errors="replace")
