"""Rows as an audit stores them, made to order."""

import base64
import gzip
import json
import re

from kernelvet.audit.item import Item, kept_as
from kernelvet.audit.row import identity
from kernelvet.report.model import Finding, GateResult, Report

GATES = ("CMP-01", "CMP-03", "EXC-01", "MEM-04", "MEM-05")
HOSTILE = (
    "</script><script>window.owned=1</script><img src=x.png onerror=window.owned=1><!-- "
    "[a](b) ![c](d.png) `e` *f* | \\| $\\frac{$ &amp; {{ 7 * 7 }} \x1b[2J"
)


def fault(gate, ratio=None, severity="fragile", free=None, message="is wrong", **details):
    free = ratio is None if free is None else free
    replay = f"kernelvet check reference.py candidate.py --gates {gate}"
    fields = {"replay": replay, **details}
    return Finding(gate=gate, severity=severity, message=message, tolerance_free=free, ratio=ratio, **fields)


def judgement(parts, free=False):
    """Its status is that of its first part. None is a skip."""
    words = {True: "fail", False: "pass", None: "skipped"}
    stored = {name: {"status": words[failed], "reason": None} for name, failed in parts.items()}
    status = words[next(iter(parts.values()))]
    return {"version": 1, "status": status, "reason": None, "tolerance_free": free, "parts": stored}


def row(name, *faults, accepted=True, doubt=None, ratio=1.0, skipped=(), text="pass", standard=(False, False), **more):
    """`ratio` is the highest among the probes that passed."""
    gates = {}
    for gate in GATES:
        own = [finding for finding in faults if finding.gate == gate]
        failed = [finding for finding in own if finding.severity != "note"]
        status = "skipped" if gate in skipped else "fail" if failed else "note" if own else "pass"
        highest = max([ratio, *(finding.ratio or 0.0 for finding in failed)])
        measured = {} if gate in skipped else {"ratio": highest}
        gates[gate] = GateResult(status=status, version=1, findings=own, measured=measured)
    severities = {finding.severity for finding in faults}
    verdict = next((one for one in ("broken", "fragile") if one in severities), "inconclusive" if doubt else "pass")
    fixed = {"reference": "r.py", "candidate": "c.py", "device": "cpu", "seed": 0, "seconds": 1.0, "coverage": 1.0}
    report = Report(verdict=verdict, reason=doubt, gates=gates, **fixed)
    judgements = {"standard": judgement(dict(zip(("1e-2", "1e-4"), standard)))}
    if "paper" in more:
        judgements["paper"] = more.pop("paper")
    about = {"operation": "matmul", "language": "triton", "hardware": "CPU", "degenerate": False}
    item = Item(name, name, "reference", text, accepted=accepted)
    return identity(item) | about | report.to_dict() | {"judgements": judgements} | more


def error(name, message):
    return {"format": 1, "id": name, "error": message}


def audit(folder, rows, texts=()):
    folder.mkdir(parents=True, exist_ok=True)
    with (folder / "results.jsonl").open("w") as file:
        file.writelines(json.dumps(one) + "\n" for one in rows)
    for text in ("reference", *texts) if texts else ():
        path = folder / kept_as(Item("", "", "", text).hashes["candidate"])
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(text.encode())
    return folder


def embedded(page):
    return json.loads(gzip.decompress(base64.b64decode(re.search(r'<script id="data"[^>]*>([^<]*)<', page)[1])))


def hostile_rows():
    words = dict.fromkeys(("message", "input", "where", "got", "expected", "cause", "replay"), HOSTILE)
    about = dict.fromkeys(("operation", "language", "hardware"), HOSTILE)
    return [
        row(HOSTILE, fault("CMP-01", **words), text=HOSTILE, **about),
        row("__proto__/\ud800", fault("CMP-03", 80.0), operation="constructor"),
        row(f"rejected {HOSTILE}", fault("CMP-01", 900.0), accepted=False),
        row("doubtful", doubt=HOSTILE),
        error("unread", f"{HOSTILE}\n# heading"),
    ]
