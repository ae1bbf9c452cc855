"""The readers' labels: the sheet that they fill, and what is kept of it."""

from __future__ import annotations

import csv
import io
import re
import unicodedata
from collections.abc import Iterator, Sequence
from pathlib import Path

from kernelvet.audit.defences.sample_draw import PASS, Entry
from kernelvet.errors import UsageError
from kernelvet.source import read_text
from kernelvet.text import printable

OF_A_FAILURE = ("real", "false alarm", "unsure")
OF_A_PASS = ("right pass", "miss", "unsure")
LABELLERS = ("person", "model")

_COLUMNS = ("n", "id", "gate", "label", "labeller", "note")
_NEEDED = {"id", "label", "labeller"}
_SPELLINGS = {"labeler": "labeller", "notes": "note"}
_LEFT_ALONE = re.compile(r"(?!(true|false)$|(jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*\W*\d)[a-z]", re.I)

Label = dict[str, str]


def sheet(entries: Sequence[Entry]) -> bytes:
    out = io.StringIO()
    csv.writer(out).writerows([_COLUMNS, *((e["n"], _cell(e["id"]), _cell(e["gate"]), "", "", "") for e in entries)])
    return out.getvalue().encode("utf-8-sig")


def _cell(text: str) -> str:
    """An apostrophe keeps a spreadsheet from taking it for a formula, a number or a date."""
    text = re.sub(r";(?=[\s\"]*[=+@-])", ";'", printable(text))  # Some split a line at semicolons.
    return text if _LEFT_ALONE.match(text) else f"'{text}"


def read(path: Path, entries: Sequence[Entry]) -> list[Label]:
    """The labels in a filled sheet. Raises UsageError, naming the line, unless all of them can be taken."""
    labels = []
    for line, cells in _records(path):
        if label := _word(cells.get("label", "")):
            where = f"line {line} of {path}"
            entry = _entry(cells, entries, where)
            allowed, labeller = OF_A_PASS if entry["gate"] == PASS else OF_A_FAILURE, _word(cells.get("labeller", ""))
            if label not in allowed:
                kind = "a pass" if entry["gate"] == PASS else "a failure"
                raise UsageError(f"{where}: the label is {label!r:.60}; that of {kind} is one of {', '.join(allowed)}")
            if labeller not in LABELLERS:
                raise UsageError(f"{where}: the labeller is {labeller!r:.60}; it must be person or model")
            note = cells.get("note", "")
            labels.append(
                {"id": entry["id"], "gate": entry["gate"], "label": label, "labeller": labeller, "note": note}
            )
    if not labels:
        raise UsageError(f"{path} holds no label; fill its label and labeller columns")
    return labels


def _word(cell: str) -> str:
    return _bare(re.sub(r"[_-]", " ", cell)).lower().rstrip(".")


def _entry(cells: dict[str, str], entries: Sequence[Entry], where: str) -> Entry:
    name, gate = cells.get("id", ""), cells.get("gate", "")
    found = [entry for entry in entries if _bare(name) in (_bare(entry["id"]), _bare(_cell(entry["id"])))]
    if len(found) != 1:
        found = [e for e in entries if _bare(name).casefold() == _bare(_cell(e["id"])).casefold()] + found
        found = [entry for entry in found if len(found) == 1 or str(entry["n"]) == cells.get("n")]
    if not found:
        raise UsageError(f"{where}: the id {name!r:.200} does not name one kernel of this sample")
    if gate and _word(gate) != _word(found[0]["gate"]):
        raise UsageError(f"{where}: the gate is {gate!r:.60}, but {name!r:.200} was sampled for {found[0]['gate']}")
    return found[0]


def _bare(name: str) -> str:
    return " ".join(unicodedata.normalize("NFKC", name).lstrip("'").split())


def _records(path: Path) -> Iterator[tuple[int, dict[str, str]]]:
    """The rows under the header, by column. The header shows the delimiter."""
    text = read_text(path, "labels")
    lines = io.StringIO(text, newline="").readlines()
    for start, line in enumerate(lines):
        for delimiter in ",;\t|":
            header = [_word(cell.strip().strip('"')) for cell in line.split(delimiter)]
            header = [_SPELLINGS.get(name, name) for name in header]
            if set(header) >= _NEEDED:
                yield from _rows(path, lines, start, header, delimiter)
                return
    raise UsageError(f"{path} has no header with the columns id, label and labeller; save labels.csv as CSV")


def _rows(
    path: Path, lines: list[str], start: int, header: list[str], delimiter: str
) -> Iterator[tuple[int, dict[str, str]]]:
    if twice := [name for name in _COLUMNS if header.count(name) > 1]:
        raise UsageError(f"{path} has two columns named {twice[0]}")
    reader = csv.reader(lines[start + 1 :], delimiter=delimiter, skipinitialspace=True, strict=True)
    try:
        for cells in reader:
            if header[-1] == "note":  # A note that was typed without quotes may hold the delimiter.
                cells[len(header) - 1 :] = [f"{delimiter} ".join(filter(None, cells[len(header) - 1 :]))]
            row = dict(zip(header, map(str.strip, cells)))
            if _word(row.get("label", "")) != "label":  # Joined sheets repeat their header.
                yield start + 1 + reader.line_num, row
    except csv.Error as error:
        raise UsageError(
            f"line {start + 1 + reader.line_num} of {path} is not CSV ({error}); check its quotes"
        ) from None


def merged(kept: Sequence[Label], new: Sequence[Label], place: Path) -> list[Label]:
    """A label is never replaced, and a person's and a model's stand side by side."""
    labels = {(label["id"], label["labeller"]): dict(label) for label in kept}
    for label in new:
        old = labels.setdefault((label["id"], label["labeller"]), dict(label))
        if old["label"] != label["label"]:
            raise UsageError(
                f"{label['id']!r:.200} is labelled both {old['label']!r} and {label['label']!r} by a "
                f"{label['labeller']}, so nothing was taken; to change a kept label, delete it from {place}"
            )
        if label["note"] not in old["note"]:
            old["note"] = label["note"] if old["note"] in label["note"] else f"{old['note']}\n{label['note']}"
    return list(labels.values())
