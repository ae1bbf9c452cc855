"""A record as the bytes of two files, and reading them back."""

from __future__ import annotations

import hashlib
import json
import re
from pathlib import Path
from typing import Any

import safetensors.torch

from kernelvet.counterexample.encoding import Encoder, Unstorable, revive, typed
from kernelvet.counterexample.record import FORMAT, RECORD, TENSORS, Record
from kernelvet.errors import UsageError, one_line

MOST_TENSOR_BYTES = 512 * 2**20
_MOST_RECORD_BYTES = 16 * 2**20
_HEADER_ROOM = 16 * 2**20
_SHORT_LIST = re.compile(r"\[\n\s+((?:-?\d+,\n\s+)*-?\d+)\n\s+\]")


def weigh(size: int) -> None:
    if size > MOST_TENSOR_BYTES:
        raise Unstorable(f"its tensors take more than the limit of {MOST_TENSOR_BYTES / 2**20:g} MiB")


def to_files(record: Record) -> dict[str, bytes]:
    encoder = Encoder()
    document = {"format": FORMAT, **encoder.encode(record)}
    weigh(sum(tensor.nbytes for tensor in encoder.tensors.values()))
    files = {}
    if encoder.tensors:
        files[TENSORS] = safetensors.torch.save(encoder.tensors)
        document["sha256"] = hashlib.sha256(files[TENSORS]).hexdigest()
    text = json.dumps(document, indent=2, allow_nan=False)
    files[RECORD] = (_SHORT_LIST.sub(lambda match: f"[{' '.join(match[1].split())}]", text) + "\n").encode()
    return files


def find(path: Path) -> list[Path]:
    """The counterexample that a path names, or those in the folder that it names."""
    try:
        if path.is_file() and path.name in (RECORD, TENSORS):
            return [path.parent]
        if not path.is_dir():
            raise UsageError(f"{path} {'is not a folder that --save wrote' if path.exists() else 'does not exist'}")
        if _holds_one(path):
            return [path]
        found = sorted(inner for inner in path.iterdir() if not inner.name.startswith(".") and _holds_one(inner))
    except (OSError, ValueError) as error:
        raise UsageError(f"{path} cannot be read: {getattr(error, 'strerror', error)}") from None
    if not found:
        raise UsageError(f"{path} holds no counterexample: there is no {RECORD} in it, or in its folders")
    return found


def _holds_one(folder: Path) -> bool:
    return (folder / RECORD).exists() or (folder / TENSORS).exists()


def read(folder: Path) -> Record:
    """Raises UsageError if a file is missing, damaged or of a later format."""
    path = folder / RECORD
    text = _bytes(path, _MOST_RECORD_BYTES)
    try:
        document = json.loads(text, object_pairs_hook=_without_repeats)
        if not isinstance(document, dict) or type(version := document.get("format")) is not int or version < 1:
            raise ValueError("it names no format")
        if version > FORMAT:
            raise UsageError(f"{path} has format {version}, and this kernelvet reads up to {FORMAT}: upgrade it")
        tensors = _tensors(folder / TENSORS, document["sha256"]) if "sha256" in document else {}
        record = typed(json.loads(text, object_hook=lambda node: revive(node, tensors)), Record)
        _check(record)
    except ValueError as error:
        raise UsageError(f"{path} is damaged: {one_line(error).partition(': ')[2]}") from None
    except (LookupError, TypeError, RuntimeError, OverflowError) as error:
        raise UsageError(f"{path} is damaged: a tensor or value cannot be rebuilt ({one_line(error, 120)})") from None
    return record


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    node: dict[str, Any] = {}
    for key, value in pairs:
        if key in node:
            raise ValueError(f"{key!r} is given twice")
        node[key] = value
    return node


def _tensors(path: Path, digest: Any) -> dict[str, Any]:
    data = _bytes(path, MOST_TENSOR_BYTES + _HEADER_ROOM)
    if hashlib.sha256(data).hexdigest() != digest:
        raise UsageError(f"{path} is damaged: its checksum is not the one in {RECORD}")
    try:
        return safetensors.torch.load(data)
    except safetensors.SafetensorError as error:
        raise UsageError(f"{path} is damaged: {one_line(error)}") from None


def _bytes(path: Path, limit: int) -> bytes:
    try:
        if not path.is_file():
            raise UsageError(f"{path} is missing")
        if path.stat().st_size > limit:
            raise UsageError(f"{path} is damaged: it is larger than {limit // 2**20} MiB")
        return path.read_bytes()
    except OSError as error:
        raise UsageError(f"{path} cannot be read: {error.strerror}") from None


def _check(record: Record) -> None:
    settings, run = record.settings, record.run
    if not all(0 < limit < 1e18 for limit in (settings.timeout, settings.time_limit, settings.memory_limit)):
        raise ValueError("a limit in settings is not a positive number")
    if run and (not run.calls or not record.fault or (run.cast is not None and len(run.cast) != 2)):
        raise ValueError("run is incomplete")
    if run and not (0 <= run.filler < 256 and min([run.config, *run.offsets]) >= 0):
        raise ValueError("run has a filler, config or offset that is out of range")
