"""The rows that the page embeds for its table, within limits."""

from __future__ import annotations

import base64
import gzip
import json
from pathlib import Path
from typing import Any

from kernelvet.audit import store
from kernelvet.audit.markup import counted
from kernelvet.audit.outcomes import findings
from kernelvet.audit.row import Row

MOST_KERNELS = 10_000
MOST_ROW_BYTES = 40 * 10**6
MOST_TEXT_CHARACTERS = 40 * 10**6
LONGEST_TEXT = 200_000

_FINDING = ("gate", "severity", "message", "tolerance_free", "input", "where", "got", "expected", "cause", "replay")


class Listing:
    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._kernels: list[str] = []  # as JSON
        self._texts: dict[str, str] = {}  # by hash
        self._row_bytes = self._text_characters = self._unlisted = self._without_text = 0

    def add(self, row: Row) -> None:
        if len(self._kernels) >= MOST_KERNELS or self._row_bytes >= MOST_ROW_BYTES:
            self._unlisted += 1
            return
        self._kernels.append(json.dumps(_kernel(row), separators=(",", ":")))
        self._row_bytes += len(self._kernels[-1])
        if item := store.item(self._folder, row):
            texts = {row["sha256"]["reference"]: item.reference, row["sha256"]["candidate"]: item.candidate}
            new = {sha256[:16]: text for sha256, text in texts.items() if sha256[:16] not in self._texts}
            size = sum(map(len, new.values()))
            if self._text_characters + size > MOST_TEXT_CHARACTERS or max(map(len, texts.values())) > LONGEST_TEXT:
                self._without_text += 1
            else:
                self._texts |= new
                self._text_characters += size

    def limits(self) -> str:
        """What was left out, in words."""
        said = []
        if self._unlisted:
            said.append(
                f"The table lists the first {counted(len(self._kernels), 'row')}: a page holds at most"
                f" {MOST_KERNELS:,}, or {MOST_ROW_BYTES // 10**6} MB of findings. The other {self._unlisted:,} are in"
                f" {store.RESULTS}, and count in the figures above."
            )
        if self._without_text:
            said.append(
                f"The text of {counted(self._without_text, 'kernel')} is left out: a page holds at most"
                f" {MOST_TEXT_CHARACTERS // 10**6} MB of text, and {LONGEST_TEXT // 1000} kB for one file."
            )
        return " ".join(said)

    def packed(self) -> str:
        """JSON, gzipped, in base 64: a tenth of the size, and nothing in it can close a tag."""
        data = f'{{"kernels":[{",".join(self._kernels)}],"texts":{json.dumps(self._texts)}}}'
        return base64.b64encode(gzip.compress(data.encode(), compresslevel=6, mtime=0)).decode()


def _kernel(row: Row) -> dict[str, Any]:
    hashes = {role: sha256[:16] for role, sha256 in row.get("sha256", {}).items()}
    kernel = {"id": row["id"], "problem": row.get("problem"), "rejected": row.get("accepted") is False, **hashes}
    if "error" in row:
        return kernel | {"verdict": "error", "reason": row["error"], "findings": [], "judgements": {}, "skipped": []}
    return kernel | {
        **{name: row[name] for name in ("verdict", "reason", "operation", "language")},
        "findings": [{name: finding[name] for name in _FINDING if finding.get(name)} for finding in findings(row)],
        "judgements": {name: [one["status"], one["reason"]] for name, one in row["judgements"].items()},
        "skipped": [name for name, gate in row["gates"].items() if gate["status"] == "skipped"],
    }
