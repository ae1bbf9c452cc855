"""Defence 1: trusted kernels that must pass, and kernels that their own harness rejected."""

from __future__ import annotations

import importlib.metadata
import importlib.util
from dataclasses import dataclass, replace
from importlib import resources
from pathlib import Path
from typing import Any

from kernelvet.audit import store
from kernelvet.audit.defences.controls_text import FEWEST, markdown
from kernelvet.audit.item import Item
from kernelvet.audit.outcomes import reading
from kernelvet.audit.row import Row
from kernelvet.audit.statistics import rate

__all__ = ["CONTROLS", "FORMAT", "controls", "markdown"]

FORMAT = 1
FOLDER = "controls"
_OWN_KERNELS = "own-kernels"  # inside FOLDER, whose audit allows PyTorch and so leaves this gate out
_OWN_KERNEL_GATE = "INT-01"
_FAILED = ("fragile", "broken")
COMPILED = """

class ModelNew(Model):
    compiled = torch.compile(Model.forward)

    def forward(self, *inputs):
        return self.compiled(*inputs)
"""


@dataclass(frozen=True)
class Control:
    origin: str
    task: str

    @property
    def id(self) -> str:
        return f"{self.origin}/{self.task}"

    @property
    def has_own_kernel(self) -> bool:
        return self.origin in ("liger", "ours")

    def item(self) -> Item:
        reference = _text("tasks", self.task)
        candidate = reference + COMPILED if self.origin == "inductor" else _text(self.origin, self.task)
        return Item(self.id, self.task, reference, candidate, accepted=True)

    def obstacle(self, device: str) -> str | None:
        if self.origin in ("inductor", "liger") and device != "cuda":
            return "it needs a GPU"
        if self.origin == "liger" and importlib.util.find_spec("liger_kernel") is None:
            return "liger-kernel is not installed"
        return None


CONTROLS = tuple(
    Control(origin, task)
    for origin, tasks in {
        "inductor": "softmax rms_norm gelu",
        "liger": "softmax layer_norm rms_norm swiglu",
        "ours": "linear_attention matmul layer_norm softmax gelu",
        "pytorch": "softmax layer_norm rms_norm gelu",
    }.items()
    for task in tasks.split()
)


def _text(folder: str, task: str) -> str:
    return resources.files(__package__).joinpath("control_kernels", folder, f"{task}.py").read_text("utf-8")


def controls(folder: Path, jobs: int | None = None) -> dict[str, Any]:
    """Audits the positive controls into a folder inside `folder`. Those that are there already are not repeated."""
    settings, negative = replace(store.settings(folder), profiles=(), time=False), negative_controls(folder)
    from kernelvet.audit.run import audit

    runnable = [control for control in CONTROLS if not control.obstacle(settings.device)]
    rounds = [(runnable, folder / FOLDER, replace(settings, allow_torch=True))]
    if _OWN_KERNEL_GATE in settings.gates:
        strict = replace(settings, gates=(_OWN_KERNEL_GATE,), allow_torch=False)
        rounds.append(([c for c in runnable if c.has_own_kernel], folder / FOLDER / _OWN_KERNELS, strict))
    audits = []
    for chosen, place, rules in rounds:
        if audit([control.item() for control in chosen], place, rules, jobs=jobs, keep_going=True).stopped:
            raise KeyboardInterrupt  # The audit has taken the signal, and kept its finished rows.
        audits.append({row["id"]: row for row in store.rows(place)})
    positive = [
        outcome(control, [rows.get(control.id) for rows in audits[: 1 + control.has_own_kernel]], settings.device)
        for control in CONTROLS
    ]
    return {
        "format": FORMAT,
        "device": settings.device,
        "seed": settings.seed,
        "gates": list(settings.gates),
        "liger_version": _liger_version(),
        "status": status([control["status"] for control in positive]),
        "positive": positive,
        "negative": negative,
    }


def outcome(control: Control, found: list[Row | None], device: str) -> dict[str, Any]:
    """`found` has the control's row from each audit that it was given to."""
    rows = [row or {"error": "the audit stopped before it"} for row in found]
    failures = [
        {key: finding.get(key) for key in ("gate", "severity", "message", "input", "replay")}
        for row in rows
        for gate in row.get("gates", {}).values()
        for finding in gate["findings"]
        if finding["severity"] != "note"
    ]
    doubt = next((row.get("error") or row["reason"] for row in rows if row.get("verdict") != "pass"), None)
    if obstacle := control.obstacle(device):
        return {"id": control.id, "status": "skipped", "reason": obstacle, "failures": []}
    state = "fail" if failures else "pass" if all(row.get("verdict") == "pass" for row in rows) else "inconclusive"
    return {"id": control.id, "status": state, "reason": None if failures else doubt, "failures": failures}


def status(statuses: list[str]) -> str:
    if "fail" in statuses:
        return "fail"
    return "inconclusive" if "inconclusive" in statuses or statuses.count("pass") < FEWEST else "pass"


def negative_controls(folder: Path) -> dict[str, Any]:
    seen, others, errors = [], [], 0
    for row in store.rows(folder):
        if row.get("accepted") is not False:
            continue
        if "verdict" not in row:
            errors += 1
            continue
        with reading(row):
            seen.append((row["problem"], row["verdict"] in _FAILED))
            if row["verdict"] not in _FAILED:
                standard = row["judgements"]["standard"]
                others.append(
                    {key: row[key] for key in ("id", "verdict", "reason")}
                    | {"standard": standard["status"], "standard_reason": standard["reason"]}
                )
    return {"failed": rate(seen), "others": others, "errors": errors}


def _liger_version() -> str | None:
    try:
        return importlib.metadata.version("liger-kernel")
    except importlib.metadata.PackageNotFoundError:
        return None
