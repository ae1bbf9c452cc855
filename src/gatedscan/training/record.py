"""What is kept of a run, as plain data. docs/training.md describes each field."""

import dataclasses
import platform
from typing import Any, Literal, TypedDict

import torch
import triton

from gatedscan.nn.members import MEMBERS
from gatedscan.training.options import Options

FORMAT = 1


class Record(TypedDict):
    format: int
    status: Literal["running", "finished", "interrupted", "diverged", "failed"]
    fault: str | None
    options: dict[str, Any]
    data: str
    parameters: int
    machine: dict[str, Any]
    backend: str | None
    tokens_per_second: int | None
    weights_sha256: str | None
    sample: dict[str, str] | None
    held_out: list[dict[str, float]]
    losses: list[float]


def begin(options: Options, data: str, parameters: int) -> Record:
    return Record(
        format=FORMAT,
        status="running",
        fault=None,
        options=dataclasses.asdict(options) | {"text": options.text and str(options.text)},
        data=data,
        parameters=parameters,
        machine=_machine(options.device),
        backend=None,
        tokens_per_second=None,
        weights_sha256=None,
        sample=None,
        held_out=[],
        losses=[],
    )


def title(record: Record) -> str:
    data = "".join(letter if letter.isprintable() else ascii(letter)[1:-1] for letter in record["data"])
    return f"{MEMBERS[record['options']['member']].names[0]} on {data}"


def _machine(device: str) -> dict[str, Any]:
    return {
        "device": torch.cuda.get_device_name() if device == "cuda" else "the CPU",
        "threads": torch.get_num_threads(),
        "python": platform.python_version(),
        "torch": str(torch.__version__),
        "triton": triton.__version__,
    }
