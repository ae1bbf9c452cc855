"""What a check does with its failures at the end: shrink each one, and save it."""

from __future__ import annotations

import itertools
import time
from dataclasses import dataclass, replace
from pathlib import Path

from kernelvet.counterexample.capture import capture
from kernelvet.counterexample.encoding import Unstorable
from kernelvet.counterexample.evidence import evidence
from kernelvet.counterexample.saving import save
from kernelvet.counterexample.search import Search, side_lab
from kernelvet.counterexample.shrink import shrink
from kernelvet.counterexample.special import capture_special, special_trial
from kernelvet.counterexample.symptom import Symptom, symptoms
from kernelvet.counterexample.words import in_words
from kernelvet.errors import one_line
from kernelvet.judge.lab import Lab
from kernelvet.judge.trial import Trial
from kernelvet.probes.probe import Call, Probe
from kernelvet.report.model import Finding
from kernelvet.task.candidate import Candidate

_NO_SINGLE_RUN = "one plain run does not show this fault"
_FLEETING = "it does not show again in a new process, so it depends on earlier calls or on chance"
_TRIES_AFRESH = 3
_HISTORIES = (1, 32)  # earlier calls


@dataclass
class _Shrunk:
    """The simplest trial that shows a finding, with a lab that judges it as the check did."""

    lab: Lab
    trial: Trial
    symptom: Symptom
    fleeting: bool = False
    special: bool = False  # The way in which it is called is what matters, so it is kept as it is.


def keep(
    lab: Lab, candidate: Candidate, failures: list[Finding], folder: Path | None, seconds: float
) -> dict[Finding, Finding]:
    """Each failure with `smallest` and `saved` filled in. They share `seconds` of shrinking.

    The lab's trials and faults stay as they were, and whatever goes wrong is said in `smallest`.
    """
    kept: dict[Finding, Finding] = {}
    known: dict[tuple[Probe, Symptom], _Shrunk] = {}  # Several gates may report one trial.
    left = seconds
    for done, finding in enumerate(failures):
        found, shrunk = finding, None
        try:
            if special := special_trial(lab, finding):
                shrunk = _Shrunk(lab, *special, special=True)
            elif shown := evidence(lab, finding):
                trial, symptom = shown
                if not (shrunk := known.get((trial.probe, symptom))):
                    shrunk = known[trial.probe, symptom] = _Shrunk(side_lab(lab, symptom), trial, symptom)
                    shrunk.lab.patient = True  # It runs in new processes, which have compiled nothing.
                    left -= _shrink(lab, shrunk, left / (len(failures) - done), confirm=folder is not None)
                found = _described(finding, shrunk) if seconds or shrunk.trial is not trial else finding
        except Exception as error:
            found = _remark(finding, f"not shrunk: {one_line(error)}")
        try:
            kept[finding] = _saved(lab, candidate, found, shrunk, folder) if folder else found
        except Exception as error:
            kept[finding] = _remark(found, f"not saved: {getattr(error, 'strerror', None) or one_line(error)}")
    return kept


def _shrink(lab: Lab, shrunk: _Shrunk, seconds: float, confirm: bool) -> float:
    """Returns the seconds that the search took."""
    if shrunk.symptom.slow:
        return 0.0
    started = time.monotonic()
    search = Search(side_lab(lab, shrunk.symptom, seconds), shrunk.trial, shrunk.symptom, seconds)
    if shrunk.symptom.kind != "varies":  # The smallest input that may show a race is the least likely to.
        shrink(search)
    spent = time.monotonic() - started
    if not confirm or _shows_afresh(shrunk, search.best):
        shrunk.trial = search.best
    elif search.best is shrunk.trial or not _shows_afresh(shrunk, shrunk.trial):
        with_history = _after_earlier_shapes(lab, shrunk)
        shrunk.trial, shrunk.fleeting = with_history or shrunk.trial, with_history is None
    return spent


def _after_earlier_shapes(lab: Lab, shrunk: _Shrunk) -> Trial | None:
    """A candidate may tune or compile for the shapes that it meets first. Call it on those, in the check's order."""
    probe, side = shrunk.trial.probe, shrunk.lab
    if probe.earlier or not (own := lab.sizer.measure(probe.sizes)):
        return None
    before = dict.fromkeys(other.sizes for other in itertools.takewhile(probe.__ne__, lab.trials))
    same_model = [
        s for s in before if (m := lab.sizer.measure(s)) and (m.arguments, m.weights) == (own.arguments, own.weights)
    ]
    for count in sorted({min(count, len(same_model)) for count in _HISTORIES} - {0}):
        with side.using(lab.runners.fresh()):  # A cache on disk would remember the other shapes too.
            trial = side.run(replace(probe, earlier=tuple(Call(sizes) for sizes in same_model[:count])))
        if shrunk.symptom in symptoms(trial):
            return trial
    return None


def _shows_afresh(shrunk: _Shrunk, trial: Trial) -> bool:
    """A replay has a new process, without the compiled variants and caches that this runner has gathered."""
    lab = shrunk.lab
    lab.runner.load(lab.limits())
    for _ in range(_TRIES_AFRESH):
        lab.trials.pop(trial.probe, None)
        again = lab.run(trial.probe)
        if again.status == "skipped" or shrunk.symptom in symptoms(again):
            return True
    return False


def _described(finding: Finding, shrunk: _Shrunk) -> Finding:
    if shrunk.symptom.slow:
        return _remark(finding, "not shrunk: each try would have to hang or fill the memory")
    return finding if shrunk.fleeting else replace(finding, smallest=in_words(shrunk.lab, shrunk.trial, shrunk.symptom))


def _saved(lab: Lab, candidate: Candidate, finding: Finding, shrunk: _Shrunk | None, folder: Path) -> Finding:
    try:
        if shrunk is None or shrunk.fleeting:
            raise Unstorable(_FLEETING if shrunk else _NO_SINGLE_RUN)
        shown = (capture_special if shrunk.special else capture)(shrunk.lab, shrunk.trial, shrunk.symptom)
        place, limits = save(lab, candidate, finding, folder, shown)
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
