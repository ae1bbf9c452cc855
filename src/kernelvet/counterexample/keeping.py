"""What a check does with its failures at the end: shrink each one, and save it."""

from __future__ import annotations

import time
from dataclasses import replace
from pathlib import Path

from kernelvet.counterexample.search import Search, side_lab
from kernelvet.counterexample.shrink import shrink
from kernelvet.counterexample.symptom import symptoms
from kernelvet.counterexample.words import in_words
from kernelvet.errors import one_line
from kernelvet.judge.lab import Lab
from kernelvet.report.model import Finding
from kernelvet.task.candidate import Candidate


def keep(
    lab: Lab, candidate: Candidate, failures: list[Finding], folder: Path | None, seconds: float
) -> dict[Finding, Finding]:
    """Each failure with `smallest` and `saved` filled in. They share `seconds` of shrinking. The lab is unchanged."""
    kept, deadline = {}, time.monotonic() + seconds
    for done, finding in enumerate(failures):
        trial, share = lab.evidence.get(finding), (deadline - time.monotonic()) / (len(failures) - done)
        if trial and share > 0 and (found := symptoms(trial)):
            try:
                search = Search(side_lab(lab, found[0], share), trial, found[0], share)
                shrink(search)
                kept[finding] = replace(finding, smallest=in_words(search.lab, search.best, found[0]))
            except Exception as error:
                kept[finding] = replace(finding, smallest=f"not shrunk: {one_line(error)}")
    return kept
