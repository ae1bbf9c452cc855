"""What a source yields, and the settings that every kernel of one audit is judged under."""

from __future__ import annotations

import hashlib
from dataclasses import dataclass, field
from typing import Literal

TIMINGS = (False, True, "compiled")  # Each measures what those before it do.


@dataclass(frozen=True)
class Item:
    id: str  # unique in its source, and the same on every reading
    problem: str  # kernels of one problem are not independent
    reference: str  # source text
    candidate: str
    entry: str = "ModelNew"
    accepted: bool | None = None  # by the source's own harness
    paths: tuple[str, str] | None = None  # of the reference and the candidate, where the files beside them may matter
    # By the source's own clock: `runtime` in milliseconds, `speedup` over the reference, or both.
    recorded: dict[str, float] | None = field(default=None, kw_only=True, hash=False)

    @property
    def hashes(self) -> dict[str, str]:
        return {"reference": digest(self.reference), "candidate": digest(self.candidate)}


@dataclass(frozen=True)
class BadItem:
    id: str
    error: str


@dataclass(frozen=True, kw_only=True)
class Settings:
    device: str  # "cpu" or "cuda"
    seed: int
    gates: tuple[str, ...]
    profiles: tuple[str, ...] = ()  # judgements beside ours and the standard test: "paper", "kernelbench"
    allow_torch: bool = False
    sandbox: bool = True
    timeout: float = 60.0  # seconds for one probe
    kernel_limit: float = 900.0  # seconds after which no probe of a kernel starts
    time: bool | Literal["compiled"] = False


def digest(text: str) -> str:
    return hashlib.sha256(text.encode(errors="replace")).hexdigest()


def kept_as(sha256: str) -> str:
    """Where an audit's folder keeps a text. Replay commands name it so, and run in that folder."""
    return f"kernels/{sha256[:2]}/{sha256[2:16]}.py"
