"""Scoring a model's replies."""

from __future__ import annotations

import math
import re
import reprlib
from collections.abc import Iterable, Mapping, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, replace
from typing import Any

from kernelvet.audit.row import Row
from kernelvet.audit.run import check_limits
from kernelvet.errors import UsageError
from kernelvet.report.feedback import clean
from kernelvet.report.model import Report, from_dict
from kernelvet.rewards import secret, workers
from kernelvet.rewards.alarm import Alarm
from kernelvet.rewards.ladder import Grade, Ladder, Status, as_ladder, check_options, grade
from kernelvet.service.request import Request
from kernelvet.source import MAX_BYTES

_GRACE_SECONDS = 300.0  # past the time limit, for the probe under way
_alarm = Alarm()


@dataclass(frozen=True)
class Score:
    value: float
    status: Status
    feedback: str  # for the model's next attempt
    report: Report | None  # It holds the secret seed. None if no check was made, or it was lost.

    def metrics(self) -> dict[str, float]:
        """The same keys for every reply. What was not measured is 0."""
        report = self.report
        eager = report and report.timing and report.timing.eager
        return {
            **{name: float(self.status == name) for name in ("no_build", "broken", "fragile", "pass", "inconclusive")},
            "coverage": (report and report.coverage) or 0.0,
            "speedup": eager.ratio if eager else 0.0,
        }


class Reward:
    """Scores replies on warm workers, which a process's rewards share. Any thread may call it, and it can be pickled.

    Args:
        ladder: A `Ladder`, a preset's name, or a mapping of a ladder's fields that may hold `preset`.
        device: "cpu", "cuda", or "auto" for a GPU when there is one.
        gpus: The GPUs to judge on, as CUDA_VISIBLE_DEVICES names them. By default, those that this process sees.
        jobs: The most workers that this process starts.
        gates: Ids or families. By default, all.
        entry: The class that a reply must define.
        allow_torch: Accept a reply with no kernel of its own.
        fail_fast: Stop at the first finding that settles the reward. Without it, the feedback may be fuller.
        timeout: Seconds for one probe, compiling aside.
        time_limit: Seconds for one reply, after which no probe starts.
        max_inconclusive: Raise once more tasks than this, in a row, get inconclusive replies. None never raises.
    """

    def __init__(
        self,
        ladder: Ladder | str | Mapping[str, Any] = "graded",
        *,
        device: str = "auto",
        gpus: str | int | Sequence[str | int] | None = None,
        jobs: int = 2,
        gates: str | Iterable[str] | None = None,
        entry: str = "ModelNew",
        allow_torch: bool = False,
        fail_fast: bool = True,
        timeout: float = 60.0,
        time_limit: float = 600.0,
        max_inconclusive: int | None = 32,
    ) -> None:
        from kernelvet.gates import select

        self._ladder, selected = as_ladder(ladder), select(gates)
        for name, value, right, wanted in (
            ("device", device, str(device).lower() in ("auto", "cpu", "cuda"), "auto, cpu or cuda"),
            ("jobs", jobs, type(jobs) is int, "a whole number"),
            ("entry", entry, isinstance(entry, str) and entry.isidentifier(), "the name of a class"),
            ("allow_torch", allow_torch, isinstance(allow_torch, bool), "True or False"),
            ("fail_fast", fail_fast, isinstance(fail_fast, bool), "True or False"),
            ("timeout", timeout, _is_positive(timeout), "a positive number"),
            ("time_limit", time_limit, _is_positive(time_limit), "a positive number"),
            ("max_inconclusive", max_inconclusive, _is_count(max_inconclusive), "a whole number, or None"),
        ):
            if not right:
                raise UsageError(f"{name} is {value!r}; it must be {wanted}")
        check_limits(jobs, None)
        if self._ladder.min_own_share and (allow_torch or "INT-01" not in selected):
            raise UsageError("min_own_share is measured by INT-01, which allow_torch or gates has turned off")
        names = gpus if gpus is None or isinstance(gpus, str | int) else ",".join(map(str, gpus))
        self._workers = device.lower(), None if names is None else str(names), jobs
        self._entry, self._patience, self._secret = entry, max_inconclusive, secret.load()
        self._options = check_options(self._ladder) | ({} if fail_fast else {"fail_fast": False})
        self._options |= {"gates": selected, "allow_torch": allow_torch, "timeout": timeout, "time_limit": time_limit}

    def score(self, reference: str, reply: str, *, step: int = 0) -> Score:
        """Replies to one `reference`, which is a task's source, meet the same probes until `step` changes."""
        return self.scores([reference], [reply], step=step)[0]

    def scores(self, references: Sequence[str], replies: Sequence[str], *, step: int = 0) -> list[Score]:
        """As `score`, side by side. Equal replies to one task are judged once.

        Raises:
            UsageError: A reference is not a task's source, a reply is not text, or no worker starts.
            KernelvetError: Too many replies were inconclusive.
        """
        if len(references) != len(replies):
            raise UsageError(f"there are {len(references)} references for {len(replies)} replies")
        pairs = [(_task(reference), _text(reply)) for reference, reply in zip(references, replies)]
        futures: dict[tuple[str, str], Future[Row]] = {}
        try:
            for pair in dict.fromkeys(pair for pair in pairs if len(pair[1]) < MAX_BYTES):
                futures[pair] = workers.service(*self._workers).submit(self._request(*pair, step))
            scores = {pair: self._score(pair[0], future.result()) for pair, future in futures.items()}
        finally:
            for future in futures.values():
                future.cancel()
        too_long = Score(self._ladder.no_build, "no_build", f"The reply reaches {MAX_BYTES:,} characters.", None)
        return [scores.get(pair, too_long) for pair in pairs]

    def _request(self, reference: str, reply: str, step: int) -> Request:
        options = self._options | {"seed": secret.seed_for(self._secret, reference, step)}
        deadline = options["time_limit"] + _GRACE_SECONDS
        return Request("reply", "task", reference, reply, self._entry, options=options, deadline=deadline)

    def _score(self, reference: str, row: Row) -> Score:
        report = None if "error" in row else from_dict(row)
        given = grade(self._ladder, report) if report else Grade("inconclusive", self._ladder.no_build, row["error"])
        given = replace(given, reason=clean(given.reason, report))
        _alarm.see(reference, given, self._patience)
        lines = [report.feedback() if report else f"The kernel could not be judged: {given.reason}"]
        if given.reason and report and report.verdict != "inconclusive":
            lines.append(f"It earns less because {given.reason}.")
        return Score(float(given.value), given.status, "\n".join(lines), report)


def _is_positive(value: Any) -> bool:
    return type(value) in (int, float) and 0 < value < math.inf


def _is_count(value: Any) -> bool:
    return value is None or (type(value) is int and value >= 0)


def _task(reference: Any) -> str:
    """A wrong column would otherwise make every reply inconclusive."""
    if not isinstance(reference, str) or not (re.search(r"\bModel\b", reference) and "get_inputs" in reference):
        raise UsageError(
            f"the reference is {reprlib.repr(reference)}; it must be a task's source, with Model and get_inputs"
        )
    if len(reference) >= MAX_BYTES:
        raise UsageError(f"the reference has {len(reference):,} characters; it must have fewer than {MAX_BYTES:,}")
    return str(reference)


def _text(reply: Any) -> str:
    if not isinstance(reply, str):
        raise UsageError(f"the reply is {reprlib.repr(reply)}; it must be text")
    return str(reply)
