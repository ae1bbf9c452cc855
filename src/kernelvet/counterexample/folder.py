"""The folder that counterexamples go to. Each one appears whole, under a name that was free."""

from __future__ import annotations

import errno
import itertools
import os
import secrets
import shutil
from collections.abc import Mapping
from pathlib import Path

from kernelvet.errors import UsageError


def prepare_folder(path: str | os.PathLike[str]) -> Path:
    """Make the folder if need be, and find out now whether it can be written."""
    if not isinstance(path, str | os.PathLike) or not os.fspath(path):
        raise UsageError(f"save is {path!r}; it must name a folder")
    folder = Path(os.path.expanduser(path))
    try:
        folder.mkdir(parents=True, exist_ok=True)
        _draft(folder).rmdir()
    except FileExistsError:
        raise UsageError(f"cannot save to {path}: it is not a folder") from None
    except (OSError, ValueError) as error:
        raise UsageError(f"cannot save to {path}: {getattr(error, 'strerror', error)}") from None
    return folder


def _draft(folder: Path) -> Path:
    draft = folder / f".unfinished-{secrets.token_hex(6)}"
    draft.mkdir()
    return draft


def publish(folder: Path, name: str, files: Mapping[str, bytes]) -> Path:
    """Write the files to the subfolder `name`, or to `name.2` and so on if that is taken."""
    draft = _draft(folder)
    try:
        for filename, data in files.items():
            with open(draft / filename, "xb") as file:
                file.write(data)
                file.flush()
                os.fsync(file.fileno())
        places = (folder / (name if number == 1 else f"{name}.{number}") for number in itertools.count(1))
        return next(place for place in places if _moved(draft, place))
    finally:
        shutil.rmtree(draft, ignore_errors=True)


def _moved(draft: Path, place: Path) -> bool:
    if os.path.lexists(place):
        return False
    try:
        draft.rename(place)
    except OSError as error:
        if error.errno in (errno.EEXIST, errno.ENOTEMPTY, errno.ENOTDIR):  # Another check took the name first.
            return False
        raise
    return True
