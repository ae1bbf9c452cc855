"""A reward function for TRL's trainers. It does not import TRL."""

from __future__ import annotations

import statistics
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from kernelvet.errors import UsageError
from kernelvet.rewards import Reward, Score

__all__ = ["KernelReward"]


class KernelReward:
    """Give it to `GRPOTrainer` as one of `reward_funcs`.

    Args:
        column: The data set's column that holds each task's source. A row with None there gets no reward from this.
        options: Those of `kernelvet.rewards.Reward`.
    """

    def __init__(self, column: str = "reference", **options: Any) -> None:
        self._column, self._reward = column, Reward(**options)

    def __call__(
        self,
        completions: Sequence[Any],
        *,
        trainer_state: Any = None,
        log_metric: Callable[[str, float], None] | None = None,
        log_extra: Callable[[str, list[Any]], None] | None = None,
        **columns: Any,
    ) -> list[float | None]:
        if self._column not in columns:
            raise UsageError(
                f"the data set has no column {self._column!r}; the trainer passed {', '.join(columns) or 'none'}. "
                "Name the tasks' source with KernelReward(column=...)"
            )
        tasks = columns[self._column]
        if len(tasks) != len(completions):
            raise UsageError(f"there are {len(tasks)} references for {len(completions)} completions")
        ours = [place for place, task in enumerate(tasks) if task is not None]
        references, replies = [tasks[place] for place in ours], [_reply(completions[place]) for place in ours]
        step = getattr(trainer_state, "global_step", 0)
        scores = dict(zip(ours, self._reward.scores(references, replies, step=step)))
        places = range(len(completions))
        # TRL gathers each name across its processes, so every call logs them all.
        if log_metric:
            metrics = [score.metrics() for score in scores.values()]
            for name in Score(0.0, "pass", "", None).metrics():
                log_metric(f"kernelvet/{name}", statistics.fmean([one[name] for one in metrics] or [0.0]))
        if log_extra:
            for name in ("status", "feedback"):
                log_extra(f"kernelvet_{name}", [getattr(scores.get(place), name, "") for place in places])
        return [scores[place].value if place in scores else None for place in places]


def _reply(completion: Any) -> Any:
    """Of a conversation, the last thing that the model said. What a tool answered is not its reply."""
    if not isinstance(completion, list) or not all(isinstance(message, Mapping) for message in completion):
        return completion
    said = (_text(message.get("content")) for message in reversed(completion) if message.get("role") == "assistant")
    return next(filter(None, said), "")


def _text(content: Any) -> Any:
    if isinstance(content, list):
        return "\n".join(part["text"] for part in content if part.get("type") == "text")
    return content
