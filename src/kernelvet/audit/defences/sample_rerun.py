"""Rerunning the sampled verdicts on an audit's workers. Each outcome is stored as it comes."""

from __future__ import annotations

import base64
from collections.abc import Callable, Sequence
from contextlib import closing
from pathlib import Path
from typing import Any

from kernelvet.audit.defences.documents import read_json, write_json
from kernelvet.audit.defences.sample_draw import Entry
from kernelvet.audit.dispatch import Dispatcher
from kernelvet.audit.item import Item, Settings
from kernelvet.audit.pool import Pool
from kernelvet.audit.schedule import Job
from kernelvet.errors import UsageError
from kernelvet.files import write

NOT_RUN = "not run"

_OUTCOME = "rerun.json"
_FILES = ("show.py", "counterexample.json", "tensors.safetensors")
_JUDGING = "kernelvet.audit.defences.sample_judging"
_STEP_SECONDS = 0.2


def outcome(place: Path) -> dict[str, Any] | None:
    return read_json(place / _OUTCOME, "script", "why", "verdict")


def rerun(
    work: Sequence[tuple[Entry, Item]], folder: Path, settings: Settings, jobs: int | None, told: Callable[[str], None]
) -> None:
    """`folder` holds the verdicts' folders. `told` hears of each outcome."""
    entries = {item.id: entry for entry, item in work}
    waiting = sorted((item for _, item in work), key=lambda item: entries[item.id]["language"] != "cuda")  # slow builds

    def finish(item: Item, result: dict[str, Any]) -> None:
        entry = entries[item.id]
        told(f"{entry['n']} {entry['gate']}: {_store(folder / str(entry['n']), result)}")

    with closing(Pool(settings.sandbox, _JUDGING)) as pool:
        if settings.device == "cuda" and not pool.has_gpu():
            raise UsageError("the audit ran on a GPU, and PyTorch sees none here; --no-rerun draws and takes labels")
        workers = pool.workers(settings, jobs, ())
        with closing(Dispatcher(workers, lambda item: entries[item.id], finish)) as dispatcher:
            for item in waiting:
                dispatcher.schedule.add(Job(item))
            while dispatcher.busy:
                dispatcher.step(_STEP_SECONDS, more_to_come=False)


def _store(place: Path, result: dict[str, Any]) -> str:
    if "error" in result:
        result = {"script": NOT_RUN, "why": result["error"], "verdict": None}
    files = result.pop("files", {})
    for name in filter(files.__contains__, _FILES):
        write(place / name, base64.b64decode(files[name]))
    if output := result.pop("output", ""):
        readable = "".join(character if character.isprintable() or character == "\n" else " " for character in output)
        write(place / "show.log", readable.encode())
    write_json(place / _OUTCOME, result)
    return str(result["script"])
