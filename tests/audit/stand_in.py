"""A quick stand-in for `audit.judging`. A candidate's text is Python, which the worker itself runs.

As a script it is a whole audit: FOLDER COUNT SECONDS_EACH [RAY_ADDRESS].
"""

import contextlib
import json
import os
import sys
import time
from pathlib import Path

import psutil

from kernelvet.audit.item import Item, Settings
from kernelvet.audit.row import identity

NAME = "audit.stand_in"
SETTINGS = Settings(device="cpu", seed=1, gates=("CMP-01",))
TESTS = str(Path(__file__).parents[1])


class Crowded(Exception):
    pass


def prepare_worker(memory):
    pass


def judge(item, settings, earlier=None, alone=False):
    from kernelvet.audit.profiles import VERSIONS
    from kernelvet.gates import GATES

    names = {"os": os, "time": time, "Crowded": Crowded, "alone": alone, "item": item, "standard": "pass", "said": None}
    exec(item.candidate, names)
    judgement = {"status": names["standard"], "reason": "differs \x1b[2J"}
    return identity(item) | {
        "verdict": "pass",
        "gates": {name: {"version": GATES[name].version, "reason": None} for name in settings.gates},
        "judgements": {name: judgement | {"version": VERSIONS[name]} for name in ("standard", *settings.profiles)},
        "said": names["said"],
        "worker": os.getpid(),
        "had_earlier": earlier is not None,
        "at": time.time_ns(),
    }


def items(count, candidate="", problems=5):
    return (Item(f"k{n}", f"p{n % problems}", f"# {n % problems}", f"{candidate}\n# {n}") for n in range(count))


def lines(folder):
    """Read without the store, which would hide a doubled or a torn row."""
    return [json.loads(line) for line in (folder / "results.jsonl").read_text().splitlines()]


def until(condition, seconds=300):
    deadline = time.monotonic() + seconds
    while not (met := condition()):
        assert time.monotonic() < deadline
        time.sleep(0.02)
    return met


def ended(process):
    try:
        return not process.is_running() or process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


if __name__ == "__main__":
    from kernelvet.audit.cluster import Cluster
    from kernelvet.audit.pool import Pool
    from kernelvet.audit.run import audit

    folder, count, seconds, *address = sys.argv[1:]
    with contextlib.closing(Cluster(address[0], NAME) if address else Pool(True, NAME)) as crew:
        summary = audit(items(int(count), f"time.sleep({seconds})"), Path(folder), SETTINGS, jobs=2, crew=crew)
    print(summary.stopped, summary.judged, summary.current)
