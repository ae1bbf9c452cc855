"""Holds gatedscan, bugs seeded in it, or its peers to the family's contracts. A row is written as each check ends.

    python benchmarks/recurrence_contracts.py {portable,native,bugs,peers} OUT.jsonl [--jobs N] [--head-size N]

Rows that OUT already has are not run again.
"""

import argparse
import importlib.util
import itertools
import json
import re
import sys
import tempfile
from concurrent.futures import ProcessPoolExecutor, as_completed
from pathlib import Path
from typing import Any, NamedTuple

import recurrence_bugs
import torch

from kernelvet import recurrence


class Job(NamedTuple):
    subject: str  # a back end of ours, a bug or a peer
    member: str
    packed: bool
    state: bool = True

    def __str__(self) -> str:
        return " ".join([self.subject, self.member, *["packed"] * self.packed, *["stateless"] * (not self.state)])


_FORMS = {"batched": (False, True), "packed": (True, True), "stateless": (False, False)}  # packed, and with a state
_PEERS = {"fla": "recurrence_pinned", "flash_qla": "flash_qla"}
_TIMEOUT = 600  # so that no probe is skipped for its compiling


def jobs(kind: str) -> list[Job]:
    if kind == "bugs":
        return [Job(name, bug.member, bug.packed, bug.state) for name, bug in recurrence_bugs.BUGS.items()]
    subjects = [peer for peer in _PEERS if importlib.util.find_spec(peer)] if kind == "peers" else [kind]
    choices = itertools.product(subjects, recurrence.MEMBERS, _FORMS.values())
    every = (Job(subject, member, *form) for subject, member, form in choices)
    return [job for job in every if job.subject != "flash_qla" or job.member == "gated_delta_rule"]


def judge(job: Job, **options: Any) -> dict[str, Any]:
    with tempfile.TemporaryDirectory() as folder:
        if job.subject in recurrence_bugs.BUGS:
            recurrence_bugs.seed(job.subject, Path(folder))
            module, options = recurrence_bugs.COPY, {"keywords": {"backend": "portable"}, "fail_fast": True, **options}
        elif job.subject in _PEERS:
            module, options = _PEERS[job.subject], {"timeout": _TIMEOUT, **options}
        else:
            module, options = "gatedscan", {"keywords": {"backend": job.subject}, "timeout": _TIMEOUT, **options}
        sys.path.append(folder)
        try:
            function = f"{module}.chunk_{job.member}"
            report = recurrence.check(job.member, function, packed=job.packed, state=job.state, **options)
        finally:
            sys.path.remove(folder)
    facts = {name: getattr(report, name) for name in ("verdict", "reason", "doubt", "coverage", "seconds", "seed")}
    return {
        "format": 1,
        **job._asdict(),
        **facts,
        "device": torch.cuda.get_device_name() if report.device == "cuda" else "cpu",
        "head_size": options["head_size"],
        "gates": options.get("gates"),
        "versions": report.versions,
        "probes": {name: gate.probes for name, gate in report.gates.items()},
        "statuses": {name: gate.status for name, gate in report.gates.items()},
        "not_tried": {name: gate.not_tried for name, gate in report.gates.items() if gate.not_tried},
        "findings": [
            {
                name: getattr(finding, name)
                for name in ("gate", "severity", "message", "input", "where", "got", "expected")
            }
            for gate in report.gates.values()
            for finding in gate.findings
        ],
    }


def _job(row: dict[str, Any]) -> Job:
    return Job(*(row[name] for name in Job._fields))


def finished(rows: list[dict[str, Any]], **settings: Any) -> set[Job]:
    """A check of some gates does not stand for a check of all."""
    return {_job(row) for row in rows if all(row.get(name) == value for name, value in settings.items())}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("kind", choices=["portable", "native", "bugs", "peers"])
    parser.add_argument("out", type=Path)
    parser.add_argument("--jobs", type=int, default=1)
    parser.add_argument("--head-size", type=int, default=128)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--member", choices=recurrence.MEMBERS)
    parser.add_argument("--form", choices=_FORMS)
    parser.add_argument("--gates", help="ids or families; all by default")
    parser.add_argument("--time-limit", type=float, default=900, help="seconds for one check")
    parser.add_argument("--save", type=Path, help="a folder for each failure's input and stand-alone script")
    given = parser.parse_args()
    rows = [json.loads(line) for line in given.out.read_text().splitlines()] if given.out.exists() else []
    done = finished(rows, seed=given.seed, head_size=given.head_size, gates=given.gates)
    wanted = [job for job in jobs(given.kind) if job not in done and given.member in (None, job.member)]
    wanted = [job for job in wanted if _FORMS.get(given.form) in (None, (job.packed, job.state))]
    options = {"head_size": given.head_size, "seed": given.seed, "gates": given.gates, "time_limit": given.time_limit}
    with ProcessPoolExecutor(given.jobs, max_tasks_per_child=1) as pool, given.out.open("a") as out:
        futures = []
        for job in wanted:
            save = given.save and given.save / re.sub(r"\W+", "-", str(job))
            futures.append(pool.submit(judge, job, save=save, **options))
        for future in as_completed(futures):
            row = future.result()
            print(json.dumps(row), file=out, flush=True)
            failed = sorted({finding["gate"] for finding in row["findings"] if finding["severity"] != "note"})
            print(_job(row), row["verdict"], *failed, flush=True)


if __name__ == "__main__":
    main()
