"""One sampled verdict, again. An audit's workers run this in the place of `audit.judging`."""

from __future__ import annotations

import base64
import contextlib
import dataclasses
import functools
import json
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch

from kernelvet.audit.defences.sample_draw import PASS, Entry
from kernelvet.audit.defences.sample_script import run_script
from kernelvet.audit.item import Item, Settings
from kernelvet.audit.judging import Crowded, prepare_worker
from kernelvet.checking import check
from kernelvet.counterexample.record import CANDIDATE, RECORD, REFERENCE, SCRIPT, TENSORS
from kernelvet.counterexample.script import Shown, script_on_own_inputs
from kernelvet.errors import KernelvetError
from kernelvet.hardware import largest_huge_probe
from kernelvet.judge.locks import locks_on
from kernelvet.judge.room import CROWDED, Room
from kernelvet.report.model import Report, gravest_first
from kernelvet.source import extract_code, read_text

__all__ = ["Crowded", "judge", "prepare_worker"]

_MOST_BYTES = 40 * 2**20  # of tensors that are kept; a worker's answer is limited
_SECONDS_TO_BUILD = 660.0
_HUGE_GATE = "MEM-05"
_ON_OWN_INPUTS: dict[str, Shown] = {"INT-01": "own_kernel", "INT-02": "every_call"}  # No stored input shows these.
_ENDINGS = {0: "the script shows no fault", 1: "the script shows a difference"}
_NO_ROOM = ("out of memory", CROWDED, "ALLOC_FAILED")


def judge(item: Item, settings: Settings, entry: Entry, alone: bool) -> dict[str, Any]:
    """`script` is how the stand-alone script ended, and `why` says more. `files` belong in the verdict's folder."""
    passed = entry["gate"] == PASS
    with tempfile.TemporaryDirectory() as temporary:
        run = functools.partial(
            check,
            *_sources(item),
            entry=item.entry,
            **{name: getattr(settings, name) for name in ("device", "allow_torch", "sandbox", "timeout")},
            time_limit=settings.kernel_limit,
        )
        try:
            if passed:
                report = run(seed=settings.seed + 1, gates=settings.gates)
            else:
                report = run(seed=settings.seed, gates=entry["gates"], save=temporary, shrink=0)
        except KernelvetError as error:
            return {"error": str(error)}
        result = _a_pass(item, settings, report) if passed else _a_failure(item, entry, settings, report)
    said = [result["why"], result["output"], *(line for gate in report.gates.values() for line in gate.not_tried)]
    shown = result["script"] == "reproduced" and report.verdict != "inconclusive"
    if not (shown or alone) and settings.device == "cuda" and any(words in text for text in said for words in _NO_ROOM):
        raise Crowded
    return {"seed": report.seed, "verdict": report.verdict, **result}


def _sources(item: Item) -> tuple[str, str]:
    """The files, for the sake of those beside them, if they still hold what was judged."""
    if item.paths and [read_text(path, "kernel") for path in item.paths] == [item.reference, item.candidate]:
        return item.paths
    return f"{item.reference}\n", f"{item.candidate}\n"


def _a_failure(item: Item, entry: Entry, settings: Settings, report: Report) -> dict[str, Any]:
    gate = report.gates[entry["gate"]]
    if gate.status != "fail":
        why = "; ".join([f"the gate's status was now {gate.status}", *gate.not_tried[:3]])
        return {"script": "not reproduced", "why": why, "output": "", "findings": []}
    finding = gravest_first(gate.findings)[0]
    result: dict[str, Any] = {"findings": [dataclasses.asdict(finding) | {"saved": None, "replay": None}], "output": ""}
    if not finding.saved or not Path(finding.saved, SCRIPT).exists():
        # A candidate that does not build was given no input.
        shows: Shown | None = _ON_OWN_INPUTS.get(finding.gate) if finding.input else "build"
        if shows:
            return result | _on_own_inputs(shows, item, settings, finding.message)
        return result | {"script": "no script", "why": finding.smallest}
    with _room_for_the_script(finding.gate, settings.device):
        result |= _ran(Path(finding.saved), settings, expected=1)
    if finding.input != entry["finding"]["input"]:
        result["why"] = "; ".join(filter(None, [result["why"], "the gate failed on another input than in the audit"]))
    return result


@contextlib.contextmanager
def _room_for_the_script(gate: str, device: str) -> Iterator[None]:
    """Only a huge one claims any. If there is none it still runs, and is run again alone should it lack memory."""
    if (gate, device) != (_HUGE_GATE, "cuda"):
        yield
        return
    with contextlib.closing(locks_on(device)) as locks:
        needed = largest_huge_probe(torch.cuda.mem_get_info()[1])
        with Room(locks, torch.cuda.mem_get_info).claimed(needed, give_way=lambda: None):
            yield


def _on_own_inputs(shows: Shown, item: Item, settings: Settings, message: str = "") -> dict[str, Any]:
    with tempfile.TemporaryDirectory() as folder:
        for name, text in (
            (REFERENCE, extract_code(item.reference, "Model")),
            (CANDIDATE, extract_code(item.candidate, item.entry)),
            (SCRIPT, script_on_own_inputs(shows)),
            ("verdict.json", json.dumps({"entry": item.entry, "finding": {"message": message}})),
        ):
            Path(folder, name).write_text(text, "utf-8", "replace")
        return _ran(Path(folder), settings, expected=int(shows != "pass"))


def _a_pass(item: Item, settings: Settings, report: Report) -> dict[str, Any]:
    findings = [dataclasses.asdict(finding) for finding in report.findings if finding.severity != "note"]
    result = _on_own_inputs("pass", item, settings)
    return result | {"findings": findings, "why": "; ".join(filter(None, [result["why"], report.reason]))}


def _ran(folder: Path, settings: Settings, expected: int) -> dict[str, Any]:
    paths = [folder / name for name in (SCRIPT, RECORD, TENSORS) if (folder / name).exists()]
    kept = [path for path in paths if path.stat().st_size <= _MOST_BYTES]
    files = {path.name: base64.b64encode(path.read_bytes()).decode() for path in kept}
    status, output = run_script(folder / SCRIPT, settings.device, settings.timeout + _SECONDS_TO_BUILD)
    why = [] if status == expected else [_ENDINGS.get(status, f"the script went wrong, with status {status}")]
    why += [f"its tensors are over {_MOST_BYTES // 2**20} MiB, and were not kept"] * (kept != paths)
    script = "reproduced" if status == expected else "not reproduced"
    return {"script": script, "why": "; ".join(why), "output": output, "files": files}
