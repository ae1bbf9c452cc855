"""Runs trials in a process of their own, where a kernel that hangs or faults cannot take the caller down with it."""

import json
import os
import subprocess
import sys
from typing import Any

from gatedscan.selftest.case import Case

TIME_LIMIT = 300.0  # seconds, compiling included
_COMMAND = [sys.executable, "-m", "gatedscan.selftest.process"]
_MARK = "result: "


def run(trial: str, cases: list[Case], time_limit: float = TIME_LIMIT) -> list[dict[str, Any]]:
    """A result for each case. Those that the process did not finish get what stopped it as their fault."""
    command = [*_COMMAND, trial, json.dumps(cases)]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(map(str, sys.path))}
    try:
        ended = subprocess.run(command, env=environment, capture_output=True, timeout=time_limit)
        printed, fault = ended.stdout, f"its process ended with status {ended.returncode}{_last_error(ended.stderr)}"
    except subprocess.TimeoutExpired as late:
        printed, fault = late.stdout or b"", f"it did not end within {time_limit:g} s"
    except OSError as error:
        printed, fault = b"", f"its process did not start: {error}"
    lines = printed.decode(errors="replace").split("\n")[:-1]
    results = [json.loads(line.removeprefix(_MARK)) for line in lines if line.startswith(_MARK)]
    return results + [{"fault": fault} for _ in cases[len(results) :]]


def _last_error(printed: bytes) -> str:
    """CUDA's errors end in lines of general advice."""
    lines = printed.decode(errors="replace").strip().splitlines()
    errors = [line for line in lines if "Error: " in line] or lines
    return f": {errors[-1][:300]}" if errors else ""


def serve() -> None:
    import torch

    from gatedscan.selftest import trials

    trial = {"compare": trials.compare, "check": trials.check, "time": trials.time}[sys.argv[1]]
    for fields in json.loads(sys.argv[2]):
        case = Case(*fields)
        if case.device.startswith("cuda:"):
            torch.cuda.set_device(case.device)
        print(f"\n{_MARK}{json.dumps(trial(case))}", flush=True)


if __name__ == "__main__":
    serve()
