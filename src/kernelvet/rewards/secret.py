"""A task's seed: the same in each of a trainer's processes, and out of the policy's reach."""

from __future__ import annotations

import contextlib
import hmac
import os
import secrets
import tempfile
from pathlib import Path

from kernelvet.audit import confinement
from kernelvet.errors import UsageError
from kernelvet.runner.sandbox import view

VARIABLE = "KERNELVET_SECRET"  # No worker or runner inherits it.

_SHORTEST = 16
_ADVICE = f"set {VARIABLE} to the output of `openssl rand -hex 16`, the same on every node"


def seed_for(secret: bytes, reference: str, step: int) -> int:
    message = f"{step}\n{reference}".encode(errors="replace")
    return int.from_bytes(hmac.digest(secret, message, "sha256")[:6])


def load() -> bytes:
    if (given := os.environ.get(VARIABLE)) is not None:
        return _long_enough(os.fsencode(given), VARIABLE)
    if os.environ.get("WORLD_SIZE") != os.environ.get("LOCAL_WORLD_SIZE", os.environ.get("WORLD_SIZE")):
        raise UsageError(f"this trainer spans several nodes, whose probes must agree; {_ADVICE}")
    path = Path(os.path.expanduser("~/.config/kernelvet/secret"))
    if confinement.visible(view.plan(()), os.path.realpath(path)):
        raise UsageError(f"a candidate could read a secret kept in {path}; {_ADVICE}")
    try:
        if not path.exists():
            _create(path)
        return _long_enough(path.read_bytes(), str(path))
    except OSError as error:
        raise UsageError(f"cannot keep a secret in {path} ({error.strerror}); {_ADVICE}") from None


def _create(path: Path) -> None:
    """Of the processes that try at once, one succeeds, and none sees half a file."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.NamedTemporaryFile("w", dir=path.parent) as draft, contextlib.suppress(FileExistsError):
        print(secrets.token_hex(16), file=draft, flush=True)
        os.fsync(draft.fileno())
        os.link(draft.name, path)


def _long_enough(secret: bytes, where: str) -> bytes:
    if len(secret := secret.strip()) < _SHORTEST:
        raise UsageError(f"{where} holds fewer than {_SHORTEST} characters, which could be guessed; {_ADVICE}")
    return secret
