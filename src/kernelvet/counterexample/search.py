"""The search for a simpler input: it moves only to probes that fail in the same way, and for the same reason."""

from __future__ import annotations

import copy
import math
import time
from collections.abc import Callable
from dataclasses import replace

from kernelvet.counterexample.symptom import Symptom, symptoms
from kernelvet.judge.lab import Lab
from kernelvet.judge.trial import Trial
from kernelvet.probes.probe import Probe

_LEAST_TIMEOUT = 5.0


class OutOfTime(Exception):
    pass


def side_lab(lab: Lab, symptom: Symptom, seconds: float = math.inf) -> Lab:
    """A lab with the same runner and knowledge, whose trials and faults stay out of the check's."""
    side = copy.copy(lab)
    vars(side).update({name: copy.copy(held) for name, held in vars(lab).items() if type(held) in (dict, list, set)})
    side.options = replace(lab.options, timeout=min(lab.options.timeout, max(seconds, _LEAST_TIMEOUT)))
    side.deadline = time.monotonic() + seconds
    if symptom.kind == "imprecise":  # The check has allowed for this error since it first saw it.
        side.model = replace(lab.model, rounded_to=None, other_gelu=False)
        side.trials = {probe: t for probe, t in lab.trials.items() if t.comparison.mismatch or probe.weights}
    return side


class Search:
    def __init__(self, lab: Lab, trial: Trial, symptom: Symptom, seconds: float) -> None:
        self.lab, self.best, self.symptom = lab, trial, symptom
        self._deadline = time.monotonic() + seconds
        self._controls: list[Callable[[Probe], Probe]] = []

    @property
    def probe(self) -> Probe:
        return self.best.probe

    def check_time(self) -> None:
        if time.monotonic() >= self._deadline:
            raise OutOfTime

    def _run(self, probe: Probe) -> Trial:
        self.check_time()
        return self.lab.run(probe)

    def sound(self, probe: Probe) -> bool:
        """Whether the candidate is right on a probe, or at worst imprecise in a way that is not the fault at hand."""
        trial = self._run(probe)
        return trial.explained and self.symptom not in symptoms(trial)

    def choose_controls(self) -> None:
        """What makes the fault go away now must make it go away later too. Otherwise another fault has taken over."""
        base, settings = self.lab.base.sizes, self.lab.reference.task.settings(self.lab.base.sizes)
        controls: list[Callable[[Probe], Probe]] = [
            lambda probe: replace(probe, values=None, target=None),
            lambda probe: Probe(tuple(pair for pair in probe.sizes if pair[0] not in settings)),
            lambda probe: probe if probe.earlier else replace(probe, sizes=base),
        ]
        self._controls = [c for c in controls if c(self.probe) != self.probe and self.sound(c(self.probe))]

    def attempt(self, probe: Probe, control: Probe | None = None) -> bool:
        """Move to a probe if it shows the fault, and its controls do not."""
        trial = self._run(probe)
        if not self.symptom.shows_in(trial):
            return False
        controls = [other for c in self._controls if (other := c(probe)) != probe] + ([control] if control else [])
        if not all(map(self.sound, controls)):
            return False
        self.best = trial
        return True
