"""The runners of one check: the candidate's, and others that are started only when needed."""

from __future__ import annotations

from contextlib import ExitStack, closing

import torch

from kernelvet.errors import UsageError
from kernelvet.judge.locks import locks_on
from kernelvet.judge.options import Options
from kernelvet.judge.room import Room
from kernelvet.judge.turns import Turns
from kernelvet.runner.process import Runner
from kernelvet.task.callables import CallableTask
from kernelvet.task.candidate import Candidate, from_callable
from kernelvet.task.task import Task


class Runners(ExitStack):
    def __init__(self, task: Task, candidate: Candidate, options: Options) -> None:
        super().__init__()
        self._task, self._candidate, self._options = task, candidate, options
        locks = self.enter_context(closing(locks_on(options.device)))
        self.turns, self.room = Turns(locks), Room(locks, torch.cuda.mem_get_info)
        self.usual = self._start(candidate)

    def _start(self, candidate: Candidate, sanitize: bool = False) -> Runner:
        options = self._options
        runner = Runner(candidate, options.device, options.arch, confine=options.sandbox, sanitize=sanitize)
        return self.enter_context(closing(runner))

    def fresh(self) -> Runner:
        """Another for the candidate, with empty compile caches."""
        return self._start(self._candidate)

    def sanitized(self) -> Runner:
        return self._start(self._candidate, sanitize=True)

    def control(self) -> Runner | None:
        """One that holds the reference."""
        if self._task.source:
            return self._start(Candidate(self._task.name, self._task.source, "Model"))
        assert isinstance(self._task, CallableTask)
        try:
            itself = from_callable(self._task.reference)
        except UsageError:
            return None
        return self._start(itself)
