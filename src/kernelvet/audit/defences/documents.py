"""The defences' small files. Each appears whole, and one of a later format is refused."""

from __future__ import annotations

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from kernelvet.errors import UsageError
from kernelvet.files import write

FORMAT = 1


def write_json(path: Path, document: Mapping[str, Any]) -> None:
    write(path, (json.dumps({"format": FORMAT, **document}, indent=1, allow_nan=False) + "\n").encode())


def read_json(path: Path, *fields: str) -> dict[str, Any] | None:
    """None if there is no such file."""
    try:
        document = json.loads(path.read_bytes())
    except FileNotFoundError:
        return None
    except OSError as error:
        raise UsageError(f"cannot read {path}: {error.strerror}") from None
    except (ValueError, RecursionError) as error:
        raise UsageError(f"{path} is damaged: {error}") from None
    if not isinstance(document, dict) or type(document.get("format")) is not int:
        raise UsageError(f"{path} is damaged: it names no format")
    if document["format"] > FORMAT:
        raise UsageError(f"{path} has format {document['format']}, and this kernelvet reads up to {FORMAT}; upgrade it")
    if missing := [field for field in fields if field not in document]:
        raise UsageError(f"{path} is damaged: it has no {missing[0]}")
    return document
