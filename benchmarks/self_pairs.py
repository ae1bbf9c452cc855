"""Pair each task with itself, as JSONL for `kernelvet audit --allow-torch`. A failure there is a likely false alarm."""

from __future__ import annotations

import argparse
import json
from pathlib import Path

from kernelvet.audit.defences.controls import COMPILED
from kernelvet.errors import UsageError
from kernelvet.source import read_text


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tasks", type=Path, nargs="+", metavar="TASK.py")
    parser.add_argument("--compile", action="store_true", help="pair it with torch.compile of itself")
    args = parser.parse_args()
    suffix, entry = (COMPILED, "ModelNew") if args.compile else ("", "Model")
    for path in args.tasks:
        try:
            text = read_text(path, "task")
        except UsageError as error:
            parser.error(str(error))
        print(json.dumps({"id": str(path), "reference": text, "candidate": text + suffix, "entry": entry}))


if __name__ == "__main__":
    main()
