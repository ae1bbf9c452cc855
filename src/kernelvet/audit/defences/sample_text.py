"""The sample in words: its result as Markdown, and one verdict for its reader."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Mapping
from typing import Any

from kernelvet.audit.defences.sample_draw import PASS, Entry
from kernelvet.audit.markup import Table, counted, percent, plain
from kernelvet.text import printable

_SCRIPTS = ("reproduced", "not reproduced", "no script", "not run")
_HEADINGS = {"person": "Labelled by a person", "model": "Model-labelled"}
_TOLD = ("severity", "message", "input", "where", "got", "expected", "cause", "replay")


def verdict_in_words(entry: Entry) -> str:
    lines = {key: entry[key] for key in ("id", "problem", "language", "verdict")}
    if finding := entry["finding"]:
        lines |= {"gate": entry["gate"]} | {key: finding[key] for key in _TOLD if finding.get(key)}
        lines["question"] = "Does candidate.py have this fault? Label it real, false alarm or unsure."
    else:
        lines["question"] = "Does candidate.py compute what reference.py does? Label it right pass, miss or unsure."
    return "".join(f"{key:9} {printable(str(value))}\n" for key, value in lines.items())


def markdown(result: Mapping[str, Any]) -> str:
    entries = result["entries"]
    passes = [entry for entry in entries if entry["gate"] == PASS]
    problems = counted(len({entry["problem"] for entry in entries}), "problem")
    head = f"{counted(len(entries), 'verdict')} from {problems}, drawn with seed {result['seed']}: "
    head += f"{len(entries) - len(passes)} failed and {len(passes)} passed."
    if rerun := [entry for entry in passes if entry["verdict_again"]]:
        head += f" Under another seed, {sum(e['verdict_again'] == PASS for e in rerun)} of {len(rerun)} passed again."
    if gone := sum(not entry["current"] for entry in entries):
        head += f" The audit no longer gives {gone} of these verdicts; they still count here."
    parts = ["## A sample of verdicts", head, _strata(result), *_labels(result, len(passes))]
    if odd := [(str(e["n"]), e["id"], e["gate"], "; ".join(remarks)) for e in entries if (remarks := list(_odd(e)))]:
        parts += ["### Worth a look", Table(("Folder", "Kernel", "Stratum", "Why"), odd).markdown()]
    return "\n\n".join(parts) + "\n"


def _strata(result: Mapping[str, Any]) -> str:
    rows = []
    for name, count in result["population"].items():
        scripts = Counter(entry["script"] for entry in result["entries"] if entry["gate"] == name)
        rows.append([name, count, scripts.total(), *(scripts[outcome] for outcome in _SCRIPTS)])
    rows.append(["All", *(sum(column) for column in list(zip(*rows))[1:])])
    return Table(("Stratum", "In the audit", "Sampled", *map(str.capitalize, _SCRIPTS)), rows).markdown()


def _labels(result: Mapping[str, Any], passes: int) -> Iterator[str]:
    if not result["labelled"]:
        yield "Nothing is labelled yet. Fill `sample/labels.csv`, and give it to `--labels`."
    for labeller, figures in result["labelled"].items():
        yield f"### {_HEADINGS[labeller]}"
        if (real := figures["real"])["total"]:
            weighted = figures["real_weighted"]
            ends = f"{percent(weighted['low'])[:-1]} to {percent(weighted['high'])[:-1]}"
            yield (
                f"{real['count']} of {real['total']} failures are real ({_HEADINGS[labeller].lower()}): {plain(real)}, "
                f"with its 95% interval. Weighted by stratum it is {percent(weighted['rate'])} ({ends}), for gates "
                f"that hold {percent(weighted['covered'])} of the audit's failures. An unsure one counts as not real."
            )
        for kind, total in (("failures", len(result["entries"]) - passes), ("passes", passes)):
            counts = figures[kind] | {"not labelled": total - sum(figures[kind].values())}
            if total:
                yield f"{kind.capitalize()}: {', '.join(f'{n} {label}' for label, n in counts.items() if n)}."


def _odd(entry: Entry) -> Iterator[str]:
    if entry["why"]:
        yield f"{entry['script']}: {entry['why']}"
    if entry["gate"] == PASS and entry["verdict_again"] not in (None, PASS):
        yield f"{entry['verdict_again']} under another seed"
    if not entry["current"]:
        yield "the audit no longer gives it"
    for labeller, label in entry["labels"].items():
        if label["label"] not in ("real", "right pass"):
            yield f"{label['label']} ({_HEADINGS[labeller].lower()}){': ' * bool(label['note'])}{label['note']}"
