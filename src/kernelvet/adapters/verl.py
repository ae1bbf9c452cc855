"""A reward function for verl, which may load this file afresh by its path. So it keeps no state of its own."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Sequence
from typing import Any

from kernelvet.errors import UsageError
from kernelvet.rewards import Reward, Score
from kernelvet.rewards.workers import log

__all__ = ["compute_score"]

_OPTIONS = tuple(inspect.signature(Reward).parameters)
_UNUSED = ("data_sources", "extra_infos", "reward_router_address", "reward_model_tokenizer")


def compute_score(
    data_source: Any = None,
    solution_str: str | None = None,
    ground_truth: str | None = None,
    extra_info: Any = None,
    *,
    solution_strs: Sequence[str] | None = None,
    ground_truths: Sequence[str] | None = None,
    **options: Any,
) -> Any:
    """Score a model's whole reply against `ground_truth`, the source of a KernelBench task.

    The options, verl's `reward_kwargs`, are those of `kernelvet.rewards.Reward`. The result is a dict with `score` and
    always the same other keys. verl's batch manager passes the plural arguments, and gets a list of them.
    """
    for name in options.keys() - {*_OPTIONS, *_UNUSED}:
        _ignore(name)
    reward = Reward(**{name: value for name, value in options.items() if name in _OPTIONS})
    if solution_strs is not None and ground_truths is not None:
        return [_result(score) for score in reward.scores(ground_truths, solution_strs)]
    if solution_str is None or ground_truth is None:
        raise UsageError("compute_score needs solution_str, and the task's source in reward_model.ground_truth")
    return _result(reward.score(ground_truth, solution_str))


def _result(score: Score) -> dict[str, float | str]:
    """verl averages the numbers, and reports `acc` as its main metric."""
    metrics = score.metrics()
    return {"score": score.value, "acc": metrics.pop("pass"), **metrics, "feedback": score.feedback}


@functools.cache
def _ignore(name: str) -> None:
    """It may be a slip, or something that a later verl passes to every reward."""
    log.warning("kernelvet: compute_score ignores %r; its options are %s", name, ", ".join(_OPTIONS))
