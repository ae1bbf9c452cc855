"""What a check does with its failures at the end: shrink each one, and save it."""

from __future__ import annotations

import contextlib
import time
from dataclasses import replace
from pathlib import Path

from kernelvet.counterexample.capture import capture
from kernelvet.counterexample.encoding import Unstorable
from kernelvet.counterexample.evidence import evidence
from kernelvet.counterexample.saving import save
from kernelvet.counterexample.search import Search, side_lab
from kernelvet.counterexample.shrink import shrink
from kernelvet.counterexample.words import in_words
from kernelvet.errors import one_line
from kernelvet.judge.lab import Lab
from kernelvet.report.model import Finding
from kernelvet.task.candidate import Candidate

_NO_SINGLE_RUN = "one plain run does not show this fault"


def keep(
    lab: Lab, candidate: Candidate, failures: list[Finding], folder: Path | None, seconds: float
) -> dict[Finding, Finding]:
    """Each failure with `smallest` and `saved` filled in. They share `seconds` of shrinking.

    The lab's trials and faults stay as they were, and whatever goes wrong is said in `smallest`.
    """
    kept = {}
    for done, finding in enumerate(failures):
        started, share = time.monotonic(), seconds / (len(failures) - done)
        found, search = finding, None
        try:
            if search := _search(lab, finding, share):
                found = _shrunk(finding, search) if share > 0 else finding
        except Exception as error:
            found = _remark(finding, f"not shrunk: {one_line(error)}")
        seconds -= time.monotonic() - started
        try:
            kept[finding] = _saved(lab, candidate, found, search, folder) if folder else found
        except Exception as error:
            kept[finding] = _remark(found, f"not saved: {getattr(error, 'strerror', None) or one_line(error)}")
    return kept


def _search(lab: Lab, finding: Finding, seconds: float) -> Search | None:
    shown = evidence(lab, finding)
    return shown and Search(side_lab(lab, shown[1], seconds), *shown, seconds)


def _shrunk(finding: Finding, search: Search) -> Finding:
    if search.symptom.slow:
        return _remark(finding, "not shrunk: each try would have to hang or fill the memory")
    search.lab.progress(f"shrinking {finding.gate}")
    with contextlib.suppress(MemoryError):
        shrink(search)
    return replace(finding, smallest=in_words(search.lab, search.best, search.symptom))


def _saved(lab: Lab, candidate: Candidate, finding: Finding, search: Search | None, folder: Path) -> Finding:
    try:
        if search is None:
            raise Unstorable(_NO_SINGLE_RUN)
        place, limits = save(lab, candidate, finding, folder, capture(search.lab, search.best, search.symptom))
    except OSError:
        raise
    except Exception as error:
        reason = str(error) if isinstance(error, Unstorable) else one_line(error)
        place, limits = save(lab, candidate, finding, folder, reason)
    return _remark(replace(finding, saved=str(place)), "; ".join(limits))


def _remark(finding: Finding, text: str) -> Finding:
    if not text:
        return finding
    return replace(finding, smallest=f"{finding.smallest} ({text})" if finding.smallest else text)
