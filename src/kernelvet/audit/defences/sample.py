"""Defence 4: a stratified sample of verdicts, each rerun by a stand-alone script and read against its source."""

from __future__ import annotations

import contextlib
import fcntl
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from kernelvet.audit import store
from kernelvet.audit.defences import sample_labels, sample_rerun
from kernelvet.audit.defences.documents import FORMAT, read_json, write_json
from kernelvet.audit.defences.sample_draw import MOST, Entry, draw, verdicts
from kernelvet.audit.defences.sample_figures import figures
from kernelvet.audit.defences.sample_labels import LABELLERS, Label
from kernelvet.audit.defences.sample_rerun import NOT_RUN
from kernelvet.audit.defences.sample_text import markdown, verdict_in_words
from kernelvet.audit.item import Item
from kernelvet.errors import UsageError, one_line
from kernelvet.files import write
from kernelvet.source import extract_code

__all__ = ["FORMAT", "markdown", "sample"]

SIZE = 60


def sample(
    folder: Path,
    size: int | None = None,
    seed: int | None = None,
    labels: Path | None = None,
    rerun: bool = True,
    jobs: int | None = None,
    told: Callable[[str], None] = lambda text: None,
) -> dict[str, Any]:
    """Draws the sample unless `folder` has one, takes the labels, and reruns what has not been rerun."""
    settings, place = store.settings(folder), folder / "sample"
    if size is not None and not 1 <= size <= MOST:
        raise UsageError(f"size is {size}; it must be from 1 to {MOST}")
    with _alone_in(place):
        if (drawn := read_json(place / "draw.json", "seed", "size", "population", "entries")) is None:
            if labels:
                raise UsageError(f"{place} holds no sample yet, so there is nothing to label")
            drawn = draw(lambda: store.rows(folder), size or SIZE, settings.seed if seed is None else seed)
            write_json(place / "draw.json", drawn)
        for name, given in (("size", size), ("seed", seed)):
            if given not in (None, drawn[name]):
                raise UsageError(f"{place} was drawn with {name} {drawn[name]}; to draw again, move that folder away")
        with _intact(place / "draw.json"):
            entries, (items, current) = drawn["entries"], _look_up(folder, drawn["entries"])
            for entry in entries:
                _furnish(place / str(int(entry["n"])), entry, items.get(entry["id"]))
        if not (place / "labels.csv").exists():
            write(place / "labels.csv", sample_labels.sheet(entries))
        kept = _take_labels(place / "labels.json", labels, entries)
        work = [(e, items[e["id"]]) for e in entries if e["id"] in items and _outcome(place, e)["script"] == NOT_RUN]
        if rerun and work:
            sample_rerun.rerun(work, place, settings, jobs, told)
        listed = [_listed(place, entry, kept, entry["id"] in items, entry["id"] in current) for entry in entries]
    labelled = {who: found for who in LABELLERS if (found := figures(listed, drawn["population"], who))}
    return {"format": FORMAT, **drawn, "entries": listed, "labelled": labelled}


@contextlib.contextmanager
def _alone_in(place: Path) -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        try:
            place.mkdir(exist_ok=True)
            fcntl.flock(stack.enter_context((place / ".lock").open("ab")), fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise UsageError(f"another kernelvet is at work in {place}") from None
        except OSError as error:
            raise UsageError(f"cannot write to {place}: {error.strerror}") from None
        yield


@contextlib.contextmanager
def _intact(path: Path) -> Iterator[None]:
    try:
        yield
    except (LookupError, TypeError, AttributeError, ValueError) as error:
        raise UsageError(f"{path} is damaged ({one_line(error)})") from None


def _look_up(folder: Path, entries: list[Entry]) -> tuple[dict[str, Item], set[str]]:
    """The kernels whose texts are kept as they were drawn, and the ids of those that still have the drawn verdict."""
    wanted = {entry["id"]: entry for entry in entries}
    rows = {name: entry | {"accepted": None} for name, entry in wanted.items()}
    current = set()
    for row in store.rows(folder):
        if (entry := wanted.get(row["id"])) and row.get("sha256") == entry["sha256"]:
            rows[row["id"]] = row
            if entry["gate"] in verdicts(row):
                current.add(row["id"])
    return {name: item for name, row in rows.items() if (item := store.item(folder, row))}, current


def _furnish(place: Path, entry: Entry, item: Item | None) -> None:
    if not (place / "verdict.json").exists():
        write(place / "verdict.txt", verdict_in_words(entry).encode())
        write_json(place / "verdict.json", entry)
    if item and not (place / "candidate.py").exists():
        write(place / "reference.py", extract_code(item.reference, "Model").encode(errors="replace"))
        write(place / "candidate.py", extract_code(item.candidate, item.entry).encode(errors="replace"))


def _take_labels(path: Path, sheet: Path | None, entries: list[Entry]) -> dict[tuple[str, str], Label]:
    with _intact(path):
        kept = sample_labels.merged([], (read_json(path, "labels") or {"labels": []})["labels"], path)
    if sheet:
        kept = sample_labels.merged(kept, sample_labels.read(sheet, entries), path)
        write_json(path, {"labels": kept})
    return {(label["id"], label["labeller"]): label for label in kept}


def _outcome(place: Path, entry: Entry) -> dict[str, Any]:
    return sample_rerun.outcome(place / str(entry["n"])) or {"script": NOT_RUN, "why": "", "verdict": None}


def _listed(place: Path, entry: Entry, kept: dict[tuple[str, str], Label], has_source: bool, current: bool) -> Entry:
    outcome = _outcome(place, entry)
    labels = {who: label for who in LABELLERS if (label := kept.get((entry["id"], who)))}
    lacking = outcome["script"] == NOT_RUN and not has_source
    return {key: entry[key] for key in ("n", "id", "problem", "language", "verdict", "gate")} | {
        "message": entry["finding"] and entry["finding"]["message"],
        "current": current,
        "script": outcome["script"],
        "why": "the audit does not keep its source" if lacking else outcome["why"],
        "verdict_again": outcome["verdict"],
        "labels": {who: {key: label[key] for key in ("label", "note")} for who, label in labels.items()},
    }
