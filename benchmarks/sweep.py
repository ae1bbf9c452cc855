"""Check many pairs with warm workers, and write one JSON row each.

    python benchmarks/sweep.py OUT.jsonl FOLDER...            each folder holds reference.py and candidate.py
    python benchmarks/sweep.py OUT.jsonl TASK.py... --allow-torch --entry Model    each task against itself
    python benchmarks/sweep.py OUT.jsonl TASK.py... --allow-torch --compile        against torch.compile of itself

Rows already in OUT.jsonl are kept and not run again.
"""

from __future__ import annotations

import argparse
import collections
import hashlib
import json
import multiprocessing
import statistics
import time
from pathlib import Path
from typing import Any

_COMPILED = """

class ModelNew(Model):
    compiled = torch.compile(Model.forward)

    def forward(self, *inputs):
        return self.compiled(*inputs)
"""


def _check(job: tuple[Path, dict[str, Any], float]) -> dict[str, Any] | None:
    import kernelvet

    path, options, deadline = job
    if time.time() > deadline:
        return None
    reference, candidate = (path / "reference.py", path / "candidate.py") if path.is_dir() else (path, path)
    if path.is_file() and (path.parent / "reference.py").exists():
        reference = path.parent / "reference.py"
    row = {"id": str(path), "sha256": hashlib.sha256(candidate.read_bytes()).hexdigest()}
    subject = candidate.read_text() + _COMPILED if options.pop("compile") else candidate
    options["save"] = options["save"] and options["save"] / path.stem
    try:
        return {**row, **kernelvet.check(reference, subject, **options).to_dict()}
    except kernelvet.KernelvetError as error:
        return {**row, "verdict": "error", "reason": str(error), "seconds": 0.0, "gates": {}}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("out", type=Path)
    parser.add_argument("paths", type=Path, nargs="+")
    parser.add_argument("--device", default="auto")
    parser.add_argument("--entry", default="ModelNew")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--allow-torch", action="store_true")
    parser.add_argument("--compile", action="store_true", help="check each task against torch.compile of itself")
    parser.add_argument("--save", type=Path, help="a folder for the counterexamples, which are not shrunk")
    parser.add_argument("--jobs", type=int, default=2)
    parser.add_argument("--stop-after", type=float, default=1e9, help="seconds after which no check starts")
    args = parser.parse_args()

    rows = [json.loads(line) for line in args.out.read_text().splitlines()] if args.out.exists() else []
    done = {row["id"] for row in rows}
    options = {"device": args.device, "entry": args.entry, "seed": args.seed, "allow_torch": args.allow_torch}
    options |= {"compile": args.compile, "save": args.save, "shrink": 0}
    jobs = [(path, options, time.time() + args.stop_after) for path in args.paths if str(path) not in done]
    with multiprocessing.get_context("spawn").Pool(args.jobs) as pool, args.out.open("a") as out:
        for row in filter(None, pool.imap_unordered(_check, jobs)):
            rows.append(row)
            print(json.dumps(row), file=out, flush=True)
            failed = " ".join(name for name, gate in row["gates"].items() if gate["status"] == "fail")
            print(f"{row['id']} {row['verdict']} {row['seconds']:.0f}s {failed} {row['reason'] or ''}", flush=True)
    verdicts = collections.Counter(row["verdict"] for row in rows)
    print(f"{len(rows)} rows, {dict(verdicts)}, median {statistics.median(row['seconds'] for row in rows):.1f} s")


if __name__ == "__main__":
    main()
