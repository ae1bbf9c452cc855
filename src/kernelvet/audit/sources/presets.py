"""The layouts of four public data sets."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from kernelvet.audit.sources import wrapping
from kernelvet.audit.sources.fields import ENTRY, BadRow, class_name, is_positive, label, text, whole_number
from kernelvet.audit.sources.kernelbench import Problems, problem_name
from kernelvet.source import extract_code

Get = Callable[[str], Any]  # one row's value in a column, or None
Fields = dict[str, Any]


@dataclass(frozen=True)
class Preset:
    needs: tuple[str, ...]  # the columns that it is known by
    columns: Mapping[str, str]  # fields that are taken as they are
    convert: Callable[[Get, Problems | None], Fields]  # the others
    name: Callable[[Get], str] = lambda get: ""  # an id, where no one column has it
    joins: bool = False  # its references are KernelBench's files


def _drkernel(get: Get, problems: Problems | None) -> Fields:
    messages = get("messages")
    if not isinstance(messages, list):
        raise BadRow("messages is not a list")
    replies = [index for index in range(len(messages)) if str(get(f"messages.{index}.role")).lower() == "assistant"]
    best = whole_number(get("best_round"), "best_round")
    if not 1 <= best <= len(replies):
        raise BadRow(f"best_round is {best}, and there are {len(replies)} replies")
    reply = text(get(f"messages.{replies[best - 1]}.content"), f"the reply of round {best}")
    model = class_name(get("entry_point")) or "Model"
    entry = f"{model}New" if f"{model}New" in reply else ENTRY
    return {
        "reference": wrapping.as_model(text(get("original_python_code"), "original_python_code"), model),
        "candidate": extract_code(reply, entry),
        "entry": entry,
        "accepted": is_positive(get("final_speedup"), "final_speedup"),
    }


def _sakana(get: Get, problems: Problems | None) -> Fields:
    """The extension takes the functional module's arguments and weights, which the plain module may not share."""
    functional = extract_code(text(get("PyTorch_Code_Functional"), "PyTorch_Code_Functional"), "Model")
    return {
        "problem": _sakana_problem(get),
        "reference": functional,
        "candidate": wrapping.with_extension(functional, text(get("CUDA_Code"), "CUDA_Code")),
    }


def _sakana_problem(get: Get) -> str:
    return problem_name(whole_number(get("Level_ID"), "Level_ID"), whole_number(get("Task_ID"), "Task_ID"))


def _samples(get: Get, problems: Problems | None) -> Fields:
    assert problems
    return problems.fields(whole_number(get("level"), "level"), whole_number(get("problem_id"), "problem_id"))


def _kernelbook(get: Get, problems: Problems | None) -> Fields:
    model = class_name(get("entry_point")) or "Model"
    return {
        "reference": wrapping.as_model(text(get("python_code"), "python_code"), model),
        "candidate": wrapping.with_grid(text(get("triton_code"), "triton_code")),
        "entry": f"{model}New",
    }


LAYOUTS = {
    "drkernel": Preset(
        ("original_python_code", "entry_point", "messages", "best_round", "final_speedup"),
        {"id": "uuid", "speedup": "final_speedup"},
        _drkernel,
    ),
    "sakana": Preset(
        ("Level_ID", "Task_ID", "Kernel_Name", "CUDA_Code", "PyTorch_Code_Functional"),
        {"accepted": "Correct"},
        _sakana,
        name=lambda get: f"{_sakana_problem(get)}/{label(get('Kernel_Name'), 'Kernel_Name')}",
    ),
    "kernelbench-samples": Preset(
        ("level", "problem_id", "kernel"), {"candidate": "kernel", "accepted": "correct"}, _samples, joins=True
    ),
    "kernelbook": Preset(("python_code", "triton_code", "entry_point"), {"id": "uuid"}, _kernelbook),
}
PRESETS = tuple(LAYOUTS)
