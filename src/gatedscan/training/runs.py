"""A run from its first step to its last. However it ends, its record holds every step that was taken."""

import time
from collections.abc import Callable

from gatedscan.dispatch import last_backend
from gatedscan.training import memory, record
from gatedscan.training.options import Options
from gatedscan.training.record import Record
from gatedscan.training.tasks import Recall, Text
from gatedscan.training.trainer import Trainer, count_parameters

_EVALUATIONS = 5  # after the one before the first step


class Run:
    def __init__(self, options: Options, sample: bool = True) -> None:
        """Quick at any size. A ValueError says why the run cannot start."""
        self.options, self._sample = options, sample and options.task == "text"
        self.task = Text(options.text, options.length) if options.task == "text" else Recall(options.length)
        parameters = count_parameters(options, self.task.vocabulary)
        memory.check(options, parameters, self.task.vocabulary)
        self.record = record.begin(options, self.task.name, parameters)

    def train(self, *watchers: Callable[[Record], None]) -> Record:
        """Each watcher gets the record after each step. What stops the run is recorded, not raised."""
        try:
            self._train(watchers)
        except KeyboardInterrupt:
            self.record["status"] = "interrupted"
        except FloatingPointError as error:
            self.record.update({"status": "diverged", "fault": f"{error}; try a lower --learning-rate"})
        except Exception as error:
            self.record.update({"status": "failed", "fault": f"{type(error).__name__}: {str(error).strip()}"})
        return self.record

    def _train(self, watchers: tuple[Callable[[Record], None], ...]) -> None:
        options, found, seconds = self.options, self.record, 0.0
        trainer = Trainer(options, self.task)
        found["held_out"].append({"step": 0, **trainer.evaluate()})
        for step in range(1, options.steps + 1):
            started = time.perf_counter()
            found["losses"].append(trainer.step())
            if step > 1:  # The first compiles the kernels.
                seconds += time.perf_counter() - started
                found["tokens_per_second"] = round((step - 1) * options.batch * options.length / seconds)
            found["backend"] = (last_backend() if options.device == "cuda" else None) or "pytorch"
            if step * _EVALUATIONS % options.steps < _EVALUATIONS:
                found["held_out"].append({"step": step, **trainer.evaluate()})
            for watch in watchers:
                watch(found)
        found["weights_sha256"] = trainer.digest()
        found["sample"] = trainer.sample() if self._sample else None
        found["status"] = "finished"
