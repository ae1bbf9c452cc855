"""Runs a trial in a process of its own, where a kernel that hangs or faults cannot take the caller down with it."""

import json
import os
import subprocess
import sys
from typing import Any

from gatedscan.selftest.case import Case

TIME_LIMIT = 300.0  # seconds, compiling included
_COMMAND = [sys.executable or "python3", "-m", "gatedscan.selftest.process"]
_MARK = "gatedscan-trial: "


def run(trial: str, case: Case, time_limit: float = TIME_LIMIT) -> dict[str, Any]:
    """The trial's result. If its process does not get that far, what stopped it is the fault."""
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(map(str, sys.path)), "PYTHONSAFEPATH": "1"}
    command = [*_COMMAND, trial, json.dumps(case)]
    try:
        ended = subprocess.run(command, env=environment, capture_output=True, timeout=time_limit)
    except subprocess.TimeoutExpired:
        return {"fault": f"it did not end within {time_limit:g} s"}
    except OSError as error:
        return {"fault": f"its process did not start: {error}"}
    for line in ended.stdout.decode(errors="replace").splitlines():
        if line.startswith(_MARK) and ended.returncode == 0:
            return json.loads(line.removeprefix(_MARK))
    return {"fault": f"its process ended with status {ended.returncode}{_last_error(ended.stderr)}"}


def _last_error(printed: bytes) -> str:
    """CUDA's errors end in lines of general advice."""
    lines = printed.decode(errors="replace").strip().splitlines()
    errors = [line for line in lines if "Error: " in line] or lines
    return f": {errors[-1][:300]}" if errors else ""


def serve() -> None:
    import torch

    from gatedscan.selftest import trials

    trial = {"compare": trials.compare, "check": trials.check, "time": trials.time}[sys.argv[1]]
    for fields in sys.argv[2:]:
        case = Case(*json.loads(fields))
        if case.device.startswith("cuda:"):
            torch.cuda.set_device(case.device)
        print(f"\n{_MARK}{json.dumps(trial(case))}", flush=True)


if __name__ == "__main__":
    serve()
